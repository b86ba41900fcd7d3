"""Adding any backend to an artifact: export its files, then check that it trains as the stored graphs do."""

import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import numpy as np
from msgspec.structs import asdict, replace
from torch import Tensor

from trainexport.artifact import writer
from trainexport.artifact.manifest import Manifest, graph_path, signature_name, takes_batch
from trainexport.artifact.reader import Artifact, StrPath
from trainexport.backends import registry
from trainexport.backends.devices import find_device
from trainexport.backends.protocol import INFERENCE, Backend, DeviceLike
from trainexport.errors import ArtifactError, BuildError, Error
from trainexport.ir.graph import Graph, Output
from trainexport.runtime.inputs import dimensions
from trainexport.verify import backends, locate, witnesses
from trainexport.verify.backend_side import BackendSide
from trainexport.verify.comparison import Mismatch
from trainexport.verify.graph_side import GraphSide
from trainexport.verify.sides import Call, Dims, Refused, with_role
from trainexport.verify.tensors import as_arrays


def add_backend(path: StrPath, name: str, device: DeviceLike = "cpu", optional: Collection[str] = INFERENCE) -> None:
    """Add a backend to an existing artifact, which is unchanged if that fails. This needs no model."""
    backend, device, artifact = registry.find(name), str(find_device(device)), Artifact(path)
    backend.require_tools()
    if device != "cpu":
        backend.require_cuda_tools()
    with writer.amending(artifact) as folder:
        export_and_check(folder, backend, {}, device, optional)


def export_and_check(
    folder: Path,
    backend: Backend,
    examples: Mapping[str, Mapping[str, Tensor]],
    device: str = "cpu",
    optional: Collection[str] = INFERENCE,
) -> None:
    """Add a backend to an artifact that is not in place yet. Raises BuildError unless it trains as the graphs do.

    ``examples`` has a batch for each signature. Without one, the check makes one up.
    """
    name = backend.name

    def exported(into: Path) -> BackendSide:
        _export(into, backend, device, optional)
        return BackendSide(Artifact(into), backend, device)

    def witness(graph: Graph, call: Call) -> Mapping[str, bool]:
        assert isinstance(comparison.reference, GraphSide)
        try:
            return witnesses.beside_values(comparison.reference, _inner_values(artifact, exported, call), graph, call)
        except (Error, OSError, Refused):  # the results alone then show roughly where
            logging.getLogger(__name__).debug("Cannot see the values inside %s on %s", call.entry, name, exc_info=True)
            return {}

    _export(folder, backend, device, optional)
    rows = {signature: as_arrays(tensors) for signature, tensors in examples.items()}
    while True:
        artifact = Artifact(folder)
        try:
            comparison = backends.open_comparison(artifact, name, device)
            for entry, dims in backends.check_backend(artifact, comparison, [rows["train"]] if rows else [], rows):
                _falls_back(folder, backend, device, entry, dims)
            return
        except Mismatch as mismatch:
            logging.getLogger(__name__).debug("%s on %s differs: %s", mismatch.call.entry, name, mismatch)
            if not _falls_back(folder, backend, device, mismatch.call.entry, _dims_of(artifact, mismatch.call)):
                found = locate.explain(comparison, mismatch, witness)
                raise BuildError(
                    f"The {name} backend does not train as the model does: {found} "
                    f"Use the {registry.DEFAULT} backend for this model."
                ) from mismatch
        except Refused as refusal:
            raise BuildError(f"The {name} backend cannot be checked: {refusal}.") from refusal
        except ArtifactError as error:
            raise BuildError(
                f"The {name} backend cannot run this model: {error.__cause__ or error}. "
                f"Use the {registry.DEFAULT} backend for it."
            ) from error


def _dims_of(artifact: Artifact, call: Call) -> Dims:
    if not takes_batch(call.entry):
        return {}
    signature = artifact.manifest.signatures[signature_name(call.entry)]
    return dimensions(signature, [call.given["batch", key].shape for key in signature.tensors])


def _falls_back(folder: Path, backend: Backend, device: str, entry: str, dims: Dims) -> bool:
    """Whether the backend gave up its own code for a call that is not known to be right. The manifest then says so."""
    artifact = Artifact(folder)
    if (manifest := backend.without_code_for(artifact.manifest, device, entry, dims)) is None:
        return False
    for file in artifact.manifest.files.keys() - manifest.files.keys():
        (artifact.folder / file).unlink()
    writer.seal(artifact.folder, manifest)
    return True


def _unlisted(manifest: Manifest, *prefixes: str) -> Manifest:
    """The manifest, less the files whose paths start with one of the prefixes."""
    kept = {name: file for name, file in manifest.files.items() if not name.startswith(prefixes)}
    return replace(manifest, files=kept)


def _export(folder: Path, backend: Backend, device: str, optional: Collection[str]) -> None:
    """Write the backend's files in place of any earlier ones, and list them in the manifest."""
    artifact, own = Artifact(folder), backend.export_folder(device)
    if artifact.manifest.kind == "stage":
        raise BuildError(backend.stage_refusal)
    shutil.rmtree(folder / own, ignore_errors=True)
    writer.seal(folder, _unlisted(backend.export(artifact, device, optional), own))


def _inner_values(artifact: Artifact, exported: Callable[[Path], BackendSide], call: Call) -> Mapping[str, np.ndarray]:
    """A backend's values inside a graph, from a copy of the artifact in which that graph returns them all.

    The copy starts without any backend's files or record, as those were made for the graph as it was.
    """
    graph, name = artifact.graph(call.entry), graph_path(call.entry)
    returned = {port.value for port in graph.outputs}
    inner = [
        Output("saved", value.name, value.name)
        for node in graph.nodes
        for value in node.values()
        if value.shape is not None and "float" in value.dtype and value.name not in returned
    ]
    fields = {field: value for field, value in asdict(artifact.manifest).items() if field not in registry.NAMES}
    plain = _unlisted(Manifest(**fields), name, *(f"{backend}/" for backend in registry.NAMES))
    with tempfile.TemporaryDirectory(dir=artifact.folder.parent) as scratch:
        folder = Path(scratch)
        writer.write_file(folder, name, writer.encode_graph(replace(graph, outputs=(*graph.outputs, *inner))))
        for file in plain.files:
            os.symlink(artifact.folder / file, folder / file)
        writer.seal(folder, plain)
        results = exported(folder).run(call)
    return with_role(results, "saved") | {port.value: results[port.role, port.key] for port in graph.outputs}
