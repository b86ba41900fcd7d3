"""Pass: max pooling over windows that do not overlap, without indices.

ONNX Runtime's MaxPool is ten times slower when it must give them. The backward pass finds each window's
first maximum again, from the input and the pooled result. That is right for finite values only, so any others
take the way with indices.
"""

from collections.abc import Sequence

from msgspec.structs import replace
from onnxscript import ir

from trainexport import ops
from trainexport.analysis import tiling
from trainexport.backends.onnx.emitter import Emitter, Readable, Tensor, product
from trainexport.backends.onnx.rules import pooling
from trainexport.backends.onnx.rules.registry import Rule
from trainexport.ir.builder import Builder
from trainexport.ir.graph import Argument, Graph, Node, Value

POOL, UNPOOL = ops.declare_kernel("pool_without_indices"), ops.declare_kernel("unpool_without_indices")
_EXACT = 1 << 24  # float32 holds each whole number up to this


def _area(images: Value) -> int:
    return int(images.dims[2]) * int(images.dims[3])


def without_indices(graph: Graph) -> Graph:
    """Needs nothing. Ensures that tiled poolings use the two operators here, which only ``RULES`` can translate."""
    pools, build = tiling.tiled_pools(graph), Builder(graph)
    pools = {name: pool for name, pool in pools.items() if _area(build.values[pool.ref("self")]) <= _EXACT}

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
    """Each maximum claims its window with its distance from the plane's end, so that the first one wins."""
    options = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    spread = e.Resize(pooled, None, e.constant([1, 1, *kernel], "float32"), **options)
    area = e.cast(product(x.shape[2:]), "int64")
    distances = e.reshape(e.cast(e.Range(area, e.constant(0), e.constant(-1)), "float32"), x.shape[2:])
    first = _maxima(e, e.Mul(e.cast(e.Equal(x, spread), "float32"), distances), kernel)
    ends = e.Mul(e.Add(e.arange(product(x.shape[:2])), e.constant(1)), area)
    places = e.Sub(e.reshape(ends, [*x.shape[:2], 1, 1]), e.cast(first, "int64"))
    return e.MaxUnpool(grad, places, kernel_shape=list(kernel), strides=list(kernel))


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
        e.all_finite(x),
        lambda inner: [_unpool_finite(inner, x, kernel, grad, pooled)],
        lambda inner: [pooling.unpool(2, inner, grad, x, _with_indices(inner, x, kernel)[1])],
        [x],
    )[0]


RULES: dict[str, Rule] = {POOL: _pool, UNPOOL: _unpool}
