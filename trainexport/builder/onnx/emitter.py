"""Writing ONNX nodes: constants, casts and sizes, each made once."""

import ast
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnxscript import ir

from trainexport.artifact import sizes
from trainexport.artifact.graph import Node, Size

OPSET, IR_VERSION = 20, 9
Length = int | str | Size
_SIZE_OPERATORS = {
    ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Eq: "Equal", ast.Lt: "Less", ast.LtE: "LessOrEqual",
    ast.Gt: "Greater", ast.GtE: "GreaterOrEqual", ast.And: "And", ast.Or: "Or",
}  # fmt: skip


class Untranslatable(Exception):
    """A rule does not cover these arguments, so the next way of translating the node is tried."""


def held_as(dtype: str) -> str:
    """ONNX Runtime has few 16-bit kernels for the CPU, so such values are float32 that has been rounded."""
    if dtype.startswith("complex"):
        raise Untranslatable
    return "float32" if dtype in ("float16", "bfloat16") else dtype


def onnx_type(dtype: str) -> ir.DataType:
    return ir.DataType.BFLOAT16 if dtype == "bfloat16" else ir.DataType.from_numpy(np.dtype(dtype))


@dataclass(frozen=True)
class Tensor:
    """An ONNX value with its type in the stored graph, and the node there that made it."""

    value: Any
    dtype: str
    shape: tuple[int | str, ...] = ()
    source: Node | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)


