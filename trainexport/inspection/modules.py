"""An artifact's graphs as ``torch.fx.GraphModule``s in plain ATen operators."""

import ast
import functools
import math
import operator
from typing import Any

import torch
from torch import fx

from trainexport.artifact.reader import Artifact, StrPath
from trainexport.backends.graphs import checked_graph
from trainexport.execution import operators
from trainexport.inspection.inlining import inline
from trainexport.inspection.views import main_views, view
from trainexport.ir import sizes
from trainexport.ir.graph import Argument, Graph, Node, Ref, Size, Special, Value, bare_dims
from trainexport.ops.definitions import DEFINITIONS
from trainexport.passes.dense_operands import dense_operands

_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.USub: operator.neg, ast.Not: torch.sym_not,
    ast.And: operator.and_, ast.Or: operator.or_, ast.Eq: operator.eq, ast.NotEq: operator.ne,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip
_FUNCTIONS = sizes.FUNCTIONS | {"float": torch.sym_float, "int": torch.sym_int, "pow": math.pow}
_PAIRWISE = {"max": torch.sym_max, "min": torch.sym_min}


class _Converter:
    def __init__(self, graph: Graph, device: torch.device) -> None:
        self.graph, self.device, self.values = fx.Graph(), device, graph.values()
        self.found: dict[str, fx.Node] = {}

    def _call(self, function: Any, *args: Any) -> fx.Node:
        return self.graph.call_function(function, args)

    def _size(self, tree: Any) -> Any:
        match tree:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.found[name]
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return self._call(_OPERATORS[type(op)], self._size(left), self._size(right))
            case ast.UnaryOp(op, operand):
                return self._call(_OPERATORS[type(op)], self._size(operand))
            case ast.IfExp(test, first, second):
                return self._call(torch.sym_ite, *map(self._size, (test, first, second)))
            case ast.Compare(left, ops, rest):
                pairs = zip([left, *rest], ops, rest, strict=False)
                return self._size(ast.BoolOp(ast.And(), [ast.Compare(a, [op], [b]) for a, op, b in pairs]))
            case ast.Call(ast.Name(name), args) if name not in _PAIRWISE:
                return self._call(_FUNCTIONS[name], *map(self._size, args))
        function = _OPERATORS[type(tree.op)] if isinstance(tree, ast.BoolOp) else _PAIRWISE[tree.func.id]
        parts = tree.values if isinstance(tree, ast.BoolOp) else tree.args
        return functools.reduce(functools.partial(self._call, function), map(self._size, parts))

    def _argument(self, argument: Argument) -> Any:
        if isinstance(argument, tuple):
            return [*map(self._argument, argument)]
        if isinstance(argument, Ref):
            return self.found[argument.name]
        if isinstance(argument, Size):
            return self._size(sizes.tree(argument.expression))
        return operators.special_value(argument) if isinstance(argument, Special) else argument

    def bind_dims(self, value: Value) -> None:
        for axis, name in bare_dims(value):
            if name not in self.found:
                size = torch.ops.aten.sym_size.int
                self.found[name] = self.graph.create_node(
                    "call_function", size, (self.found[value.name], axis), {}, name
                )

    def define(self, value: Value, made: fx.Node) -> None:
        self.found[value.name] = made
        made.meta |= {"dtype": getattr(torch, value.dtype), "shape": value.shape}

    def add(self, node: Node) -> None:
        last, op = next(iter(reversed(self.graph.nodes)), None), operators.resolve(node.op)
        named = {name: self._argument(argument) for name, argument in node.args.items()}
        if node.op in DEFINITIONS:
            results = inline(self.graph, node, named, self.values, self.device)
        else:
            args, kwargs = op.split(named | ({"device": self.device} if op.is_factory else {}))
            several = op.returns_sequence(node)
            name = None if several else node.result.name
            results = [made := self.graph.create_node("call_function", op.function, tuple(args), kwargs, name)]
            if several:
                results = [
                    value and self.graph.create_node("call_function", operator.getitem, (made, n), {}, value.name)
                    for n, value in enumerate(node.results)
                ]
        for value, result in zip(node.results, results, strict=True):
            if value is not None:
                self.define(value, result)
                self.bind_dims(value)
        for each in reversed(self.graph.nodes):
            if each is last:
                break
            each.meta |= {"phase": node.phase, "layer": node.layer}


def _as_module(graph: Graph, device: torch.device) -> fx.GraphModule:
    graph = dense_operands(graph)
    converter = _Converter(graph, device)
    for port in graph.inputs:
        made = converter.graph.placeholder(port.value.name)
        made.target = made.name  # FX has made it a name that shadows nothing
        converter.define(port.value, made)
    for port in graph.inputs:
        converter.bind_dims(port.value)
    for node in graph.nodes:
        converter.add(node)
    converter.graph.output(tuple(converter.found[port.value] for port in graph.outputs))
    module = fx.GraphModule(torch.nn.Module(), converter.graph)
    module.meta["inputs"] = [(port.role, port.key) for port in graph.inputs]
    module.meta["outputs"] = [(port.role, port.key) for port in graph.outputs]
    return module


def graphs(path: StrPath, device: Any = "cpu") -> dict[str, fx.GraphModule]:
    """The "forward", "backward", "joint", "update" and "step" graphs of an artifact. A stage has no "step".

    Each is a pure function of tensors. ``module.meta["inputs"]`` and ``module.meta["outputs"]`` give the
    ``(role, key)`` of each argument and result, such as ``("gradient", "fc1.weight")``.
    """
    artifact = Artifact(path)
    for entry in artifact.manifest.entry_points:
        checked_graph(artifact, entry)
    return {name: _as_module(view(artifact, name), torch.device(device)) for name in main_views(artifact)}
