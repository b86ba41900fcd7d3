"""What every kind of build does first and last."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from trainexport import progress
from trainexport._torch import process
from trainexport._torch.building import default_modes
from trainexport._torch.versions import explaining_missing_names
from trainexport.artifact import writer
from trainexport.artifact.manifest import Recipe, Verification
from trainexport.artifact.reader import StrPath
from trainexport.backends import registry
from trainexport.backends.protocol import Backend
from trainexport.builder import backend_check, stages
from trainexport.builder.draft import ArtifactDraft
from trainexport.capture import source_lines
from trainexport.capture.probing import probe
from trainexport.errors import BuildError, BuildWarning
from trainexport.recipe.options import Options


def backends_asked_for(options: Options) -> list[Backend]:
    """Raises BuildError, before any work, if this machine lacks their tools."""
    found = [registry.find(name) for name in ("onnx", "native") if options.get(name)]
    for backend in found:
        backend.require_tools()
    return found


@contextlib.contextmanager
def staging(out: StrPath, shown: Sequence[str]) -> Iterator[Path]:
    """A folder that takes the place of ``out`` if the context ends well. Inside, torch is in its default modes.

    A terminal shows which of the stages that are ``shown`` the build has reached.
    """
    if not isinstance(out, str | os.PathLike):
        raise BuildError(f"Expected out to be the path of a folder, and found a {type(out).__name__}.")
    with (
        explaining_missing_names(BuildError),
        default_modes(),
        probe.generators_restored(),
        source_lines.remembering(),
        writer.staging(Path(out)) as folder,
        progress.showing(shown),
    ):
        progress.enter(stages.PREPARING)
        yield folder


def finish(
    folder: Path,
    draft: ArtifactDraft,
    recipe: Recipe,
    verification: Verification,
    backends: Sequence[Backend],
    callers: int = 1,
) -> None:
    """Write the draft, add the backends, and warn. ``callers`` counts our own functions between this and the user."""
    progress.enter(stages.WRITING)
    draft.write(folder, recipe, verification)
    for backend in backends:
        progress.enter(stages.of_backend(backend))
        process.return_freed_memory()
        backend_check.export_and_check(folder, backend, draft.examples)
    progress.enter("")
    for text in draft.warnings:
        warnings.warn(text, BuildWarning, stacklevel=2 + callers)
