"""Running a graph node by node: the meaning of a stored graph, and the way to trace one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from trainexport.execution import operators
from trainexport.ir import sizes
from trainexport.ir.graph import Argument, Graph, Node, Ref, Size, Special, Value, bare_dims


def _symbolic(pair: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda first, *rest: _symbolic(pair)(pair(first, rest[0]), *rest[1:]) if rest else first


# These accept symbolic sizes too, without pinning them.
_FUNCTIONS = sizes.FUNCTIONS | {
    "float": torch.sym_float,
    "int": torch.sym_int,
    "max": _symbolic(torch.sym_max),
    "min": _symbolic(torch.sym_min),
    "pow": lambda base, exponent: torch.sym_float(base) ** exponent,
    "sqrt": torch.sym_sqrt,
}


def bind(scope: dict[str, Any], value: Value, found: Any) -> None:
    scope[value.name] = found
    for axis, name in bare_dims(value):
        if name not in scope:
            scope[name] = found.shape[axis]


def evaluate(argument: Argument, scope: dict[str, Any]) -> Any:
    if isinstance(argument, tuple):
        return [evaluate(item, scope) for item in argument]
    if isinstance(argument, Ref):
        return scope[argument.name]
    if isinstance(argument, Size):
        return sizes.evaluate(argument.expression, scope, _FUNCTIONS)
    return operators.special_value(argument) if isinstance(argument, Special) else argument


def run_node(node: Node, scope: dict[str, Any], device: torch.device) -> None:
    """Run one node on the values and dimensions in ``scope``, and add its results there."""
    operator = operators.resolve(node.op)
    args, kwargs = operator.split({name: evaluate(argument, scope) for name, argument in node.args.items()})
    if operator.is_factory:
        kwargs["device"] = device
    found = operator.function(*args, **kwargs)
    if node.results:
        for value, item in zip(node.results, found if operator.returns_sequence(node) else [found], strict=True):
            if value is not None:
                bind(scope, value, item)


def run(
    graph: Graph,
    inputs: Sequence[torch.Tensor],
    device: torch.device,
    after_node: Callable[[Node, dict[str, Any]], None] | None = None,
) -> list[torch.Tensor]:
    """The graph's outputs. Inputs and outputs include state."""
    scope: dict[str, Any] = {}
    for port, tensor in zip(graph.inputs, inputs, strict=True):
        bind(scope, port.value, tensor)
    for node in graph.nodes:
        run_node(node, scope, device)
        if after_node:
            after_node(node, scope)
    return [scope[port.value] for port in graph.outputs]
