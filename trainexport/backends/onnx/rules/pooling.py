"""Max pooling with indices, and its backward."""

import functools
from typing import TypedDict

from onnxscript import ir

from trainexport.backends.onnx.emitter import Emitter, Ints, Readable, Tensor, TensorType, Untranslatable, product
from trainexport.backends.onnx.rules.registry import translates
from trainexport.ir.graph import Shape

_HUGE = 1e290  # it can still be multiplied by any position


class Window(TypedDict, total=False):
    """The attributes of a MaxPool."""

    kernel_shape: list[int]
    strides: list[int]
    dilations: list[int]
    pads: list[int]
    ceil_mode: int


def _per_axis(option: Ints, count: int) -> list[int]:
    return list(option) * (count // len(option))


def _pool(e: Emitter, value: Readable, shape: Shape, pooled: Shape, options: Window) -> list[ir.Value]:
    """ONNX numbers the maxima through the whole tensor, and torch within each plane."""
    count = len(options["kernel_shape"])
    planes, lengths = product(shape[:-count]), shape[-count:]
    top, at = e.several("MaxPool", 2, e.reshape(value, [1, planes, *lengths]), **options)
    starts = e.column(e.Mul(e.arange(planes), e.cast(product(lengths), "int64")), count)
    return [e.reshape(top, pooled), e.reshape(e.Sub(at, starts), pooled)]


def pool_any_values(e: Emitter, x: Tensor, pooled: Shape, options: Window) -> list[ir.Value]:
    """MaxPool passes over NaN, and in some runtimes over -inf. So it gets finite ranks, with the last NaN on top."""
    count, huge = len(options["kernel_shape"]), e.constant(_HUGE, "float64")
    planes, area = product(x.shape[:-count]), product(x.shape[-count:])
    rows = e.reshape(x, [planes, area])
    of_nan = e.Mul(e.cast(e.Add(e.arange(area), e.constant(2)), "float64"), huge)
    ranks = e.Where(e.IsNaN(rows), of_nan, e.Max(e.Min(e.cast(rows, "float64"), huge), e.Neg(huge)))
    at = _pool(e, ranks, x.shape, pooled, options)[1]
    top = e.GatherElements(rows, e.reshape(at, [planes, product(pooled[-count:])]), axis=1)
    return [e.reshape(top, pooled), at]


def _max_pool(
    count: int, e: Emitter, x: Tensor, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> list[ir.Value]:
    kernel, stride, padding, dilation = (
        _per_axis(each, count) for each in (kernel, stride or kernel, padding, dilation)
    )
    lengths, pooled = x.shape[-count:], e.out.shape
    if ceil_mode or any(pad >= size for pad, size in zip(padding, kernel, strict=True)):
        if not all(isinstance(size, int) for size in (*lengths, *pooled[-count:])):
            raise Untranslatable
        parts = zip(map(int, pooled[-count:]), stride, dilation, kernel, map(int, lengths), padding, strict=True)
        after = [max(0, (o - 1) * s + d * (k - 1) + 1 - i - p) for o, s, d, k, i, p in parts]
    else:
        after = padding
    options = Window(kernel_shape=kernel, strides=stride, dilations=dilation, pads=padding + after)
    if any(pad >= size for pad, size in zip(after, kernel, strict=True)):  # ONNX Runtime refuses such padding
        options |= {"pads": padding * 2, "ceil_mode": 1}
    if "float" not in x.dtype:
        return _pool(e, x, x.shape, pooled, options)
    return e.branch(
        e.all_finite(x),
        lambda inner: _pool(inner, x, x.shape, pooled, options),
        lambda inner: pool_any_values(inner, x, pooled, options),
        [TensorType(x.dtype, pooled), TensorType("int64", pooled)],
    )


def unpool(count: int, e: Emitter, grad: Tensor, x: Tensor, indices: Readable) -> ir.Value:
    """The gradient of a pooling over the last ``count`` axes."""
    planes, pooled = product(x.shape[:-count]), product(grad.shape[-count:])
    at, values = (e.reshape(each, [planes, pooled]) for each in (indices, grad))
    zeros = e.full([planes, product(x.shape[-count:])], 0)
    return e.reshape(e.ScatterElements(zeros, at, values, axis=1, reduction="add"), x.shape)


for _count in (2, 3):
    translates(f"max_pool{_count}d_with_indices")(functools.partial(_max_pool, _count))
    translates(f"max_pool{_count}d_with_indices_backward", f"adaptive_max_pool{_count}d_backward")(
        lambda e, grad, x, *rest, count=_count: unpool(count, e, grad, x, indices=rest[-1])
    )
