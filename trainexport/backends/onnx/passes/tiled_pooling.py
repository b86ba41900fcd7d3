"""Pass: max pooling over windows that do not overlap, without indices.

ONNX Runtime's MaxPool is ten times slower when it must give them. The backward pass finds each window's
first maximum again, from the input and the pooled result. That is right for finite values only, so any others
take the way with indices.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from trainexport.analysis import tiling
from trainexport.backends.onnx.emitter import Emitter, Tensor
from trainexport.backends.onnx.rules import pooling
from trainexport.ir import edit
from trainexport.ir.graph import Argument, Graph, Node, Ref

POOL, UNPOOL = "tiled.max_pool", "tiled.max_pool_backward"


def without_indices(graph: Graph) -> Graph:
    pools = tiling.tiled_pools(graph)

    def rule(node: Node) -> list[Node] | None:
        if (pool := pools.get(tiling.indices_of(node))) is None:
            return None
        args: dict[str, Argument] = {"self": pool.args["self"], "kernel": tiling.window(pool)}
        if node.op == tiling.POOL:
            return [replace(node, op=POOL, args=args, results=node.results[:1])]
        return [
            replace(node, op=UNPOOL, args=args | {"grad": node.args["grad_output"], "pooled": Ref(pool.result.name)})
        ]

    return edit.rewrite(graph, rule) if pools else graph


def _maxima(e: Emitter, x: Any, kernel: Sequence[int]) -> Any:
    return e.MaxPool(x, kernel_shape=list(kernel), strides=list(kernel))


def _unpool_finite(e: Emitter, x: Tensor, kernel: Sequence[int], grad: Tensor, pooled: Tensor) -> Any:
    def spread(value: Any) -> Any:
        options = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return e.Resize(value, None, e.constant([1, 1, *kernel], "float32"), **options)

    def as_float(flags: Any) -> Any:
        return e.cast(flags, "float32")

    window = e.constant(np.arange(kernel[0] * kernel[1], 0, -1).reshape(kernel), "float32")
    precedence = e.Tile(window, e.ints(pooled.shape[2:]))
    claims = e.Mul(as_float(e.Equal(x, spread(pooled))), precedence)
    return e.Mul(as_float(e.Equal(precedence, spread(_maxima(e, claims, kernel)))), spread(grad))


def _with_indices(e: Emitter, x: Tensor, kernel: Sequence[int]) -> list[Any]:
    options = {"kernel_shape": list(kernel), "strides": list(kernel)}
    lengths = [int(size) // step for size, step in zip(x.shape[2:], kernel, strict=True)]
    return pooling.pool_any_values(e, x, (*x.shape[:2], *lengths), options)


def _pool(e: Emitter, x: Tensor, kernel: Sequence[int]) -> Any:
    return e.branch(
        e.all_finite(x),
        lambda inner: [_maxima(inner, x, kernel)],
        lambda inner: _with_indices(inner, x, kernel)[:1],
        [e.out],
    )[0]


def _unpool(e: Emitter, x: Tensor, kernel: Sequence[int], grad: Tensor, pooled: Tensor) -> Any:
    return e.branch(
        e.And(e.all_finite(x), e.all_finite(grad)),
        lambda inner: [_unpool_finite(inner, x, kernel, grad, pooled)],
        lambda inner: [pooling.unpool(2, inner, grad, x, _with_indices(inner, x, kernel)[1])],
        [x],
    )[0]


RULES: dict[str, Any] = {POOL: _pool, UNPOOL: _unpool}
