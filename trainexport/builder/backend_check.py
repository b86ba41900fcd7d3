"""The check of a backend that has just been added to an artifact, and the refusal when it differs."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace

from trainexport.artifact import writer
from trainexport.artifact.manifest import graph_path
from trainexport.artifact.reader import Artifact
from trainexport.errors import ArtifactError, BuildError, Error
from trainexport.ir.graph import Graph, Output
from trainexport.verify import backends, locate, witnesses
from trainexport.verify.backend_side import BackendSide
from trainexport.verify.comparison import Mismatch
from trainexport.verify.graph_side import GraphSide
from trainexport.verify.sides import Call, Refused, with_role
from trainexport.verify.tensors import as_arrays

Add = Callable[[Path], None]  # writes a backend's files into an artifact's folder


def _inner_values(artifact: Artifact, backend: str, device: str, add: Add, call: Call) -> Mapping[str, np.ndarray]:
    """A backend's values inside a graph, from a copy of the artifact in which that graph returns them all."""
    graph, name = artifact.graph(call.entry), graph_path(call.entry)
    returned = {port.value for port in graph.outputs}
    inner = [
        Output("saved", value.name, value.name)
        for node in graph.nodes
        for value in node.values()
        if value.shape is not None and "float" in value.dtype and value.name not in returned
    ]
    plain = {file: each for file, each in artifact.manifest.files.items() if not file.startswith(("onnx/", "native/"))}
    del plain[name]
    with tempfile.TemporaryDirectory(dir=artifact.folder.parent) as scratch:
        folder = Path(scratch)
        writer.write_file(folder, name, writer.encode_graph(replace(graph, outputs=(*graph.outputs, *inner))))
        for file in plain:
            os.symlink(artifact.folder / file, folder / file)
        writer.seal(folder, replace(artifact.manifest, files=plain, onnx=None, native={}))
        add(folder)
        results = BackendSide(Artifact(folder), backend, device).run(call)
    return with_role(results, "saved") | {port.value: results[port.role, port.key] for port in graph.outputs}


def add_checked(folder: Path, backend: str, device: str, add: Add, example: Mapping[str, torch.Tensor] | None) -> None:
    """Add a backend to an artifact that is not in place yet. Raises BuildError unless it trains as the graphs do."""
    add(folder)
    artifact = Artifact(folder)

    def witness(graph: Graph, call: Call) -> Mapping[str, bool]:
        assert isinstance(comparison.reference, GraphSide)
        with contextlib.suppress(Error, OSError, Refused):  # the results alone then show roughly where
            values = _inner_values(artifact, backend, device, add, call)
            return witnesses.beside_values(comparison.reference, values, graph, call)
        return {}

    try:
        comparison = backends.open_comparison(artifact, backend, device)
        backends.check_backend(artifact, comparison, [as_arrays(example)] if example else [])
    except Mismatch as mismatch:
        raise BuildError(
            f"The {backend} backend does not train as the model does: {locate.explain(comparison, mismatch, witness)} "
            "Use the fx backend for this model."
        ) from None
    except Refused as refusal:
        raise BuildError(f"The {backend} backend cannot be checked: {refusal}.") from None
    except ArtifactError as error:
        raise BuildError(
            f"The {backend} backend cannot run this model: {error.__cause__ or error}. Use the fx backend for it."
        ) from error
