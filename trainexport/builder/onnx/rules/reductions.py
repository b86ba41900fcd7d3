"""Reductions, scans and sorting."""

import functools
from collections.abc import Sequence
from typing import Any

from trainexport.builder.onnx.emitter import Emitter, Tensor, Untranslatable, product
from trainexport.builder.onnx.rules.registry import translates

Axes = int | Sequence[int] | None


def _axes(x: Tensor, axes: Axes) -> list[int]:
    listed = [axes] if isinstance(axes, int) else axes or range(x.rank)
    return sorted(axis % x.rank for axis in listed) if x.rank else []


def _reduce(op_type: str, e: Emitter, x: Tensor, axes: Axes, keepdim: bool, dtype: str | None = None) -> Any:
    value = e.cast(x, dtype)
    return e.node(op_type, value, e.ints(_axes(x, axes)), keepdims=keepdim) if x.rank else value


@translates("sum.dim_IntList")
def total(e: Emitter, x: Tensor, axes: Axes, keepdim: bool, dtype: Any = None) -> Any:
    return _reduce("ReduceSum", e, x, axes, keepdim)


@translates("mean.dim")
def mean(e: Emitter, x: Tensor, axes: Axes, keepdim: bool, dtype: Any = None) -> Any:
    """Not ReduceMean, which gives 0 for no elements where torch gives NaN."""
    return e.Div(total(e, x, axes, keepdim), e.cast(product([x.shape[axis] for axis in _axes(x, axes)])))


translates("sum.default")(lambda e, x, dtype: total(e, x, None, False))
translates("mean.default")(lambda e, x, dtype: mean(e, x, None, False))


def _extreme(op_type: str, e: Emitter, x: Tensor, axes: Axes = None, keepdim: bool = False) -> Any:
    if e.out.dtype not in ("bool", "uint8"):
        return _reduce(op_type, e, x, axes, keepdim)
    flags = Tensor(e.cast(x), e.out.dtype, x.shape)
    return e.convert(_reduce(op_type, e, flags, axes, keepdim, "int32"), "int32", e.out.dtype)


translates("amax", "max.default")(functools.partial(_extreme, "ReduceMax"))
translates("amin", "min.default")(functools.partial(_extreme, "ReduceMin"))


@translates("any")
def any_(e: Emitter, x: Tensor, axes: Axes = None, keepdim: bool = False) -> Any:
    count = _reduce("ReduceSum", e, Tensor(e.cast(x, "bool"), "bool", x.shape), axes, keepdim, "float32")
    return e.convert(count, "float32", "bool")


@translates("all")
def all_(e: Emitter, x: Tensor, axes: Axes = None, keepdim: bool = False) -> Any:
    return e.Not(any_(e, Tensor(e.Not(e.cast(x, "bool")), "bool", x.shape), axes, keepdim))


def _position(op_type: str, e: Emitter, x: Tensor, axis: int | None, keepdim: bool) -> Any:
    value = x.value if "float" in x.dtype else e.cast(x, "float64")
    if axis is None or not x.rank:
        return e.reshape(e.node(op_type, e.reshape(value, [-1]), axis=0), e.out.shape)
    return e.node(op_type, value, axis=axis, keepdims=keepdim)


def _with_position(kind: str, e: Emitter, x: Tensor, axis: int, keepdim: bool) -> Any:
    values = _reduce(f"Reduce{kind}", e, x, axis, keepdim, "int32" if x.dtype == "bool" else x.dtype)
    return e.convert(values, "int32", "bool") if x.dtype == "bool" else values, _position(
        f"Arg{kind}", e, x, axis, keepdim
    )


for _kind in ("Max", "Min"):
    translates(f"arg{_kind.lower()}")(functools.partial(_position, f"Arg{_kind}"))
    translates(f"{_kind.lower()}.dim")(functools.partial(_with_position, _kind))


@translates("linalg_vector_norm")
def norm(e: Emitter, x: Tensor, order: Any, axes: Axes, keepdim: bool, dtype: Any) -> Any:
    if order not in (1, 2):
        raise Untranslatable
    return _reduce(f"ReduceL{int(order)}", e, x, axes, keepdim) if x.rank else e.Abs(e.cast(x))


@translates("cumsum")
def cumsum(e: Emitter, x: Tensor, axis: int, dtype: Any) -> Any:
    return e.CumSum(e.cast(x), e.constant(axis)) if x.rank else e.cast(x)


@translates("topk")
def topk(e: Emitter, x: Tensor, count: Any, axis: int, largest: bool, is_sorted: bool = True) -> Any:
    return e.TopK(x, e.ints([count]), axis=axis, largest=largest, outputs=2)


@translates("sort.default")
def sort(e: Emitter, x: Tensor, axis: int, descending: bool) -> Any:
    return topk(e, x, x.shape[axis], axis, descending)


translates("sort.stable")(lambda e, x, stable, axis, descending: sort(e, x, axis, descending))


@translates("_local_scalar_dense")
def item(e: Emitter, x: Tensor) -> Any:
    return e.reshape(e.cast(x), [])
