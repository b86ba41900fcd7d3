"""Pass, for a GPU: attention with dropout runs on a fused kernel, which draws masks of its own.

A stored graph has such attention as torch spells it out on the CPU: two products around a softmax and a dropout.
"""

import math
from collections import Counter
from dataclasses import dataclass

from msgspec.structs import replace

from trainexport.backends.fx.passes.bind_attention import CUDA_BACKWARD, CUDA_FORWARD, CudaAttention, suits_cuda
from trainexport.backends.fx.passes.host_scalars import HOST_KEY, host_values
from trainexport.backends.fx.passes.inverses import RESHAPE, TO, TRANSPOSE, cancel_inverses, swaps_last_axes
from trainexport.backends.fx.target import Target
from trainexport.ir import edit
from trainexport.ir.builder import FULL, Operands
from trainexport.ir.graph import Graph, Node, Special, Value, shape_argument
from trainexport.ir.matcher import Matcher

_BMM, _DROPOUT, _DRAW = "aten.bmm.default", "aten.native_dropout_backward.default", "trainexport.bernoulli"
_SOFTMAX_BACKWARD, _SCALE = "aten._softmax_backward_data.default", "aten.mul.Scalar"


@dataclass(frozen=True)
class _Attention:
    """The products have three axes. ``gradients`` are those for the query, the transposed key and the value."""

    draw: Node
    scores: Node
    mask: Value | None
    output: Node
    grad: Value
    gradients: dict[str, Node]


class _Finder(Matcher):
    def _next(self, node: Node | None, op: str, argument: str = "self") -> Node | None:
        """The first node of ``op`` that takes the node's result as this argument."""
        users = self.users[node.result.name] if node else []
        return next((each for each in users if each.op == op and self.source(each, argument, node.op) is node), None)  # type: ignore[union-attr]

    def _is_transposed(self, product: Node, argument: str, name: str) -> bool:
        swap = self.source(product, argument, TRANSPOSE)
        return swap is not None and swaps_last_axes(swap) and swap.ref("self") == name

    def _reaches_only(self, draw: Node, inner: list[Node | None], ends: list[Node]) -> bool:
        """Whether nothing else sees this mask, which the kernel will not reproduce."""
        known = {id(node) for node in (*inner, *ends) if node}
        names = [node.result.name for node in (draw, *inner) if node]
        return self.returned.isdisjoint(names) and all(id(user) in known for name in names for user in self.users[name])

    def attention(self, draw: Node) -> _Attention | None:
        dropped = self._next(draw, _DROPOUT, "mask")
        softmax = self.source(dropped, "grad_output", "aten._safe_softmax.default")
        weights = self._next(dropped, RESHAPE)
        output = self._next(weights, _BMM)
        if not (dropped and softmax and output) or len(softmax.result.dims) != 4 or softmax.args["dim"] not in (-1, 3):
            return None
        masked = self.source(softmax, "self", "aten.add.Tensor")
        scores = self.source(self.source(masked or softmax, "self", RESHAPE), "self", _BMM)
        kept, scale = draw.args["p"], dropped.args["scale"]
        is_dropout = isinstance(kept, float) and isinstance(scale, float) and math.isclose(kept * scale, 1)
        if (
            not scores
            or not is_dropout
            or draw.result.shape != softmax.result.shape
            or (masked and "alpha" in masked.args)
        ):
            return None

        swapped = self._next(weights, TRANSPOSE)
        of_value = self._next(swapped, _BMM) if swapped and swaps_last_axes(swapped) else None
        again = next(
            (user for user in self.users[draw.result.name] if user is not dropped and user.op == _DROPOUT), None
        )
        of_weights = self.source(self.source(again, "grad_output", RESHAPE), "self", _BMM)
        through = self._next(again, _SOFTMAX_BACKWARD, "grad_output")
        of_scores = self._next(through, RESHAPE)
        of_query, of_key = self._next(of_scores, _BMM), self._next(of_scores, _BMM, "mat2")
        grads = {node.ref(name) for node, name in ((of_value, "mat2"), (of_weights, "self")) if node}
        is_backward = again is None or (
            again.args["scale"] == scale
            and of_weights is not None
            and self._is_transposed(of_weights, "mat2", output.ref("mat2"))
            and through is not None
            and through.ref("output") == softmax.result.name
            and (of_query is None or self._is_transposed(of_query, "mat2", scores.ref("mat2")))
            and (of_key is None or self._is_transposed(of_key, "self", scores.ref("self")))
        )
        found = {"query": of_query, "key": of_key, "value": of_value}
        gradients = {name: node for name, node in found.items() if node}
        inner = [dropped, weights, swapped, again, through, of_scores]
        if len(grads) != 1 or not is_backward or not self._reaches_only(draw, inner, [output, *gradients.values()]):
            return None
        mask = self.operand(masked, "other") if masked else None
        return _Attention(draw, scores, mask, output, self.values[grads.pop()], gradients)

    def is_causal(self, mask: Value, shape: tuple[int | str, ...]) -> bool:
        """Whether it is the mask that torch makes of ``is_causal=True``."""
        choice = self.made_by(mask.name, "aten.where.self")
        triangle = self.source(choice, "condition", "aten.tril.default")
        fills = [
            self.source(triangle, "self", FULL),
            self.source(choice, "self", FULL),
            self.source(choice, "other", FULL),
        ]
        is_lower = triangle is not None and not triangle.args.get("diagonal") and mask.shape == shape[2:]
        return is_lower and [node and node.args["fill_value"] for node in fills] == [True, 0, Special("float", "-inf")]


