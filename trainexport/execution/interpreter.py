"""Running a graph node by node: the meaning of a stored graph, and the way to trace one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from trainexport import ops
from trainexport.execution import operators
from trainexport.ir import sizes
from trainexport.ir.graph import Argument, Constant, Graph, Node, Size, Special
from trainexport.ir.walker import Walker

# These accept symbolic sizes too, without pinning them.
_FUNCTIONS = sizes.FUNCTIONS | {
    "float": torch.sym_float,
    "int": torch.sym_int,
    "max": lambda *numbers: functools.reduce(torch.sym_max, numbers),
    "min": lambda *numbers: functools.reduce(torch.sym_min, numbers),
    "pow": lambda base, exponent: torch.sym_float(base) ** exponent,
    "sqrt": torch.sym_sqrt,
}
_DRAWS = ("trainexport.random_key", "trainexport.uniform", "trainexport.bernoulli")


class _Interpreter(Walker[Any]):
    """A walk over tensors and numbers, real or fake."""

    def __init__(self, scope: dict[str, Any], device: torch.device) -> None:
        super().__init__(scope)
        self.device = device

    def dimension(self, name: str, tensor: torch.Tensor, axis: int) -> int:
        return tensor.shape[axis]

    def size(self, size: Size) -> object:
        return sizes.evaluate(size.expression, self.scope, _FUNCTIONS)

    def constant(self, constant: Constant) -> object:
        return operators.special_value(constant) if isinstance(constant, Special) else constant

    def sequence(self, items: list[object]) -> list[object]:
        return items

    def call(self, node: Node, arguments: dict[str, object]) -> Sequence[object]:
        callee = operators.resolve(node.op)
        args, kwargs = callee.split(arguments)
        if callee.row.factory:
            kwargs["device"] = self.device
        found = callee.function(*args, **kwargs)
        if not node.results:
            return []
        return found if callee.returns_sequence(node) else [found]


class _Retracer(_Interpreter):
    """It calls our own operators as torch operators, so that each optimizer and draw is one node again."""

    def call(self, node: Node, arguments: dict[str, object]) -> Sequence[object]:
        row = ops.traits(node.op)
        if not row.optimizer and not row.opaque and node.op not in _DRAWS:
            return super().call(node, arguments)
        found = getattr(torch.ops.trainexport, ops.describe(node.op).name)(**arguments)
        return found if isinstance(found, list | tuple) else [found]


def retrace(graph: Graph, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The graph's outputs, inside another trace."""
    return _Retracer({}, torch.device("cpu")).walk(graph, inputs)


def evaluate(argument: Argument, scope: dict[str, Any]) -> Any:
    """An argument as a tensor, a number or a list, given the values and dimensions in ``scope``."""
    return _Interpreter(scope, torch.device("cpu")).argument(argument)


def run_node(node: Node, scope: dict[str, Any], device: torch.device) -> None:
    """Run one node on the values and dimensions in ``scope``, and add its results there."""
    _Interpreter(scope, device).visit(node)


def run(
    graph: Graph,
    inputs: Sequence[torch.Tensor],
    device: torch.device,
    after_node: Callable[[Node, dict[str, Any]], None] | None = None,
) -> list[torch.Tensor]:
    """The graph's outputs. Inputs and outputs include state. ``after_node`` sees each node and the scope."""
    interpreter = _Interpreter({}, device)
    for port, tensor in zip(graph.inputs, inputs, strict=True):
        interpreter.bind(port.value, tensor)
    for node in graph.nodes:
        interpreter.visit(node)
        if after_node:
            after_node(node, interpreter.scope)
    return [interpreter.scope[port.value] for port in graph.outputs]
