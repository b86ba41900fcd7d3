"""Writing a ``trainexport.*`` operator into an FX graph as the ATen operators of its definition."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from trainexport._torch import fakes
from trainexport.execution import operators
from trainexport.ir.graph import Argument, Node, Ref, Size, Special, Value

aten = torch.ops.aten
_TRACED_SIZE = 1009  # stands in for a dynamic size, and equals no static one that a definition compares it with
# A view that suited the traced strides may not suit the real ones.
_STRIDE_FREE = {aten.view.default: aten.reshape.default, aten._unsafe_view.default: aten.reshape.default}


def _kind(argument: Argument, values: Mapping[str, Value]) -> Any:
    """All that a trace depends on: an argument's constants, or its dtype and shape."""
    if isinstance(argument, tuple):
        return tuple(_kind(item, values) for item in argument)
    return (
        Value("tensor", values[argument.name].dtype, values[argument.name].shape)
        if isinstance(argument, Ref)
        else argument
    )


@functools.lru_cache(maxsize=256)
def _traced(op: str, kinds: tuple[tuple[str, Any], ...]) -> fx.GraphModule:
    mode = fakes.new_fake_mode()
    lengths: dict[str, Any] = {}
    inputs: list[Any] = []

    def length(size: int | str) -> Any:
        if isinstance(size, str) and size not in lengths:
            lengths[size] = fakes.new_size(mode, f"size{len(lengths)}", _TRACED_SIZE, 2, None)
        return lengths.get(size, size)  # type: ignore[arg-type]

    def filled(kind: Any, take: Any) -> Any:
        if isinstance(kind, tuple):
            return [filled(item, take) for item in kind]
        if isinstance(kind, Value | Size):
            return take(kind)
        return operators.special_value(kind) if isinstance(kind, Special) else kind

    def make(kind: Value | Size) -> None:
        if isinstance(kind, Size):
            return inputs.append(length(kind.expression))
        with mode:
            inputs.append(torch.empty([*map(length, kind.dims)], dtype=getattr(torch, kind.dtype)))

    def run(*given: Any) -> list[torch.Tensor]:
        rest = iter(given)
        found = operators.resolve(op).function(**{name: filled(kind, lambda _: next(rest)) for name, kind in kinds})
        return [found] if isinstance(found, torch.Tensor) else list(found)

    filled(tuple(kind for _, kind in kinds), make)
    with mode:
        module: fx.GraphModule = make_fx(run, tracing_mode="symbolic")(*inputs)
    module.graph.eliminate_dead_code()
    return module


def inline(
    graph: fx.Graph, node: Node, arguments: Mapping[str, Any], values: Mapping[str, Value], device: torch.device
) -> list[Any]:
    """Append the node's definition, on these FX ``arguments``, and return its results."""
    traced = _traced(node.op, tuple((name, _kind(argument, values)) for name, argument in node.args.items())).graph
    flat = [item for each in arguments.values() for item in (each if isinstance(each, list) else [each])]
    passed = [item for atom, item in zip(node.atoms(), flat, strict=True) if isinstance(atom, Ref | Size)]
    found = dict(zip(traced.find_nodes(op="placeholder"), passed, strict=True))
    results: Any = traced.output_node().args[0]
    names = {made: value.name for made, value in zip(results, node.results, strict=True) if value}
    for each in traced.nodes:
        if each.op == "call_function":
            args, kwargs = fx.map_arg((each.args, each.kwargs), found.__getitem__)
            kwargs = {**kwargs, "device": device} if "device" in kwargs else dict(kwargs)
            target = _STRIDE_FREE.get(each.target, each.target)
            name = names.get(each, f"{node.values()[0].name}_{each.name.strip('_')}")
            found[each] = graph.create_node("call_function", target, args, kwargs, name)
    return [found[each] for each in results]
