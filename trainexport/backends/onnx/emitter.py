"""Writing ONNX nodes: constants, casts and sizes, each made once."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnxscript import ir

from trainexport.backends.onnx import arithmetic, kernels
from trainexport.backends.onnx.kernels import Untranslatable, dtype_of, held_as, onnx_type
from trainexport.ir import sizes
from trainexport.ir.graph import Node, Size

OPSET, IR_VERSION = 20, 9
Length = int | str | Size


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
    """``emitter.Add(a, b)`` writes a node. ``results`` are the types that the node in hand must give.

    ``origin`` is the operator of the stored node, where the node in hand is a part of its decomposition.
    """

    def __init__(self, parent: "Emitter | None" = None) -> None:
        self.nodes: list[ir.Node] = []
        self.tensors: dict[str, Tensor] = dict(parent.tensors) if parent else {}
        self.dims: dict[str, Tensor | tuple[Tensor, int]] = dict(parent.dims) if parent else {}
        self.results: list[Tensor | None] = []
        self.label: str = parent.label if parent else "graph"
        self.origin = ""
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
        dtype = dtype_of(values[kernels.main_operand(op_type)]) if values else ""
        kernels.require_kernel(op_type, dtype)
        if op_type in kernels.WIDENED and dtype in kernels.NARROW:
            return self._through_int32(op_type, values, outputs, attributes)
        if op_type in ("Max", "Min") and dtype == "int64" and len(values) == 2:  # wrong in some runtimes
            return self._choice("Greater" if op_type == "Max" else "Less", values, outputs)
        attributes = {name: int(value) if isinstance(value, bool) else value for name, value in attributes.items()}
        plain = all(isinstance(value, int | float | str | list) for value in attributes.values())
        key = (op_type, *values, outputs, repr(attributes)) if plain and not fresh else object()
        if key not in self._made:
            name = f"{self.label}/{op_type}_{next(self._numbers)}"
            made = ir.node(op_type, values, attributes, num_outputs=outputs or 1, name=name)
            for position, value in enumerate(made.outputs):
                value.name = f"{name}:{position}"
            kernels.set_dtype(made.outputs[0], kernels.result_dtype(op_type, values, made.attributes))
            self.nodes.append(made)
            self._made[key] = list(made.outputs) if outputs else made.outputs[0]
        return self._made[key]

    def _through_int32(self, op_type: str, values: list[Any], outputs: int | None, attributes: dict[str, Any]) -> Any:
        start = kernels.main_operand(op_type)
        dtype = dtype_of(values[start])
        wide = [self.cast(value, "int32") if dtype_of(value) == dtype else value for value in values[start:]]
        first, *others = self.node(op_type, *values[:start], *wide, outputs=outputs or 1, **attributes)
        narrow = self.cast(first, dtype) if dtype_of(first) == "int32" else first
        return [narrow, *others] if outputs else narrow

    def _choice(self, comparison: str, pair: list[Any], outputs: int | None) -> Any:
        return self.node("Where", self.node(comparison, *pair), *pair, outputs=outputs)

    def own_outputs(self, made: Iterable[Any]) -> list[Any]:
        """Each output of a graph must be a value of that graph's own, and no other output."""
        own, found = set(self.nodes), []
        for value in made:
            if value.producer() not in own or value in found:
                value = self.node("Identity", value, fresh=True)
            found.append(value)
        return found

    def graph(self, name: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> ir.Graph:
        """Rules write whatever might be needed. What no output depends on is left out here."""
        live, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if not live.isdisjoint(node.outputs):
                live.update(_reads(node))
                nodes.append(node)
        return ir.Graph(inputs, outputs, nodes=nodes[::-1], name=name, opset_imports={"": OPSET})

    def branch(self, flag: Any, then: "Side", otherwise: "Side", results: Sequence[Tensor]) -> list[Any]:
        """An If, whose outputs have the types of ``results``. Each side writes to an emitter of its own."""
        graphs = {}
        for name, side in (("then_branch", then), ("else_branch", otherwise)):
            inner = Emitter(self)
            inner.results = self.results
            made = inner.own_outputs(side(inner))
            outputs = [typed(value, like.dtype, like.shape) for value, like in zip(made, results, strict=True)]
            graphs[name] = inner.graph(f"{name}_{next(self._numbers)}", [], outputs)
        found: list[Any] = self.If(flag, outputs=len(results), **graphs)
        for value, like in zip(found, results, strict=True):
            kernels.set_dtype(value, held_as(like.dtype))
        return found

    def all_finite(self, x: Tensor) -> Any:
        """In one pass that writes nothing. It may also be false for values so large that their sum overflows."""
        total = self.ReduceSum(x, keepdims=0)
        return self.Less(self.Abs(total), self.like(float("inf"), total))

    @property
    def out(self) -> Tensor:
        return next(result for result in self.results if result is not None)

    def constant(self, value: Any, dtype: str = "int64") -> Any:
        with np.errstate(over="ignore"):
            array = np.array(value).astype(held_as(dtype))
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._made:
            self._made[key] = self.Constant(value=ir.tensor(array))
        return self._made[key]

    def like(self, number: Any, value: Any) -> Any:
        """A constant in the dtype of a value."""
        return self.constant(number, dtype_of(value))

    def cast(self, operand: Any, dtype: str | None = None) -> Any:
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
        tree = sizes.tree(expression.expression if isinstance(expression, Size) else expression)
        value = arithmetic.size_value(self, tree)
        return Tensor(value, dtype_of(value))

    def dimension(self, name: str) -> Any:
        if isinstance(found := self.dims[name], Tensor):
            return found.value
        return self.Gather(self.Shape(found[0]), self.constant(found[1]))


Side = Callable[[Emitter], Iterable[Any]]


def _reads(node: ir.Node) -> Iterator[Any]:
    yield from node.inputs
    for attribute in node.attributes.values():
        if isinstance(attribute.value, ir.Graph):
            for inner in attribute.value:
                yield from _reads(inner)


def typed(made: Any, dtype: str, shape: Sequence[int | str], name: str | None = None) -> Any:
    """The value, with the type that an input or output of a graph must state."""
    made.name, made.type = name or made.name, ir.TensorType(onnx_type(held_as(dtype)))
    made.shape = ir.Shape([size if isinstance(size, int) or size.isidentifier() else None for size in shape])
    return made


def text(length: Length) -> str:
    """A size as a part of an expression."""
    return f"({length.expression if isinstance(length, Size) else length})"


def computed(expression: str) -> int | str:
    return expression if sizes.names(expression) else int(sizes.evaluate(expression, {}))


def product(lengths: Sequence[Length]) -> int | str:
    return computed(" * ".join(map(text, lengths)) or "1")