class _Fuser(CudaAttention):
    """It writes every change of form in full. ``cancel_inverses`` then removes those that the old nodes undo."""

    def reshaped(self, value: Value, shape: tuple[int | str, ...]) -> Value:
        return self.value(RESHAPE, {"self": value, "shape": shape_argument(shape)}, replace(value, shape=shape))

    def swapped(self, value: Value) -> Value:
        *outer, rows, columns = value.dims
        return self.value(
            TRANSPOSE, {"self": value, "dim0": -2, "dim1": -1}, replace(value, shape=(*outer, columns, rows))
        )

    def cast(self, value: Value, like: Value) -> Value:
        if value.dtype == like.dtype:
            return value
        return self.value(TO, {"self": value, "dtype": Special("dtype", like.dtype)}, replace(value, dtype=like.dtype))

    def defining(self, node: Node, value: Value) -> Node:
        """A node that gives an old product's result from a value with four axes."""
        self.at = node
        return self.instead(RESHAPE, {"self": value, "shape": shape_argument(node.result.dims)})


def _unscaled(find: _Finder, name: str) -> tuple[Value, float]:
    """An operand of the scores as it was before torch scaled it, and that factor."""
    scaled = find.source(find.made_by(name, RESHAPE), "self", _SCALE) or find.made_by(name, _SCALE)
    factor = scaled and scaled.args["other"]
    if scaled and isinstance(factor, float) and factor:
        return find.operand(scaled, "self"), factor
    return find.values[name], 1.0


def _narrowest(find: _Finder, value: Value) -> Value:
    """The value that this one was widened from, with only views and copies of its elements between. Else itself."""
    moves = (RESHAPE, TRANSPOSE, "aten.expand.default", "aten.unsqueeze.default")
    node = find.made_by(value.name, TO, *moves)
    while node and node.op != TO:
        node = find.source(node, "self", TO, *moves)
    source = find.operand(node, "self") if node else value
    return source if source.dtype in ("float16", "bfloat16") else value


def _fused(find: _Finder, build: _Fuser, found: _Attention) -> list[tuple[Node, list[Node]]]:
    batch, heads, _, _ = shape = found.draw.result.dims
    (query, query_scale), (key, key_scale) = (_unscaled(find, found.scores.ref(name)) for name in ("self", "mat2"))
    stored = {"query": query, "key": key, "value": find.operand(found.output, "mat2")}
    like, *others = (_narrowest(find, value) for value in stored.values())
    like = like if all(other.dtype == like.dtype for other in others) else query
    if not suits_cuda(replace(query, dtype=like.dtype), found.output.result, build.target):
        return []

    def with_heads(value: Value, product: Value) -> Value:
        return build.reshaped(value, (batch, heads, *product.dims[1:]))

    build.at, build.nodes = found.output, []
    query = build.cast(with_heads(query, find.operand(found.scores, "self")), like)
    key = build.cast(build.swapped(with_heads(key, find.operand(found.scores, "mat2"))), like)
    value = build.cast(with_heads(stored["value"], stored["value"]), like)
    is_causal = found.mask is not None and find.is_causal(found.mask, shape)
    shared: Operands = {
        **build.options(query, key, value, None if is_causal else found.mask, is_causal),
        "scale": query_scale * key_scale,
        "dropout": 1 - float(found.draw.args["p"]),  # type: ignore[arg-type]
    }
    saved, site = build.saved(query), {HOST_KEY: found.draw.args["key"], "site": found.draw.args["site"]}
    output = build.fresh(replace(query, shape=(*query.dims[:3], value.dims[3])))
    build.nodes.append(replace(build.instead(CUDA_FORWARD, {**shared, **site}), results=(output, *saved.values())))
    result = build.defining(found.output, build.cast(output, found.output.result))
    changes = [(found.output, [*build.nodes, result])]

    ordered = sorted(found.gradients.items(), key=lambda pair: find.positions[id(pair[1])])
    build.at, build.nodes = ordered[0][1], []
    grad = build.cast(with_heads(found.grad, found.grad), like)
    backward = build.add(CUDA_BACKWARD, {"grad": grad, "output": output, **shared, **saved}, query, key, value)
    gradients, scales = dict(zip(stored, backward.values(), strict=True)), {"query": query_scale, "key": key_scale}
    for name, node in ordered:
        gradient = build.cast(gradients[name], node.result)
        gradient = build.swapped(gradient) if name == "key" else gradient
        if scales.get(name, 1.0) != 1.0:
            gradient = build.value("aten.div.Scalar", {"self": gradient, "other": scales[name]}, gradient)
        changes.append((node, [*build.nodes, build.defining(node, gradient)]))
        build.nodes = []
    return changes


def fuse_dropout_attention(graph: Graph, target: Target) -> Graph:
    """Ensures that such attention is one kernel each way, if the graph has both ways and draws that mask only once.

    So recomputed attention and a stage's stay as they are. The kernel's seed is set on the host, from the key.
    """
    if not target.own_masks or any(port.role == "tangent" for port in graph.inputs):
        return graph
    find, build, host, changes = _Finder(graph), _Fuser(graph, target), host_values(graph, target), []
    sites = Counter(draw.args["site"] for draw in find.nodes(_DRAW))
    for draw in find.nodes(_DRAW):
        if sites[draw.args["site"]] == 1 and draw.ref("key") in host and (found := find.attention(draw)):
            changes += _fused(find, build, found)
    return cancel_inverses(edit.splice(graph, changes)) if changes else graph
