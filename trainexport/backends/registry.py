"""The list of backends, and all that follows from it."""

from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

from trainexport._torch.versions import explaining_missing_names
from trainexport.artifact.manifest import Manifest
from trainexport.artifact.reader import Artifact
from trainexport.backends.protocol import Backend, DeviceLike, Runner
from trainexport.errors import ArtifactError, InputError, suggest

# The folders beside this file. Each one's ``__init__.py`` has a ``BACKEND``.
NAMES = ("fx", "native", "onnx")
DEFAULT = "fx"  # it runs every artifact, and it alone runs a stage


def find(name: str) -> Backend:
    """The backend of this name. Raises InputError if there is none. It imports no other backend."""
    if name not in NAMES:
        raise InputError(f"Expected the backend to be one of {NAMES}, and found {name!r}.{suggest(str(name), NAMES)}")
    return import_module(f"trainexport.backends.{name}").BACKEND


def all_backends() -> list[Backend]:
    return [find(name) for name in NAMES]


def in_words(names: Sequence[str]) -> str:
    """The names as a choice, such as "fx, native or onnx"."""
    *others, last = names
    return f"{', '.join(others)} or {last}" if others else last


def why_not(backend: Backend, manifest: Manifest, device: str = "cpu") -> str:
    """Why a backend cannot run an artifact here, or an empty text if it can. A GPU's own kind is checked at load."""
    if manifest.kind == "stage" and backend.name != DEFAULT:
        return f"a stage runs on the {DEFAULT} backend"
    if not backend.is_in(manifest):
        return f"it has no {backend.adds}; add them with `trainexport {backend.name}`"
    if reason := backend.why_not(manifest, device):
        return reason
    return "" if find_spec(backend.needs) else f"{backend.needs} is not installed"


def first_usable(artifact: Artifact) -> Backend:
    """The first backend that can run an artifact on this CPU without running code from it."""
    reasons = {each: why_not(each, artifact.manifest) for each in all_backends() if not each.runs_artifact_code}
    for backend, reason in reasons.items():
        if not reason:
            return backend
    raise ArtifactError(f"No backend can run {artifact.path} here: {', and '.join(reasons.values())}.")


@explaining_missing_names(ArtifactError)
def open_runner(backend: Backend, artifact: Artifact, device: DeviceLike) -> Runner:
    """The backend's runner for an artifact, or an ArtifactError that says what is missing."""
    if not backend.is_in(artifact.manifest):
        raise ArtifactError(f"{artifact.path} has no {backend.adds}. Run `trainexport {backend.name} {artifact.path}`.")
    try:
        return backend.open(artifact, device)
    except ImportError as error:
        if find_spec(backend.needs):
            raise
        problem = f"The {backend.name} backend needs {backend.needs}, which is not installed."
        others = [f"The {each.name} backend does not." for each in all_backends() if each.needs != backend.needs]
        raise ArtifactError(" ".join([problem, *others])) from error
