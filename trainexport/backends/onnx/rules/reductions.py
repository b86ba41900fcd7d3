"""Reductions, scans and sorting."""

import functools
from collections.abc import Sequence

from onnxscript import ir

from trainexport.backends.onnx import sums
from trainexport.backends.onnx.emitter import Emitter, Length, Scalar, Tensor, Untranslatable, product
from trainexport.backends.onnx.rules.registry import translates

Axes = int | Sequence[int] | None


def _axes(x: Tensor, axes: Axes) -> list[int]:
    listed = [axes] if isinstance(axes, int) else axes or range(x.rank)
    return sorted(axis % x.rank for axis in listed) if x.rank else []


@translates("sum.dim_IntList")
def total(e: Emitter, x: Tensor, axes: Axes, keepdim: bool, dtype: object = None) -> ir.Value:
    if x.dtype == "bool" and e.out.dtype == "int64" and x.rank:  # a count is exact as it is
        return e.ReduceSum(e.cast(x), e.ints(_axes(x, axes)), keepdims=keepdim)
    return sums.total(e, e.cast(x), x.shape, _axes(x, axes), keepdim)


@translates("mean.dim")
def mean(e: Emitter, x: Tensor, axes: Axes, keepdim: bool, dtype: object = None) -> ir.Value:
    """Not ReduceMean, which gives 0 for no elements where torch gives NaN."""
    return e.Div(total(e, x, axes, keepdim), e.cast(product([x.shape[axis] for axis in _axes(x, axes)])))


translates("sum.default")(lambda e, x, dtype: total(e, x, None, False))
translates("mean.default")(lambda e, x, dtype: mean(e, x, None, False))


@translates("prod.dim_int")
def multiplied(e: Emitter, x: Tensor, axes: Axes, keepdim: bool, dtype: object) -> ir.Value:
    return e.ReduceProd(e.cast(x), e.ints(_axes(x, axes)), keepdims=keepdim) if x.rank else e.cast(x)


translates("prod.default")(lambda e, x, dtype: multiplied(e, x, None, False, dtype))


def _extreme(kind: str, e: Emitter, x: Tensor, axes: Axes = None, keepdim: bool = False) -> ir.Value:
    """ONNX Runtime's reductions drop NaN. The sum of magnitudes keeps it, and as a bound it changes nothing else."""
    if not x.rank:
        return x.value
    listed = e.ints(_axes(x, axes))
    found = e.node(f"Reduce{kind}", x, listed, keepdims=keepdim)
    if "float" not in x.dtype or e.origin == "trainexport.attention":  # there, NaN spreads through the row anyway
        return found
    bound = e.ReduceSum(e.Abs(x), listed, keepdims=keepdim)
    return e.Min(found, bound) if kind == "Max" else e.Max(found, e.Neg(bound))


def _any(e: Emitter, flags: ir.Value, x: Tensor, axes: Axes, keepdim: bool) -> ir.Value:
    """A sum, which is right for no elements too. To ``any`` and ``all``, an empty list means no axes."""
    if not x.rank or axes == []:
        return flags
    return e.cast(e.ReduceSum(e.cast(flags, "float32"), e.ints(_axes(x, axes)), keepdims=keepdim), "bool")


@translates("any")
def any_(e: Emitter, x: Tensor, axes: Axes = None, keepdim: bool = False) -> ir.Value:
    return e.cast(_any(e, e.cast(x, "bool"), x, axes, keepdim))


@translates("all")
def all_(e: Emitter, x: Tensor, axes: Axes = None, keepdim: bool = False) -> ir.Value:
    return e.cast(e.Not(_any(e, e.Not(e.cast(x, "bool")), x, axes, keepdim)))


def _position(kind: str, e: Emitter, x: Tensor, axis: int | None, keepdim: bool) -> ir.Value:
    """Of the first NaN, or else of the first extreme."""
    if axis is None or not x.rank:
        flat = Tensor(x.dtype, (product(x.shape),), e.reshape(x, [-1]))
        return e.reshape(_position(kind, e, flat, 0, False), e.out.shape)
    hits = e.Equal(x, _extreme(kind, e, x, axis, True))
    if "float" in x.dtype:
        hits = e.Or(hits, e.IsNaN(x))
    return e.ArgMax(hits, axis=axis, keepdims=keepdim)


def _with_position(kind: str, e: Emitter, x: Tensor, axis: int, keepdim: bool) -> list[ir.Value]:
    return [_extreme(kind, e, x, axis, keepdim), _position(kind, e, x, axis, keepdim)]


for _kind in ("Max", "Min"):
    translates(f"a{_kind.lower()}", f"{_kind.lower()}.default")(functools.partial(_extreme, _kind))
    translates(f"arg{_kind.lower()}")(functools.partial(_position, _kind))
    translates(f"{_kind.lower()}.dim")(functools.partial(_with_position, _kind))


@translates("linalg_vector_norm")
def norm(e: Emitter, x: Tensor, order: Scalar, axes: Axes, keepdim: bool, dtype: object) -> ir.Value:
    if order not in (1, 2):
        raise Untranslatable
    if order == 1 or not x.rank:
        return sums.total(e, e.Abs(e.cast(x)), x.shape, _axes(x, axes), keepdim)
    return e.Sqrt(sums.total(e, e.cast(x), x.shape, _axes(x, axes), keepdim, "ReduceSumSquare"))


@translates("cumsum")
def cumsum(e: Emitter, x: Tensor, axis: int, dtype: object) -> ir.Value:
    """torch adds float32 in float64."""
    terms = e.cast(e.cast(x), "float64") if "float" in e.out.dtype else e.cast(x)
    return e.cast(e.CumSum(terms, e.constant(axis))) if x.rank else e.cast(x)


@translates("topk")
def topk(e: Emitter, x: Tensor, count: Length, axis: int, largest: bool, is_sorted: bool = True) -> list[ir.Value]:
    if not x.rank:
        return [x.value, e.constant(0)]
    return e.several("TopK", 2, x, e.ints([count]), axis=axis, largest=largest)


@translates("sort.default")
def sort(e: Emitter, x: Tensor, axis: int, descending: bool) -> list[ir.Value]:
    return topk(e, x, x.shape[axis] if x.rank else 1, axis, descending)


translates("sort.stable")(lambda e, x, stable, axis, descending: sort(e, x, axis, descending))


@translates("_local_scalar_dense")
def item(e: Emitter, x: Tensor) -> ir.Value:
    return e.reshape(e.cast(x), [])
