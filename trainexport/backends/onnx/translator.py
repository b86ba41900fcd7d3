"""Translating nodes: by a rule, or else by a decomposition, or else by torch's own exporter."""

import contextlib
from collections.abc import Iterable
from typing import Any

from trainexport.artifact.signature import Signature, example_dims
from trainexport.backends.onnx import decompositions, expansion, kernels, rules, stock
from trainexport.backends.onnx.emitter import Emitter, Tensor, Untranslatable, held_as, onnx_type
from trainexport.backends.onnx.passes import tiled_pooling
from trainexport.execution import operators
from trainexport.ir import edit
from trainexport.ir.graph import Argument, Graph, Node, Ref, Special, Value, bare_dims

# The exporter gives made-up values for the results of these that only a backward pass reads.
_FAKED_RESULTS = ("nll_loss", "attention", "_native_batch_norm", "native_group_norm", "native_layer_norm")
# It is wrong for these on NaN, infinities or large numbers.
_WRONG_AT_EDGES = (
    "addbmm",
    "diagonal",
    "logcumsumexp",
    "trace",
    "max_pool",
    "adaptive_max_pool",
    "scatter_reduce",
    "special_erfcx",
    "special_log_ndtr",
)
_MAX_DEPTH = 6
_DATA_DEPENDENT_EXAMPLE = 7


class Translator:
    """``failed`` has each operator that could not be translated, with its layer."""

    def __init__(self, graph: Graph, signature: Signature) -> None:
        self._facts, dims = signature.constraints, example_dims(signature)
        self.values, self._namer = graph.values(), edit.Namer(edit.names_in(graph))
        self.failed: dict[str, str] = {}
        self._examples: dict[str, Any] = {
            n: _DATA_DEPENDENT_EXAMPLE for v in self.values.values() for _, n in bare_dims(v)
        }
        numbers = (value for value in self.values.values() if value.shape is None)
        self._examples |= {v.name: 1.0 if "float" in v.dtype else _DATA_DEPENDENT_EXAMPLE for v in numbers} | dict(dims)

    def bind(self, e: Emitter, value: Value, made: Any, source: Node | None = None) -> None:
        kernels.set_dtype(made, "" if value.dtype.startswith("complex") else held_as(value.dtype))
        tensor = Tensor(made, value.dtype, value.dims, source)
        (e.dims if value.shape is None else e.tensors)[value.name] = tensor
        for axis, name in bare_dims(value):
            e.dims.setdefault(name, (tensor, axis))

    def translate(self, e: Emitter, nodes: Iterable[Node]) -> None:
        for node in nodes:
            e.label, e.origin = node.layer or node.phase, node.op
            try:
                self._node(e, node, 0)
            except Untranslatable:
                self.failed.setdefault(node.op.removesuffix(".default"), node.layer)
                for value in node.values():  # go on, so that one message can name them all
                    self.bind(e, value, e.node("Identity", e.constant(0), fresh=True))

    def _node(self, e: Emitter, node: Node, depth: int) -> None:
        for result in node.values():
            held_as(result.dtype)
        for name in e.tensors.keys() & node.reads():
            held_as(e.tensors[name].dtype)
        ways = (self._by_rule, self._by_own_decomposition, self._by_stock_decomposition, self._by_exporter)
        for way in ways[: 3 if depth else 4] if depth < _MAX_DEPTH else ways[:1]:
            with contextlib.suppress(Untranslatable):
                results = way(e, node, depth)
                break
        else:
            raise Untranslatable
        for value, made in zip(node.results, results, strict=True):
            if value is not None:
                if value.dtype != held_as(value.dtype) and not operators.resolve(node.op).is_view:
                    made = e.Cast(e.Cast(made, to=int(onnx_type(value.dtype))), to=int(onnx_type("float32")))
                self.bind(e, value, made, node)

    def _by_rule(self, e: Emitter, node: Node, depth: int) -> list[Any]:
        def resolve(argument: Argument) -> Any:
            if isinstance(argument, tuple):
                return [*map(resolve, argument)]
            if isinstance(argument, Ref):
                return e.tensors[argument.name]
            return operators.special_value(argument) if isinstance(argument, Special) else argument

        e.results = [Tensor(None, value.dtype, value.dims) if value else None for value in node.results]
        if node.op in tiled_pooling.RULES:
            return [tiled_pooling.RULES[node.op](e, *map(resolve, node.args.values()))]
        if (rule := rules.find(node.op)) is None:
            raise Untranslatable
        found = rule(e, *expansion.in_schema_order(node, resolve))
        return list(found) if isinstance(found, list | tuple) else [found]

    def _expanded(self, e: Emitter, node: Node, depth: int, find: Any) -> list[Any]:
        nodes, names = expansion.expand(node, find, self.values, self._examples, self._facts, self._namer)
        if any(each.op == node.op for each in nodes):
            raise Untranslatable
        for each in nodes:
            self.values.update((value.name, value) for value in each.values())
            self._node(e, each, depth + 1)
        results = iter(names)
        return [value and e.cast(e.tensors[next(results)], value.dtype) for value in node.results]

    def _by_own_decomposition(self, e: Emitter, node: Node, depth: int) -> list[Any]:
        return self._expanded(e, node, depth, decompositions.own)

    def _by_stock_decomposition(self, e: Emitter, node: Node, depth: int) -> list[Any]:
        return self._expanded(e, node, depth, decompositions.stock)

    def _by_exporter(self, e: Emitter, node: Node, depth: int) -> list[Any]:
        if node.op.split(".")[1].startswith(_FAKED_RESULTS + _WRONG_AT_EDGES):
            raise Untranslatable
        return stock.through_exporter(e, node, self.values, self._examples)
