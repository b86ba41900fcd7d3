"""``trainexport verify``"""

import math
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from trainexport.artifact.reader import Artifact
from trainexport.artifact.signature import Signature
from trainexport.backends import registry
from trainexport.cli import terminal
from trainexport.cli.terminal import ArtifactPath, Device, decimal_mark, pairs, say
from trainexport.errors import InputError
from trainexport.ir.printing import plain

if TYPE_CHECKING:
    import numpy as np

    from trainexport.data.dataset import Dataset

DISAGREES = 3
_BATCHES = 3


def _check_files(artifact: Artifact, device: str) -> None:
    """Raises unless every file is whole. With torch, it must also have the graphs' operators and the device."""
    artifact.weights("numpy")
    artifact.check_files()
    for entry in artifact.manifest.entry_points:
        artifact.graph(entry)
    if find_spec("torch"):
        from trainexport.backends.devices import find_device
        from trainexport.backends.graphs import runnable_graph

        for entry in artifact.manifest.entry_points:
            runnable_graph(artifact, entry)
        find_device(device)


def _first_batches(signature: Signature, rows: int) -> "list[np.ndarray]":
    """The row numbers of the first few batches, at the size of the build's example if there are enough rows."""
    from trainexport.data.batches import Batches, allowed_sizes

    smallest, example, _ = allowed_sizes(signature)
    batches = Batches.of(signature, rows, max(smallest, min(example, rows)))
    return [batches.take(batches.order(None, 0), number) for number in range(min(_BATCHES, len(batches)))]


def _disagreement(artifact: Artifact, backend: str, device: str, examples: "list[dict[str, np.ndarray]]") -> str | None:
    """Where a backend departs from the stored graphs on these batches, or None if it does not."""
    from trainexport.verify import backends, locate
    from trainexport.verify.comparison import Mismatch
    from trainexport.verify.sides import Refused

    comparison = backends.open_comparison(artifact, backend, device)
    try:
        backends.check_backend(artifact, comparison, examples)
    except Mismatch as mismatch:
        return locate.explain(comparison, mismatch)
    except Refused as refusal:
        raise InputError(f"Cannot compare {backend} on this data: {str(refusal).rstrip('.')}.") from None
    return None


def _verdicts(artifact: Artifact, dataset: "Dataset", device: str, native: bool) -> Iterator[tuple[str, bool, str]]:
    """For each backend: its name and device, whether it passed, and the verdict in words."""
    from trainexport.cli.reporting import loss_to_report
    from trainexport.runtime.loading import load

    batches = _first_batches(artifact.manifest.signatures["train"], len(dataset))
    first = registry.first_usable(artifact).name
    loss = loss_to_report(load(artifact.path, backend=first).step(**dataset.batch(batches[0])))
    yield f"{first} on cpu", math.isfinite(loss), f"the reference, with a loss of {loss:.6g}"
    for backend in registry.all_backends():
        name, reason = backend.name, registry.why_not(backend, artifact.manifest, device)
        if (name, device) == (first, "cpu"):
            continue
        if backend.runs_artifact_code and not native:
            reason = "left out by --no-native"
        if reason:
            yield f"{name} on {device}", True, f"skipped: {reason}"
            continue
        problem = _disagreement(artifact, name, device, [dataset.tensors(rows) for rows in batches])
        yield f"{name} on {device}", problem is None, f"DISAGREES: {problem}" if problem else "agrees"


def verify(
    artifact: ArtifactPath,
    data: Annotated[
        list[Path] | None, Option(help="A batch, in any format that train reads, to compare backends on.")
    ] = None,
    device: Device = "cpu",
    native: Annotated[
        bool, Option(help="With --data, run the native library too. It is code from the artifact.")
    ] = True,
    map_: terminal.Mapped = None,
    decimal: terminal.Decimal = None,
    header: terminal.Header = None,
    quotes: terminal.Quotes = None,
    keep_totals: terminal.KeepTotals = False,
) -> None:
    """Check an artifact's files and, given a batch, that its backends agree.

    Exits with 0 if all is well, 1 for a damaged artifact or unusable data, 2 for a usage error, 3 for a disagreement.
    """
    from trainexport.data.csv_table import CsvOptions
    from trainexport.data.dataset import open_dataset

    opened = Artifact(artifact)
    _check_files(opened, device)
    print(f"files: all {len(opened.manifest.files)} match their checksums, and the graphs are valid")
    if not data:
        return
    signature, options = (
        opened.manifest.signatures["train"],
        CsvOptions(decimal_mark(decimal), header, quotes, keep_totals),
    )
    dataset = open_dataset(data, signature, pairs(map_, "--map"), options)
    for note in dataset.notes:
        say(note)
    agreed = True
    for where, passed, verdict in _verdicts(opened, dataset, device, native):
        print(plain(f"{where}: {verdict}"))
        agreed = agreed and passed
    if not agreed:
        raise typer.Exit(DISAGREES)