class Emitter:
    """``emitter.Add(a, b)`` writes a node. ``results`` are the types that the node in hand must give."""

    def __init__(self, parent: "Emitter | None" = None) -> None:
        self.nodes: list[ir.Node] = []
        self.tensors: dict[str, Tensor] = dict(parent.tensors) if parent else {}
        self.dims: dict[str, Tensor | tuple[Tensor, int]] = dict(parent.dims) if parent else {}
        self.results: list[Tensor | None] = []
        self.label = "graph"
        self._made: dict[Any, Any] = dict(parent._made) if parent else {}
        self._numbers: Iterator[int] = parent._numbers if parent else itertools.count()

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return functools.partial(self.node, op_type)

    def node(
        self, op_type: str, /, *inputs: Any, outputs: int | None = None, fresh: bool = False, **attributes: Any
    ) -> Any:
        """One value, or a list if the number of ``outputs`` is given. An equal node is reused, unless ``fresh``."""
        values = [each.value if isinstance(each, Tensor) else each for each in inputs]
        if op_type == "Not" and (inner := values[0].producer()) is not None and inner.op_type == "Not":
            return inner.inputs[0]
        attributes = {name: int(value) if isinstance(value, bool) else value for name, value in attributes.items()}
        plain = all(isinstance(value, int | float | str | list) for value in attributes.values())
        key = (op_type, *values, outputs, repr(attributes)) if plain and not fresh else object()
        if key not in self._made:
            name = f"{self.label}/{op_type}_{next(self._numbers)}"
            made = ir.node(op_type, values, attributes, num_outputs=outputs or 1, name=name)
            for position, value in enumerate(made.outputs):
                value.name = f"{name}:{position}"
            self.nodes.append(made)
            self._made[key] = list(made.outputs) if outputs else made.outputs[0]
        return self._made[key]

    @property
    def out(self) -> Tensor:
        return next(result for result in self.results if result is not None)

    def constant(self, value: Any, dtype: str = "int64") -> Any:
        with np.errstate(over="ignore"):
            array = np.array(value).astype(held_as(dtype))
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._made:
            self._made[key] = self.Constant(value=ir.tensor(array))
        return self._made[key]

    def cast(self, operand: Any, dtype: str | None = None) -> Any:
        """A tensor, a number or a size, in this dtype or else the result's."""
        dtype = held_as(dtype or self.out.dtype)
        operand = self.size(operand) if isinstance(operand, Size | str) else operand
        if isinstance(operand, complex):
            raise Untranslatable
        if not isinstance(operand, Tensor):
            return self.constant(operand, dtype)
        return operand.value if held_as(operand.dtype) == dtype else self.Cast(operand, to=int(onnx_type(dtype)))

    def convert(self, value: Any, found: str, wanted: str) -> Any:
        return self.cast(Tensor(value, found), wanted)

    def ints(self, lengths: Sequence[Length]) -> Any:
        """A vector of sizes."""
        if all(isinstance(length, int) for length in lengths):
            return self.constant(lengths)
        first = self.constant([0])
        parts = [
            self.constant([n]) if isinstance(n, int) else self.Unsqueeze(self.cast(n, "int64"), first) for n in lengths
        ]
        return self.Concat(*parts, axis=0) if len(parts) > 1 else parts[0]

    def reshape(self, value: Any, shape: Sequence[Length]) -> Any:
        if sum(not isinstance(size, int) for size in shape) == 1 and 0 not in shape and -1 not in shape:
            shape = [size if isinstance(size, int) else -1 for size in shape]
        return self.Reshape(value, self.ints(shape), allowzero=-1 not in shape)

    def full(self, shape: Sequence[Length], fill: Any, dtype: str | None = None) -> Any:
        dtype = held_as(dtype or self.out.dtype)
        if isinstance(fill, Size | Tensor):
            return self.Expand(self.cast(fill, dtype), self.ints(shape))
        if not shape:
            return self.cast(fill, dtype)
        with np.errstate(over="ignore"):
            return self.ConstantOfShape(self.ints(shape), value=ir.tensor(np.array([fill]).astype(dtype)))

    def arange(self, length: Length) -> Any:
        return self.Range(self.constant(0), self.cast(length, "int64"), self.constant(1))

    def size(self, expression: str | Size) -> Tensor:
        return self._size(sizes.tree(expression.expression if isinstance(expression, Size) else expression))

    def _dimension(self, name: str) -> Tensor:
        if isinstance(found := self.dims[name], Tensor):
            return found
        return Tensor(self.Gather(self.Shape(found[0]), self.constant(found[1])), "int64")

    def _combined(self, op_type: str, parts: Sequence[ast.AST], dtype: str | None = None) -> Tensor:
        operands = [self._size(part) for part in parts]
        dtype = dtype or ("float64" if any(each.dtype == "float64" for each in operands) else "int64")
        values = [self.cast(each, dtype) for each in operands]
        return Tensor(
            functools.reduce(functools.partial(self.node, op_type), values)
            if values[1:]
            else self.node(op_type, *values),
            dtype,
        )

    def _size(self, tree: Any) -> Tensor:
        match tree:
            case ast.Constant(number):
                dtype = {bool: "bool", int: "int64", float: "float64"}[type(number)]
                return Tensor(self.constant(number, dtype), dtype)
            case ast.Name(name):
                return self._dimension(name)
            case ast.BinOp(left, ast.FloorDiv(), right):
                return self._size(ast.Call(ast.Name("floor"), [ast.BinOp(left, ast.Div(), right)], []))
            case ast.BinOp(left, ast.Div(), right) | ast.Call(ast.Name("pow"), [left, right]):
                return self._combined("Pow" if isinstance(tree, ast.Call) else "Div", [left, right], "float64")
            case ast.BinOp(left, op, right):
                return self._combined(_SIZE_OPERATORS.get(type(op), "Mod"), [left, right])
            case ast.UnaryOp(op, operand):
                return (
                    self._combined("Not", [operand], "bool")
                    if isinstance(op, ast.Not)
                    else self._combined("Neg", [operand])
                )
            case ast.BoolOp(op, parts):
                return self._combined(_SIZE_OPERATORS[type(op)], parts, "bool")
            case ast.Compare(left, [op], [right]):
                value = self._combined(_SIZE_OPERATORS.get(type(op), "Equal"), [left, right]).value
                return Tensor(self.Not(value) if isinstance(op, ast.NotEq) else value, "bool")
            case ast.IfExp(test, first, second):
                sides = [self._size(first), self._size(second)]
                dtype = "float64" if any(side.dtype == "float64" for side in sides) else "int64"
                return Tensor(
                    self.Where(self.cast(self._size(test), "bool"), *(self.cast(s, dtype) for s in sides)), dtype
                )
            case ast.Call(ast.Name("max" | "min" | "abs" as name), parts):
                return self._combined(name.title(), parts)
            case ast.Call(ast.Name("floor" | "ceil" | "round" as name), [part]):
                return Tensor(self.cast(self._combined(name.title(), [part], "float64"), "int64"), "int64")
            case ast.Call(ast.Name("float" | "int" as name), [part]):
                return Tensor(self.cast(self._size(part), f"{name}64"), f"{name}64")
            case ast.Call(ast.Name("sqrt"), [part]):
                return self._combined("Sqrt", [part], "float64")
            case ast.Call(ast.Name("log2"), [part]):
                return Tensor(
                    self.Div(self._combined("Log", [part], "float64"), self.constant(math.log(2), "float64")), "float64"
                )
        raise Untranslatable


def text(length: Length) -> str:
    """A size as a part of an expression."""
    return f"({length.expression if isinstance(length, Size) else length})"


def computed(expression: str) -> int | str:
    return expression if sizes.names(expression) else int(sizes.evaluate(expression, {}))


def product(lengths: Sequence[Length]) -> int | str:
    return computed(" * ".join(map(text, lengths)) or "1")
