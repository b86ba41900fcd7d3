"""One stored graph as a compiled library that updates the state in place."""

import ast
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from trainexport._torch import any_size, fakes, inductor
from trainexport.artifact.manifest import EntryName, Library, signature_name
from trainexport.artifact.reader import Artifact
from trainexport.artifact.signature import Signature, example_dims
from trainexport.backends import threads
from trainexport.backends.fx.runner import preferred_channels_last
from trainexport.backends.graphs import runnable_graph
from trainexport.backends.native.pipeline import for_compiler
from trainexport.backends.native.size_one import least_sizes
from trainexport.capture.expressions import print_size
from trainexport.errors import BuildError, first_line
from trainexport.execution import interpreter
from trainexport.ir import edit, sizes
from trainexport.ir.graph import Graph, Input, Node, Size, bare_dims


def _in_place(graph: Graph, device: torch.device) -> Callable[..., tuple[torch.Tensor, ...]]:
    """The graph as a function of all its inputs, which copies new state into the old and returns the rest."""

    lengths = {name for value in graph.values().values() for _, name in bare_dims(value)}

    def after_node(node: Node, scope: Mapping[str, Any]) -> None:
        """Inductor cannot slice by a number that was read from a tensor, unless it knows that to be a length."""
        for name in lengths.intersection(value.name for value in node.values()):
            fakes.assume(scope[name] >= 0)

    def run(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        state = {port.key: tensor for port, tensor in zip(graph.inputs, tensors, strict=True) if port.role == "state"}
        results = list(zip(graph.outputs, interpreter.run(graph, tensors, device, after_node), strict=True))
        for port, tensor in results:
            if port.role == "state":
                state[port.key].copy_(tensor)
        return tuple(tensor for port, tensor in results if port.role != "state")

    return run


def _comparisons(signature: Signature, dims: Mapping[str, torch.SymInt]) -> set[object]:
    """The signature's constraints that are one comparison, as torch would word them either way round."""
    found: set[object] = set()
    for constraint in signature.constraints:
        tree = sizes.tree(constraint)
        if isinstance(tree, ast.Compare) and len(tree.ops) == 1 and sizes.names(constraint) <= dims.keys():
            test = interpreter.evaluate(Size(constraint), dict(dims))
            if isinstance(test, torch.SymBool):
                expression = fakes.expression_of(test)
                found |= {expression, getattr(expression, "reversed", expression)}
    return found


def _conditions(mode: fakes.FakeTensorMode, dims: Mapping[str, torch.SymInt], signature: Signature) -> tuple[str, ...]:
    """What tracing and compiling assumed about the dimensions, beyond the signature. The library checks none of it."""
    now = {name: fakes.expression_of(size) for name, size in dims.items()}
    names = {expression: name for name, expression in reversed(now.items()) if expression.is_Symbol}
    found = [f"{name} == {print_size(each, names)}" for name, each in now.items() if names.get(each) != name]
    for symbol, name in names.items():
        low, high = fakes.size_range(mode, symbol)
        if low > signature.dims[name].min or high != signature.dims[name].max:
            found.append(f"{low} <= {name}" + (f" <= {high}" if high else ""))
    assumed = [each for each in fakes.size_assumptions(mode) if each.free_symbols <= names.keys()]
    given = _comparisons(signature, dims)
    found += [print_size(each, names) for each in assumed if each not in given]
    return tuple(each for each in found if each not in signature.constraints)


def compile_graph(
    graph: Graph, signature: Signature, device: torch.device, channels_last: Collection[str], path: Path
) -> tuple[str, ...]:
    """Write the library of a stored graph to ``path``, and return the conditions on sizes under which it holds."""
    least = least_sizes(graph, signature)
    is_small = device.type == "cpu" and threads.smallness(graph)(example_dims(signature))
    graph, mode = for_compiler(graph, device), fakes.new_fake_mode()
    names = edit.names_in(graph)

    def example(port: Input) -> torch.Tensor:
        shape = [sizes.evaluate(size, dims) for size in port.value.dims]
        tensor = torch.empty(shape, dtype=getattr(torch, port.value.dtype), device=device)
        is_converted = port.role == "state" and port.key in channels_last
        return torch.empty_like(tensor, memory_format=torch.channels_last) if is_converted else tensor

    with any_size.ignoring_shortcuts(mode):
        dims = {
            name: fakes.new_size(mode, name, max(dim.example, 2), least[name], dim.max, may_be_one=True)
            for name, dim in signature.dims.items()
            if name in names
        }
        with mode:
            examples = [example(port) for port in graph.inputs]
        inductor.compile_package(
            inductor.trace(_in_place(graph, device), examples, mode), examples, path, pooled=is_small
        )
    return _conditions(mode, dims, signature)


def compile_entry(artifact: Artifact, entry: EntryName, device: torch.device, prefix: str) -> Library:
    """Compile an entry point into the artifact's folder, under a file name that starts with ``prefix``."""
    graph, channels_last = runnable_graph(artifact, entry), preferred_channels_last(artifact, device)
    signature, file = artifact.manifest.signatures[signature_name(entry)], f"{prefix}{entry}.pt2"
    try:
        conditions = compile_graph(graph, signature, device, channels_last, artifact.folder / file)
    except Exception as error:
        raise BuildError(
            f"AOTInductor cannot compile this step ({type(error).__name__}: {first_line(error)}). "
            "The fx backend does not need it."
        ) from error
    return Library(entry, file, conditions)
