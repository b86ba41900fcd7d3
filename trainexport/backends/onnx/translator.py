"""Translating nodes: by a rule, or else by a decomposition, or else by torch's own exporter."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

from onnxscript import ir

from trainexport import ops
from trainexport.backends.onnx import decompositions, kernels, loops, rules, stock
from trainexport.backends.onnx.emitter import Axis, Emitter, Tensor, TensorType
from trainexport.backends.onnx.expansion import Expander, in_schema_order, operand_names
from trainexport.backends.onnx.kernels import Untranslatable, held_as, onnx_type
from trainexport.backends.onnx.passes import tiled_pooling
from trainexport.execution import operators
from trainexport.ir.graph import Constant, Node, Size, Special, Value
from trainexport.ir.walker import Walker

_MAX_DEPTH = 8
_PAIRING = ("aten.view_as_real.default", "aten.view_as_complex.default")


def as_tensor(value: Value, made: ir.Value, source: Node | None = None) -> Tensor:
    """``made`` as the translation of a value of the stored graph."""
    kernels.set_dtype(made, held_as(value.dtype))
    return Tensor(value.dtype, value.dims, made, source)


class Translator(Walker[object]):
    """A walk that writes to one emitter. ``depth`` counts the decompositions that its nodes came out of."""

    def __init__(self, e: Emitter, expander: Expander, depth: int = 0) -> None:
        super().__init__(e.scope)
        self.e, self.expander, self.depth = e, expander, depth

    def translate(self, nodes: Iterable[Node]) -> list[Node]:
        """Write the nodes, and return those that have no translation, so that one message can name them all."""
        e, failed = self.e, []
        for node in nodes:
            e.label, e.origin = node.layer or node.phase, node.op
            try:
                self.visit(node)
            except Untranslatable:
                failed.append(node)
                for value in node.values():
                    self.bind(value, as_tensor(value, e.node("Identity", e.constant(0), fresh=True)))
        return failed

    def dimension(self, name: str, tensor: object, axis: int) -> Axis:
        assert isinstance(tensor, Tensor)
        return Axis(tensor, axis)

    def size(self, size: Size) -> Size:
        return size  # a rule computes it if it needs it

    def constant(self, constant: Constant) -> object:
        return operators.special_value(constant) if isinstance(constant, Special) else constant

    def sequence(self, items: list[object]) -> list[object]:
        return items

    def call(self, node: Node, arguments: dict[str, object]) -> list[Tensor | None]:
        made = iter(self._by_any_way(node, arguments))
        return [self._result(node, value, next(made)) if value else None for value in node.results]

    def _result(self, node: Node, value: Value, made: ir.Value) -> Tensor:
        """A 16-bit result is rounded to its dtype, and then held as float32."""
        if value.dtype in ("float16", "bfloat16") and not ops.traits(node.op).view_of:
            made = self.e.Cast(self.e.Cast(made, to=int(onnx_type(value.dtype))), to=int(onnx_type("float32")))
        return as_tensor(value, made, node)

    def _by_any_way(self, node: Node, arguments: dict[str, object]) -> list[ir.Value]:
        """An ONNX value for each of ``node.values()``."""
        dtypes = [value.dtype for value in node.values()] + [self.e.tensor(name).dtype for name in operand_names(node)]
        if any(dtype.startswith("complex") for dtype in dtypes) and node.op not in _PAIRING:
            return self._by_decomposition(node, decompositions.of_complex)
        with contextlib.suppress(Untranslatable):
            return self._by_rule(node, arguments)
        for find in (decompositions.own, decompositions.stock):
            with contextlib.suppress(Untranslatable):
                return self._by_decomposition(node, find)
        if self.depth > 0:
            raise Untranslatable
        return stock.through_exporter(self.e, node, self.expander)

    def _by_rule(self, node: Node, arguments: dict[str, object]) -> list[ir.Value]:
        self.e.results = [TensorType(value.dtype, value.dims) if value else None for value in node.results]
        if node.op in tiled_pooling.RULES:
            found = tiled_pooling.RULES[node.op](self.e, **arguments)
        elif rule := rules.find(node.op):
            is_kernel = node.op.startswith("kernel.")  # its pass gives all its arguments, in order
            found = rule(self.e, *(arguments.values() if is_kernel else in_schema_order(node.op, arguments)))
        else:
            raise Untranslatable
        listed = [found] if isinstance(found, ir.Value) else found
        return [made for made, value in zip(listed, node.results, strict=True) if value is not None]

    def _by_decomposition(self, node: Node, find: decompositions.Finder) -> list[ir.Value]:
        if self.depth >= _MAX_DEPTH:
            raise Untranslatable
        nodes, names = self.expander.expand(node, find)
        Translator(self.e, self.expander, self.depth + 1).visit_until_end(iter(nodes))
        return [self.e.cast(self.e.tensor(name), value.dtype) for name, value in zip(names, node.values(), strict=True)]

    def visit_until_end(self, nodes: Iterator[Node]) -> Node | None:
        """Write the nodes of a decomposition, up to the one that ends the loop that they are in. That is returned."""
        for node in nodes:
            if node.op == loops.END:
                return node
            if node.op == loops.BEGIN:
                self._loop(node, nodes)
            else:
                self.visit(node)
        return None

    def _listed(self, node: Node, argument: str) -> list[Tensor]:
        return cast(list[Tensor], self.argument(node.args[argument]))

    def _loop(self, begin: Node, nodes: Iterator[Node]) -> None:
        ends = []

        def body(e: Emitter, given: Sequence[ir.Value]) -> list[Tensor]:
            inner = Translator(e, self.expander, self.depth)
            for value, made in zip(begin.values(), given, strict=True):
                inner.bind(value, as_tensor(value, made))
            end = inner.visit_until_end(nodes)
            assert end is not None
            ends.append(end)
            return [*inner._listed(end, "carried"), *inner._listed(end, "emitted")]

        operands = self._listed(begin, "carried"), self._listed(begin, "sequences")
        found = self.e.scan(body, *operands, reverse=bool(begin.args["reverse"]))
        for value, made in zip(ends[0].values(), found, strict=True):
            self.bind(value, as_tensor(value, made))
