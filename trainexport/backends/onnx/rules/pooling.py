"""Max pooling with indices, and its backward."""

import functools
from collections.abc import Sequence
from typing import Any

from trainexport.backends.onnx.emitter import Emitter, Tensor, Untranslatable, product
from trainexport.backends.onnx.rules.registry import translates

Shape = Sequence[int | str]
_HUGE = 1e290  # it can still be multiplied by any position


def _per_axis(option: Sequence[int], count: int) -> list[int]:
    return list(option) * (count // len(option))


def _pool(e: Emitter, value: Any, shape: Shape, pooled: Shape, options: dict[str, Any]) -> list[Any]:
    """ONNX numbers the maxima through the whole tensor, and torch within each plane."""
    count = len(options["kernel_shape"])
    planes, lengths = product(shape[:-count]), shape[-count:]
    top, at = e.MaxPool(e.reshape(value, [1, planes, *lengths]), outputs=2, **options)
    starts = e.reshape(e.Mul(e.arange(planes), e.cast(product(lengths), "int64")), [-1] + [1] * count)
    return [e.reshape(top, pooled), e.reshape(e.Sub(at, starts), pooled)]


def pool_any_values(e: Emitter, x: Tensor, pooled: Shape, options: dict[str, Any]) -> list[Any]:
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
    count: int, e: Emitter, x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Any:
    kernel, stride, padding, dilation = (
        _per_axis(each, count) for each in (kernel, stride or kernel, padding, dilation)
    )
    lengths, pooled = x.shape[-count:], e.out.shape
    if ceil_mode or any(pad >= size for pad, size in zip(padding, kernel, strict=True)):
        if not all(isinstance(size, int) for size in (*lengths, *pooled[-count:])):
            raise Untranslatable
        parts = zip(pooled[-count:], stride, dilation, kernel, lengths, padding, strict=True)
        after = [max(0, (o - 1) * s + d * (k - 1) + 1 - i - p) for o, s, d, k, i, p in parts]
    else:
        after = padding
    options = {"kernel_shape": kernel, "strides": stride, "dilations": dilation, "pads": padding + after}
    if any(pad >= size for pad, size in zip(after, kernel, strict=True)):  # ONNX Runtime refuses such padding
        options |= {"pads": padding * 2, "ceil_mode": 1}
    if "float" not in x.dtype:
        return _pool(e, x, x.shape, pooled, options)
    return e.branch(
        e.all_finite(x),
        lambda inner: _pool(inner, x, x.shape, pooled, options),
        lambda inner: pool_any_values(inner, x, pooled, options),
        [Tensor(None, x.dtype, pooled), Tensor(None, "int64", pooled)],
    )


def unpool(count: int, e: Emitter, grad: Tensor, x: Tensor, *options: Any) -> Any:
    """The last of the options is the indices."""
    planes, pooled = product(x.shape[:-count]), product(grad.shape[-count:])
    at, values = (e.reshape(each, [planes, pooled]) for each in (options[-1], grad))
    zeros = e.full([planes, product(x.shape[-count:])], 0)
    return e.reshape(e.ScatterElements(zeros, at, values, axis=1, reduction="add"), x.shape)


for _count in (2, 3):
    translates(f"max_pool{_count}d_with_indices")(functools.partial(_max_pool, _count))
    translates(f"max_pool{_count}d_with_indices_backward", f"adaptive_max_pool{_count}d_backward")(
        functools.partial(unpool, _count)
    )
