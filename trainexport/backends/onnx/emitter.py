"""Writing ONNX nodes: constants, casts and sizes, each made once."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from onnxscript import ir

from trainexport.backends.onnx import arithmetic, kernels
from trainexport.backends.onnx.kernels import Untranslatable, dtype_of, held_as, onnx_type
from trainexport.ir import sizes
from trainexport.ir.graph import Node, Shape, Size

OPSET, IR_VERSION = 20, 9
_WORTH_A_BRANCH, _LIKELY_LENGTH = 4096, 32  # elements, and the length of a dynamic axis
Length = int | str | Size  # a string is a size expression
Ints = Sequence[int]
Scalar = bool | int | float | complex | Size


@dataclass(frozen=True)
class TensorType:
    """The dtype and shape of a value in the stored graph."""

    dtype: str
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclass(frozen=True)
class Tensor(TensorType):
    """An ONNX value with its type in the stored graph, and the node there that made it."""

    value: ir.Value
    source: Node | None = None

    def made_by(self, op: str) -> Node | None:
        return self.source if self.source is not None and self.source.op == op else None


class Axis(NamedTuple):
    """The place from which a dimension can be read."""

    tensor: Tensor
    number: int


Readable = Tensor | ir.Value  # what an ONNX node can take as an input
Operand = Tensor | Scalar  # what ATen's arithmetic takes


class Emitter:
    """``emitter.Add(a, b)`` writes a node. ``results`` are the types that the node in hand must give.

    ``origin`` is the operator of the stored node, where the node in hand is a part of its decomposition.
    ``scope`` has a ``Tensor`` for each value of the stored graph, and an ``Axis`` for each dimension.
    """

    def __init__(self, parent: "Emitter | None" = None) -> None:
        self.nodes: list[ir.Node] = []
        self.scope: dict[str, object] = dict(parent.scope) if parent else {}
        self.results: list[TensorType | None] = parent.results if parent else []
        self.label: str = parent.label if parent else "graph"
        self.origin = ""
        self._made: dict[object, list[ir.Value]] = dict(parent._made) if parent else {}
        self._numbers: Iterator[int] = parent._numbers if parent else itertools.count()

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return functools.partial(self.node, op_type)

    def node(self, op_type: str, /, *inputs: Readable | None, **attributes: Any) -> ir.Value:
        """The output of a node that has one."""
        return self.several(op_type, 1, *inputs, **attributes)[0]

    def several(
        self, op_type: str, outputs: int, /, *inputs: Readable | None, fresh: bool = False, **attributes: Any
    ) -> list[ir.Value]:
        """The outputs of a node. An equal node is reused, unless ``fresh``."""
        values = [each.value if isinstance(each, Tensor) else each for each in inputs]
        if op_type == "Not" and (negated := _negated(values[0])) is not None:
            return [negated]
        dtype = dtype_of(values[kernels.main_operand(op_type)]) if values else ""
        kernels.require_kernel(op_type, dtype)
        if op_type in kernels.WIDENED and dtype in kernels.NARROW:
            return self._through_int32(op_type, values, outputs, attributes)
        if op_type in ("Max", "Min") and dtype == "int64" and len(values) == 2:  # wrong in some runtimes
            return [self.Where(self.node("Greater" if op_type == "Max" else "Less", *values), *values)]
        attributes = {name: int(value) if isinstance(value, bool) else value for name, value in attributes.items()}
        plain = all(isinstance(value, int | float | str | list) for value in attributes.values())
        key = (op_type, *values, outputs, repr(attributes)) if plain and not fresh else object()
        if key not in self._made:
            name = f"{op_type}_{next(self._numbers)}"
            made = ir.node(op_type, values, attributes, num_outputs=outputs, name=f"{self.label}/{name}")
            for position, value in enumerate(made.outputs):
                value.name = f"{name}:{position}"  # without the label, as a runtime holds many copies of it
            kernels.set_dtype(made.outputs[0], kernels.result_dtype(op_type, values, made.attributes))
            self.nodes.append(made)
            self._made[key] = list(made.outputs)
        return self._made[key]

    def _through_int32(
        self, op_type: str, values: list[ir.Value | None], outputs: int, attributes: dict[str, Any]
    ) -> list[ir.Value]:
        start = kernels.main_operand(op_type)
        dtype = dtype_of(values[start])
        wide = [
            self.cast(value, "int32") if value is not None and dtype_of(value) == dtype else value
            for value in values[start:]
        ]
        first, *others = self.several(op_type, outputs, *values[:start], *wide, **attributes)
        return [self.cast(first, dtype) if dtype_of(first) == "int32" else first, *others]

    def tensor(self, name: str) -> Tensor:
        """A value of the stored graph that has been translated."""
        found = self.scope[name]
        assert isinstance(found, Tensor), name
        return found

    def stored(self, tensor: Tensor) -> ir.Value:
        """A 16-bit tensor as it was before it was widened, to take a part of. Any other is as it is."""
        cast = tensor.value.producer()
        narrow = cast.inputs[0] if cast is not None and cast.op_type == "Cast" else None
        return narrow if narrow is not None and dtype_of(narrow) == tensor.dtype else tensor.value

    def own_outputs(self, made: Iterable[ir.Value]) -> list[ir.Value]:
        """Each output of a graph must be a value of that graph's own, and no other output."""
        own, found = set(self.nodes), []
        for value in made:
            if value.producer() not in own or value in found:
                value = self.node("Identity", value, fresh=True)
            found.append(value)
        return found

    def graph(self, name: str, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Graph:
        """Rules write whatever might be needed. What no output depends on is left out here."""
        live, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if not live.isdisjoint(node.outputs):
                live.update(reads(node))
                nodes.append(node)
        return ir.Graph(inputs, outputs, nodes=nodes[::-1], name=name, opset_imports={"": OPSET})

    def branch(self, flag: Readable, then: "Side", otherwise: "Side", results: Sequence[TensorType]) -> list[ir.Value]:
        """An If, whose outputs have the types of ``results``. Each side writes to an emitter of its own."""
        graphs = {}
        for name, side in (("then_branch", then), ("else_branch", otherwise)):
            inner = Emitter(self)
            made = inner.own_outputs(side(inner))
            outputs = [typed(value, like.dtype, like.shape) for value, like in zip(made, results, strict=True)]
            graphs[name] = inner.graph(f"{name}_{next(self._numbers)}", [], outputs)
        found = self.several("If", len(results), flag, fresh=True, **graphs)
        for value, like in zip(found, results, strict=True):
            kernels.set_dtype(value, held_as(like.dtype))
        return found

    def scan(
        self, body: "Body", carried: Sequence[Tensor], sequences: Sequence[Tensor], reverse: bool
    ) -> list[ir.Value]:
        """A Scan over the first axis. Its outputs are what is carried at the end, and then what the body emits.

        The body gets what is carried and a slice of each sequence, and gives what to carry and then what to emit.
        """
        inner, types = Emitter(self), [*carried, *(TensorType(each.dtype, each.shape[1:]) for each in sequences)]
        given = [typed(ir.Value(name=f"scan_{next(self._numbers)}"), each.dtype, each.shape) for each in types]
        made = body(inner, given)
        own = inner.own_outputs(each.value for each in made)
        outputs = [typed(value, like.dtype, like.shape) for value, like in zip(own, made, strict=True)]
        options: dict[str, Any] = {
            "num_scan_inputs": len(sequences),
            "scan_input_directions": [int(reverse)] * len(sequences),
        }
        if emitted := len(made) - len(carried):
            options["scan_output_directions"] = [int(reverse)] * emitted
        graph = inner.graph(f"body_{next(self._numbers)}", given, outputs)
        return self.several("Scan", len(made), *carried, *sequences, fresh=True, body=graph, **options)

    def all_finite(self, x: Tensor) -> ir.Value:
        """In one pass that writes nothing. It may also be false for values so large that their sum overflows."""
        total = self.ReduceSum(x, keepdims=0)
        return self.Less(self.Abs(total), self.like(float("inf"), total))

    @property
    def out(self) -> TensorType:
        """The type of the first result of the node in hand."""
        return next(result for result in self.results if result is not None)

    def constant(self, value: object, dtype: str = "int64") -> ir.Value:
        with np.errstate(over="ignore"):
            array = np.array(value).astype(held_as(dtype))
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._made:
            self._made[key] = [self.Constant(value=ir.tensor(array))]
        return self._made[key][0]

    def like(self, number: float, value: ir.Value) -> ir.Value:
        """A constant in the dtype of a value."""
        return self.constant(number, dtype_of(value))

    def cast(self, operand: Readable | Scalar | str, dtype: str | None = None) -> ir.Value:
        """A tensor, an ONNX value, a number or a size, in this dtype or else the result's."""
        dtype = held_as(dtype or self.out.dtype)
        operand = self.size(operand) if isinstance(operand, Size | str) else operand
        if isinstance(operand, complex):
            raise Untranslatable
        if isinstance(operand, ir.Value):
            return operand if dtype_of(operand) == dtype else self.Cast(operand, to=int(onnx_type(dtype)))
        if not isinstance(operand, Tensor):
            return self.constant(operand, dtype)
        return operand.value if held_as(operand.dtype) == dtype else self.Cast(operand, to=int(onnx_type(dtype)))

    def ints(self, lengths: Sequence[Length]) -> ir.Value:
        """A vector of sizes."""
        if all(isinstance(length, int) for length in lengths):
            return self.constant(lengths)
        first = self.constant([0])
        parts = [
            self.constant([n]) if isinstance(n, int) else self.Unsqueeze(self.cast(n, "int64"), first) for n in lengths
        ]
        return self.Concat(*parts, axis=0) if len(parts) > 1 else parts[0]

    def reshape(self, value: Readable, shape: Sequence[Length]) -> ir.Value:
        if sum(not isinstance(size, int) for size in shape) == 1 and 0 not in shape and -1 not in shape:
            shape = [size if isinstance(size, int) else -1 for size in shape]
        return self.Reshape(value, self.ints(shape), allowzero=-1 not in shape)

    def column(self, value: Readable, later_axes: int) -> ir.Value:
        """All the elements along the first axis, with axes of length 1 after it, for broadcasting."""
        return self.reshape(value, [-1] + [1] * later_axes)

    def permute(self, value: ir.Value, order: list[int]) -> ir.Value:
        return value if order == sorted(order) else self.Transpose(value, perm=order)

    def full(self, shape: Sequence[Length], fill: Operand, dtype: str | None = None) -> ir.Value:
        dtype = held_as(dtype or self.out.dtype)
        if isinstance(fill, Size | Tensor):
            return self.Expand(self.cast(fill, dtype), self.ints(shape))
        if not shape:
            return self.cast(fill, dtype)
        with np.errstate(over="ignore"):
            return self.ConstantOfShape(self.ints(shape), value=ir.tensor(np.array([fill]).astype(dtype)))

    def arange(self, length: Length) -> ir.Value:
        return self.Range(self.constant(0), self.cast(length, "int64"), self.constant(1))

    def size(self, expression: str | Size) -> Tensor:
        tree = sizes.tree(expression.expression if isinstance(expression, Size) else expression)
        value = arithmetic.size_value(self, tree)
        return Tensor(dtype_of(value), (), value)

    def dimension(self, name: str) -> ir.Value:
        if isinstance(axis := self.scope[name], Axis):
            return self.Gather(self.Shape(axis.tensor), self.constant(axis.number))
        return self.tensor(name).value


Side = Callable[[Emitter], Iterable[ir.Value]]
Body = Callable[[Emitter, Sequence[ir.Value]], Sequence[Tensor]]


def _negated(value: ir.Value | None) -> ir.Value | None:
    """The operand of the Not that made a value, if one did."""
    node = None if value is None else value.producer()
    return node.inputs[0] if node is not None and node.op_type == "Not" else None


def reads(node: ir.Node) -> Iterator[ir.Value]:
    """The node's inputs, and all that the nodes in its subgraphs read."""
    yield from (value for value in node.inputs if value is not None)
    for attribute in node.attributes.values():
        if isinstance(attribute.value, ir.Graph):
            for inner in attribute.value:
                yield from reads(inner)


def typed(made: ir.Value, dtype: str, shape: Sequence[int | str], name: str | None = None) -> ir.Value:
    """The value, with the type that an input or output of a graph must state."""
    made.name = name or made.name
    made.type = ir.TensorType(onnx_type(held_as(dtype)))
    shape = (*shape, 2) if dtype.startswith("complex") else shape
    made.shape = ir.Shape([size if isinstance(size, int) or size.isidentifier() else None for size in shape])
    return made


def text(length: Length) -> str:
    """A size as a part of an expression."""
    return f"({length.expression if isinstance(length, Size) else length})"


def computed(expression: str) -> int | str:
    """The expression, or its value if it names no dimension."""
    return expression if sizes.names(expression) else int(sizes.evaluate(expression, {}))


def product(lengths: Sequence[Length]) -> int | str:
    return computed(" * ".join(map(text, lengths)) or "1")


def is_worth_a_branch(shape: Sequence[int | str]) -> bool:
    """Whether a tensor is likely to be so large that a quicker way through it pays for an If and its test."""
    return math.prod(size if isinstance(size, int) else _LIKELY_LENGTH for size in shape) >= _WORTH_A_BRANCH
