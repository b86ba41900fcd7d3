"""Pass: max pooling over windows that do not overlap, without indices.

ONNX Runtime's MaxPool is ten times slower when it must give them. The backward pass finds each window's
first maximum again, from the input and the pooled result.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from trainexport.artifact import edit
from trainexport.artifact.graph import Argument, Graph, Node, Ref
from trainexport.builder.onnx.emitter import Emitter, Tensor
from trainexport.lowering import tiling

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


def _pool(e: Emitter, x: Any, kernel: Sequence[int]) -> Any:
    return e.MaxPool(x, kernel_shape=list(kernel), strides=list(kernel))


def _unpool(e: Emitter, x: Tensor, kernel: Sequence[int], grad: Tensor, pooled: Tensor) -> Any:
    def spread(value: Any) -> Any:
        options = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return e.Resize(value, None, e.constant([1, 1, *kernel], "float32"), **options)

    def as_float(flags: Any) -> Any:
        return e.convert(flags, "bool", "float32")

    window = e.constant(np.arange(kernel[0] * kernel[1], 0, -1).reshape(kernel), "float32")
    precedence = e.Tile(window, e.ints(pooled.shape[2:]))
    claims = e.Mul(as_float(e.Equal(x, spread(pooled))), precedence)
    return e.Mul(as_float(e.Equal(precedence, spread(_pool(e, claims, kernel)))), spread(grad))


RULES: dict[str, Any] = {POOL: _pool, UNPOOL: _unpool}
