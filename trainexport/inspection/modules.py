"""An artifact's graphs as ``torch.fx.GraphModule``s in plain ATen operators."""

import ast
import functools
import math
import operator
from collections.abc import Callable, Sequence

import torch
from torch import fx
from torch.fx.node import Argument as FxArgument

from trainexport.artifact.reader import Artifact, StrPath
from trainexport.backends.graphs import runnable_graph
from trainexport.execution import operators
from trainexport.inspection.inlining import inline
from trainexport.inspection.views import main_views, view
from trainexport.ir import sizes
from trainexport.ir.graph import Constant, Graph, Node, Size, Special, Value
from trainexport.ir.walker import Walker
from trainexport.ops.definitions import DEFINITIONS
from trainexport.passes.dense_operands import dense_operands

Function = Callable[..., object]

_OPERATORS: dict[type, Function] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.USub: operator.neg, ast.Not: torch.sym_not,
    ast.And: operator.and_, ast.Or: operator.or_, ast.Eq: operator.eq, ast.NotEq: operator.ne,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip
_FUNCTIONS: dict[str, Function] = {**sizes.FUNCTIONS, "float": torch.sym_float, "int": torch.sym_int, "pow": math.pow}
_PAIRWISE = {"max": torch.sym_max, "min": torch.sym_min}


class _Converter(Walker[FxArgument]):
    """A walk that appends each node, and the arithmetic of its sizes, to an FX graph."""

    def __init__(self, graph: Graph, device: torch.device) -> None:
        super().__init__()
        self.graph, self.device, self.values = fx.Graph(), device, graph.values()

    def _call(self, function: Function, *args: FxArgument, name: str | None = None) -> fx.Node:
        return self.graph.create_node("call_function", function, args, name=name)

    def _fold(self, function: Function, parts: list[ast.expr]) -> FxArgument:
        return functools.reduce(functools.partial(self._call, function), map(self._size, parts))

    def _size(self, tree: ast.expr) -> FxArgument:
        match tree:
            case ast.Constant(int() | float() as number):
                return number
            case ast.Name(name):
                return self.scope[name]
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return self._call(_OPERATORS[type(op)], self._size(left), self._size(right))
            case ast.UnaryOp(op, operand):
                return self._call(_OPERATORS[type(op)], self._size(operand))
            case ast.IfExp(test, first, second):
                return self._call(torch.sym_ite, *map(self._size, (test, first, second)))
            case ast.Compare(left, ops, rest):
                pairs = zip([left, *rest], ops, rest, strict=False)
                return self._size(ast.BoolOp(ast.And(), [ast.Compare(a, [op], [b]) for a, op, b in pairs]))
            case ast.BoolOp(op, parts):
                return self._fold(_OPERATORS[type(op)], parts)
            case ast.Call(ast.Name(name), args) if name in _PAIRWISE:
                return self._fold(_PAIRWISE[name], args)
            case ast.Call(ast.Name(name), args):
                return self._call(_FUNCTIONS[name], *map(self._size, args))
        raise ValueError(f"{ast.unparse(tree)!r} is not a size expression")

    def dimension(self, name: str, tensor: FxArgument, axis: int) -> fx.Node:
        return self._call(torch.ops.aten.sym_size.int, tensor, axis, name=name)

    def size(self, size: Size) -> FxArgument:
        return self._size(sizes.tree(size.expression))

    def constant(self, constant: Constant) -> FxArgument:
        return operators.special_value(constant) if isinstance(constant, Special) else constant

    def sequence(self, items: list[FxArgument]) -> FxArgument:
        return items

    def bind(self, value: Value, found: FxArgument) -> None:
        assert isinstance(found, fx.Node)
        found.meta |= {"dtype": getattr(torch, value.dtype), "shape": value.shape}
        super().bind(value, found)

    def call(self, node: Node, arguments: dict[str, FxArgument]) -> Sequence[FxArgument]:
        if node.op in DEFINITIONS:
            return inline(self.graph, node, arguments, self.values, self.device)
        op = operators.resolve(node.op)
        args, kwargs = op.split(arguments)
        if op.row.factory:
            kwargs["device"] = self.device
        if not op.returns_sequence(node):
            return [self.graph.create_node("call_function", op.function, tuple(args), kwargs, node.result.name)]
        made = self.graph.call_function(op.function, tuple(args), kwargs)
        return [
            self._call(operator.getitem, made, position, name=value.name) if value else None
            for position, value in enumerate(node.results)
        ]

    def visit(self, node: Node) -> None:
        last = next(iter(reversed(self.graph.nodes)), None)
        super().visit(node)
        for each in reversed(self.graph.nodes):
            if each is last:
                break
            each.meta |= {"phase": node.phase, "layer": node.layer}


def _as_module(graph: Graph, device: torch.device) -> fx.GraphModule:
    graph = dense_operands(graph)
    converter = _Converter(graph, device)
    inputs = [converter.graph.placeholder(port.value.name) for port in graph.inputs]
    for made in inputs:
        made.target = made.name  # FX has made it a name that shadows nothing
    converter.graph.output(tuple(converter.walk(graph, inputs)))
    module = fx.GraphModule(torch.nn.Module(), converter.graph)
    module.meta["inputs"] = [(port.role, port.key) for port in graph.inputs]
    module.meta["outputs"] = [(port.role, port.key) for port in graph.outputs]
    return module


def graphs(path: StrPath, device: str | torch.device = "cpu") -> dict[str, fx.GraphModule]:
    """The "forward", "backward", "joint", "update" and "step" graphs of an artifact. A stage has no "step".

    An artifact from ``build_step`` has only "step". Each method NAME adds a graph "call_NAME".

    Each is a pure function of tensors. ``module.meta["inputs"]`` and ``module.meta["outputs"]`` give the
    ``(role, key)`` of each argument and result, such as ``("gradient", "fc1.weight")``.
    """
    artifact = Artifact(path)
    for entry in artifact.manifest.entry_points:
        runnable_graph(artifact, entry)
    return {name: _as_module(view(artifact, name), torch.device(device)) for name in main_views(artifact)}
