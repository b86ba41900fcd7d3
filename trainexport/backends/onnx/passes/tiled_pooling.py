"""Pass: max pooling over windows that do not overlap, without indices.

ONNX Runtime's MaxPool is ten times slower when it must give them. The backward pass finds each window's
first maximum again, from the input and the pooled result. That is right for finite values only, so any others
take the way with indices.
"""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from onnxscript import ir

from trainexport import ops
from trainexport.analysis import tiling
from trainexport.backends.onnx.emitter import Emitter, Readable, Tensor
from trainexport.backends.onnx.rules import pooling
from trainexport.backends.onnx.rules.registry import Rule
from trainexport.ir.builder import Builder
from trainexport.ir.graph import Argument, Graph, Node

POOL, UNPOOL = ops.declare_kernel("pool_without_indices"), ops.declare_kernel("unpool_without_indices")


def without_indices(graph: Graph) -> Graph:
    """Needs nothing. Ensures that tiled poolings use the two operators here, which only ``RULES`` can translate."""
    pools, build = tiling.tiled_pools(graph), Builder(graph)

    def rule(node: Node) -> list[Node] | None:
        if (pool := pools.get(tiling.indices_of(node))) is None:
            return None
        args: dict[str, Argument] = {"x": pool.args["self"], "kernel": tiling.window(pool)}
        if node.op == tiling.POOL:
            return [replace(node, op=POOL, args=args, results=node.results[:1])]
        return [build.instead(UNPOOL, {**args, "grad": node.args["grad_output"], "pooled": pool.result})]

    return build.rewrite(rule) if pools else graph


def _maxima(e: Emitter, x: Readable, kernel: Sequence[int]) -> ir.Value:
    return e.MaxPool(x, kernel_shape=list(kernel), strides=list(kernel))


def _unpool_finite(e: Emitter, x: Tensor, kernel: Sequence[int], grad: Tensor, pooled: Tensor) -> ir.Value:
    def spread(value: Readable) -> ir.Value:
        options = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return e.Resize(value, None, e.constant([1, 1, *kernel], "float32"), **options)

    def as_float(flags: ir.Value) -> ir.Value:
        return e.cast(flags, "float32")

    window = e.constant(np.arange(kernel[0] * kernel[1], 0, -1).reshape(kernel), "float32")
    precedence = e.Tile(window, e.ints(pooled.shape[2:]))
    claims = e.Mul(as_float(e.Equal(x, spread(pooled))), precedence)
    return e.Mul(as_float(e.Equal(precedence, spread(_maxima(e, claims, kernel)))), spread(grad))


def _with_indices(e: Emitter, x: Tensor, kernel: Sequence[int]) -> list[ir.Value]:
    options = pooling.Window(kernel_shape=list(kernel), strides=list(kernel))
    lengths = [int(size) // step for size, step in zip(x.shape[2:], kernel, strict=True)]
    return pooling.pool_any_values(e, x, (*x.shape[:2], *lengths), options)


def _pool(e: Emitter, x: Tensor, kernel: Sequence[int]) -> ir.Value:
    return e.branch(
        e.all_finite(x),
        lambda inner: [_maxima(inner, x, kernel)],
        lambda inner: _with_indices(inner, x, kernel)[:1],
        [e.out],
    )[0]


def _unpool(e: Emitter, x: Tensor, kernel: Sequence[int], grad: Tensor, pooled: Tensor) -> ir.Value:
    return e.branch(
        e.And(e.all_finite(x), e.all_finite(grad)),
        lambda inner: [_unpool_finite(inner, x, kernel, grad, pooled)],
        lambda inner: [pooling.unpool(2, inner, grad, x, _with_indices(inner, x, kernel)[1])],
        [x],
    )[0]


RULES: dict[str, Rule] = {POOL: _pool, UNPOOL: _unpool}
