"""Writing a ``trainexport.*`` operator into an FX graph as the ATen operators of its definition."""

import functools
from collections.abc import Mapping
from typing import cast

import torch
from msgspec.structs import replace
from torch import fx
from torch.fx.node import Argument as FxArgument

from trainexport._torch import fakes, traced_operators
from trainexport.execution import interpreter, operators
from trainexport.ir import edit
from trainexport.ir.graph import Argument, Atom, Node, Ref, Size, Value

_TRACED_SIZE = 1009  # stands in for a dynamic size, and equals no static one that a definition compares it with
# A view that suited the traced strides may not suit the real ones, so these become reshapes.
_VIEWS = (torch.ops.aten.view.default, traced_operators.unsafe_view)


@functools.lru_cache(maxsize=256)
def _traced(op: str, args: tuple[tuple[str, Argument], ...], operands: tuple[Value | Size, ...]) -> fx.GraphModule:
    """The definition as a module of its operands, which ``args`` call ``operand0``, ``operand1`` and so on."""
    mode = fakes.new_fake_mode()
    lengths: dict[str, torch.SymInt] = {}

    def length(size: int | str) -> int | torch.SymInt:
        if isinstance(size, int):
            return size
        if size not in lengths:
            lengths[size] = fakes.new_size(mode, f"size{len(lengths)}", _TRACED_SIZE, 2, None)
        return lengths[size]

    def example(operand: Value | Size) -> torch.Tensor | int | torch.SymInt:
        if isinstance(operand, Size):
            return length(operand.expression)
        return torch.empty([*map(length, operand.dims)], dtype=getattr(torch, operand.dtype))

    def run(*given: torch.Tensor | torch.SymInt) -> list[torch.Tensor]:
        scope = {f"operand{number}": each for number, each in enumerate(given)}
        found = operators.resolve(op).function(**{name: interpreter.evaluate(each, scope) for name, each in args})
        return [found] if isinstance(found, torch.Tensor) else list(found)

    with mode:
        module = fakes.trace_symbolic(run, [*map(example, operands)])
    module.graph.eliminate_dead_code()
    return module


def _trace_for(node: Node, values: Mapping[str, Value]) -> fx.Graph:
    """The node's definition. Nodes that differ only in the names of their values share one trace."""
    operands: list[Value | Size] = []

    def numbered(atom: Atom) -> Atom:
        if not isinstance(atom, Ref | Size):
            return atom
        operands.append(replace(values[atom.name], name="tensor") if isinstance(atom, Ref) else atom)
        return type(atom)(f"operand{len(operands) - 1}")

    args = tuple(edit.map_atoms(node, numbered).args.items())
    return _traced(node.op, args, tuple(operands)).graph


def inline(
    graph: fx.Graph, node: Node, arguments: Mapping[str, FxArgument], values: Mapping[str, Value], device: torch.device
) -> list[FxArgument]:
    """Append the node's definition, on these FX ``arguments``, and return its results."""
    traced = _trace_for(node, values)
    flat = [item for each in arguments.values() for item in (each if isinstance(each, list) else [each])]
    passed = [item for atom, item in zip(node.atoms(), flat, strict=True) if isinstance(atom, Ref | Size)]
    found = dict(zip(traced.find_nodes(op="placeholder"), passed, strict=True))
    results = cast(list[fx.Node], traced.output_node().args[0])
    names = {made: value.name for made, value in zip(results, node.results, strict=True) if value}
    for each in traced.nodes:
        if each.op == "call_function":
            args, kwargs = fx.map_arg((each.args, each.kwargs), found.__getitem__)
            kwargs = {**kwargs, "device": device} if "device" in kwargs else dict(kwargs)
            target = torch.ops.aten.reshape.default if each.target in _VIEWS else each.target
            name = names.get(each, f"{node.values()[0].name}_{each.name.strip('_')}")
            found[each] = graph.create_node("call_function", target, args, kwargs, name)
    return [found[each] for each in results]
