"""One stored graph as a compiled library that updates the state in place."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from trainexport._torch import inductor, tracing
from trainexport.artifact.manifest import SIGNATURE_OF, Library
from trainexport.artifact.reader import Artifact
from trainexport.artifact.signature import Signature
from trainexport.backends.fx import pipeline
from trainexport.backends.fx.runner import preferred_channels_last
from trainexport.backends.graphs import checked_graph
from trainexport.backends.native.passes.aten_calls import aten_calls
from trainexport.capture.expressions import print_size
from trainexport.errors import BuildError, first_line
from trainexport.execution import interpreter
from trainexport.ir import edit, sizes
from trainexport.ir.graph import Graph


def _in_place(graph: Graph, device: torch.device) -> Any:
    def run(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        state = {port.key: tensor for port, tensor in zip(graph.inputs, tensors, strict=True) if port.role == "state"}
        results = list(zip(graph.outputs, interpreter.run(graph, tensors, device), strict=True))
        for port, tensor in results:
            if port.role == "state":
                state[port.key].copy_(tensor)
        return tuple(tensor for port, tensor in results if port.role != "state")

    return run


def _conditions(mode: Any, dims: dict[str, Any]) -> tuple[str, ...]:
    """All that tracing and compiling assumed about the dimensions. The library itself checks none of it."""
    now = {name: tracing.expression_of(size) for name, size in dims.items()}
    names = {expression: name for name, expression in reversed(now.items()) if expression.is_Symbol}
    found = [f"{name} == {print_size(each, names)}" for name, each in now.items() if names.get(each) != name]
    for symbol, name in names.items():
        low, high = tracing.size_range(mode, symbol)
        found.append(f"{max(low, 2)} <= {name}" + (f" <= {high}" if high else ""))
    assumed = tracing.size_assumptions(mode)
    return (*found, *(print_size(each, names) for each in assumed if each.free_symbols <= names.keys()))


def compile_graph(
    graph: Graph, signature: Signature, device: torch.device, channels_last: Collection[str], path: Path
) -> tuple[str, ...]:
    """Write the library of a stored graph to ``path``, and return the conditions on sizes under which it holds."""
    graph = aten_calls(pipeline.for_compiler(graph, device), device)
    mode = tracing.new_fake_mode()
    dims = {
        name: tracing.new_size(mode, name, dim.example, 2, dim.max)
        for name, dim in signature.dims.items()
        if name in edit.names_in(graph)
    }
    with mode:
        fakes = [
            torch.empty(
                [sizes.evaluate(n, dims) for n in port.value.dims],
                dtype=getattr(torch, port.value.dtype),
                device=device,
            )
            for port in graph.inputs
        ]
        for number, port in enumerate(graph.inputs):
            if port.role == "state" and port.key in channels_last:
                fakes[number] = torch.empty_like(fakes[number], memory_format=torch.channels_last)
    inductor.compile_package(inductor.trace(_in_place(graph, device), fakes, mode), fakes, path)
    return _conditions(mode, dims)


def compile_entry(artifact: Artifact, entry: Any, device: torch.device, prefix: str) -> tuple[Library, ...]:
    graph, channels_last = checked_graph(artifact, entry), preferred_channels_last(artifact, device)
    signature, file = artifact.manifest.signatures[SIGNATURE_OF.get(entry, "train")], f"{prefix}{entry}.pt2"
    try:
        conditions = compile_graph(graph, signature, device, channels_last, artifact.folder / file)
    except Exception as error:
        raise BuildError(
            f"AOTInductor cannot compile this step ({type(error).__name__}: {first_line(error)}). "
            "The fx backend does not need it."
        ) from error
    return (Library(entry, file, conditions),)
