"""Average and adaptive pooling and upsampling, forward and backward, in gathers and scatters.

Along one axis, each output is a weighted sum of a few inputs: its taps. The forward pass gathers them and
the backward pass scatters to them, one axis at a time.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainexport.backends.onnx.decompositions.registry import decomposes
from trainexport.backends.onnx.kernels import Untranslatable
from trainexport.capture.mends.pooling import window_maxima


class Taps(NamedTuple):
    """Each is [outputs, taps]. A tap ``outside`` its window counts for nothing, even if it meets an infinity."""

    at: Tensor
    weights: Tensor
    outside: Tensor | None = None

    def weighted(self, values: Tensor, later_axes: int) -> Tensor:
        shape = (*self.at.shape, *[1] * later_axes)
        found = values * self.weights.to(values.dtype).reshape(shape)
        return found if self.outside is None else found.masked_fill(self.outside.reshape(shape), 0.0)


Ints = Sequence[int]
# A length that is dynamic is traced as a SymInt, which torch's own annotations also take for an int.
TapsOf = Callable[[int, int, int], Taps]  # from the axis's number, and its lengths before and after
_CUBIC = -0.75
_SMALL_IMAGE = 128  # height plus width


def _column(length: int, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.arange(length).unsqueeze(1).to(dtype)


def _of_axis(option: Ints, axis: int) -> int:
    return option[axis if len(option) > 1 else 0]


def _average(kernel: Ints, stride: Ints, padding: Ints, counts_padding: bool, divisor: int | None) -> TapsOf:
    def taps(axis: int, before: int, after: int) -> Taps:
        margin = _of_axis(padding, axis)
        at = _column(after) * _of_axis(stride or kernel, axis) - margin + torch.arange(_of_axis(kernel, axis))
        outside = (at < 0) | (at >= before)
        inside = (~outside).double()
        if divisor:
            return Taps(at, inside if axis else inside / divisor, outside)
        counted = (at < before + margin).double() if counts_padding else inside
        return Taps(at, inside / counted.sum(1, keepdim=True), outside)

    return taps


def _adaptive(axis: int, before: int, after: int) -> Taps:
    start, end = _column(after) * before // after, ((_column(after) + 1) * before + after - 1) // after
    at = start + torch.arange(before // after + 2)
    return Taps(at, (at < end).double() / (end - start), at >= end)


def _ratio(before: int, after: int, scale: float | None) -> Tensor:
    """In float32, as torch's kernels have it."""
    return torch.full((), 1 / scale, dtype=torch.float32) if scale else torch.full((), before).float() / after


def _equal(first: int, second: int) -> Tensor:
    """As a tensor, since a branch on a dynamic size would hold for the example alone."""
    return torch.full((), first) == second


def _nearest(exact: bool, scales: Sequence[float | None], shortcuts: Tensor) -> TapsOf:
    """With ``shortcuts``, an axis that keeps or exactly doubles its size ignores its scale."""

    def taps(axis: int, before: int, after: int) -> Taps:
        ratio = _ratio(before, after, scales[axis])
        if scales[axis] and not exact:
            whole = _equal(after, before) | _equal(after, 2 * before)
            ratio = torch.where(shortcuts & whole, _ratio(before, after, None), ratio)
        at = ((_column(after, torch.float32) + (0.5 if exact else 0.0)) * ratio).floor()
        return Taps(at.long(), torch.ones_like(at))

    return taps


def _cubic_weights(gap: Tensor, slope: float) -> Tensor:
    near, far = ((slope + 2) * gap - (slope + 3)) * gap * gap + 1, (((gap - 5) * gap + 8) * gap - 4) * slope
    return torch.where(gap <= 1, near, far)


def _interpolated(cubic: bool, corners: bool, scales: Sequence[float | None]) -> TapsOf:
    def taps(axis: int, before: int, after: int) -> Taps:
        if corners:
            source = _column(after, torch.float32) * _ratio(before - 1, torch.sym_max(after - 1, 1), None)
        else:
            source = (_column(after, torch.float32) + 0.5) * _ratio(before, after, scales[axis]) - 0.5
        if scales[axis] and not cubic:  # torch copies an axis that keeps its size, whatever the scale
            source = torch.where(_equal(after, before), _column(after, torch.float32), source)
        source = source if cubic else source.clamp(min=0)
        at = source.floor() + (torch.arange(4) - 1 if cubic else torch.arange(2))
        gap = (at - source).abs()
        return Taps(at.long(), _cubic_weights(gap, _CUBIC) if cubic else 1 - gap)

    return taps


def _antialiased(cubic: bool, corners: bool, scales: Sequence[float | None]) -> TapsOf:
    """When it shrinks, the filter widens by the same ratio."""

    def taps(axis: int, before: int, after: int) -> Taps:
        ratio = (
            _ratio(before - 1, torch.sym_max(after - 1, 1), None) if corners else _ratio(before, after, scales[axis])
        )
        ratio = torch.where(_equal(after, 1) & corners, 0.0, ratio)
        width, reach = ratio.clamp(min=1), 2 if cubic else 1
        centre = (_column(after, torch.float32) + 0.5) * ratio
        first, end = (centre - reach * width + 0.5).long().clamp(min=0), (centre + reach * width + 0.5).long()
        at = first + torch.arange(2 * reach * (before // after + 2) + 1)
        gap, outside = ((at - centre + 0.5) / width).abs(), at >= end.clamp(max=before)
        weights = torch.where(gap < reach, _cubic_weights(gap, -0.5) if cubic else 1 - gap, 0.0).masked_fill(
            outside, 0.0
        )
        total = weights.sum(1, keepdim=True)
        return Taps(at, weights / total.masked_fill(total == 0, 1.0), outside)

    return taps


def _resample(x: Tensor, lengths: Ints, taps: TapsOf) -> Tensor:
    for number, after in enumerate(lengths):
        axis = x.dim() - len(lengths) + number
        own = taps(number, x.shape[axis], after)
        picked = x.index_select(axis, own.at.clamp(0, x.shape[axis] - 1).flatten()).unflatten(axis, own.at.shape)
        x = own.weighted(picked, x.dim() - 1 - axis).sum(axis + 1)
    return x


def _spread(grad: Tensor, lengths: Ints, taps: TapsOf) -> Tensor:
    for number, before in enumerate(lengths):
        axis = grad.dim() - len(lengths) + number
        own = taps(number, before, grad.shape[axis])
        shares = own.weighted(grad.unsqueeze(axis + 1), grad.dim() - 1 - axis)
        zeros = grad.new_zeros((*grad.shape[:axis], before, *grad.shape[axis + 1 :]))
        grad = zeros.index_add(axis, own.at.clamp(0, before - 1).flatten(), shares.flatten(axis, axis + 1))
    return grad


def _pooled_length(length: int, kernel: int, stride: int, padding: int, ceil_mode: bool) -> int:
    found = (length + 2 * padding - kernel + (stride - 1 if ceil_mode else 0)) // stride + 1
    return torch.sym_min(found, (length + padding - 1) // stride + 1) if ceil_mode else found


def _average_pool(
    count: int, x: Tensor, kernel: Ints, stride: Ints, padding: Ints,
    ceil_mode: bool, counts_padding: bool, divisor: int | None,
) -> Tensor:  # fmt: skip
    options = [[_of_axis(each, axis) for each in (kernel, stride or kernel, padding)] for axis in range(count)]
    lengths = [
        _pooled_length(size, k, s, p, ceil_mode) for size, (k, s, p) in zip(x.shape[-count:], options, strict=True)
    ]
    return _resample(x, lengths, _average(kernel, stride, padding, counts_padding, divisor))


def _average_pool_backward(
    count: int, grad: Tensor, x: Tensor, kernel: Ints, stride: Ints, padding: Ints,
    ceil_mode: bool, counts_padding: bool, divisor: int | None,
) -> Tensor:  # fmt: skip
    return _spread(grad, x.shape[-count:], _average(kernel, stride, padding, counts_padding, divisor))


def _upsampling(name: str, options: Sequence[float | None], shortcuts: Tensor) -> TapsOf:
    """The options are the scales, after ``align_corners`` where the mode has that."""
    if "nearest" in name:
        return _nearest("exact" in name, options, shortcuts)
    return (_antialiased if name.endswith("_aa") else _interpolated)("cubic" in name, bool(options[0]), options[1:])


def _upsample(name: str, x: Tensor, lengths: Ints | None, *options: float | None) -> Tensor:
    """Of the forward kernels for contiguous operands, only that for small images takes the shortcuts."""
    if lengths is None:
        raise Untranslatable
    shortcuts = torch.full((), sum(lengths)) <= _SMALL_IMAGE if len(lengths) == 2 else torch.full((), False)
    return _resample(x, lengths, _upsampling(name, options, shortcuts))


def _upsample_backward(name: str, grad: Tensor, lengths: Ints, shape: Ints, *options: float | None) -> Tensor:
    taps = _upsampling(name, options, torch.full((), True))
    if name.endswith("bicubic2d") and any(
        options[1:]
    ):  # it copies if both axes keep their size, though the forward does not
        kept = _equal(lengths[0], shape[2]) & _equal(lengths[1], shape[3])
        unscaled = _interpolated(True, bool(options[0]), (None, None))
        return torch.where(kept, _spread(grad, shape[2:], unscaled), _spread(grad, shape[2:], taps))
    return _spread(grad, shape[2:], taps)


def _adaptive_max_pool(x: Tensor, lengths: Ints) -> tuple[Tensor, Tensor]:
    count, windows = len(lengths), []
    for before, after in zip(x.shape[-count:], lengths, strict=True):
        taps = _adaptive(0, before, after)
        assert taps.outside is not None
        windows.append(torch.where(taps.outside, taps.at[:, :1], taps.at))
    return window_maxima(x, windows)


for _count in (2, 3):
    decomposes(f"avg_pool{_count}d")(functools.partial(_average_pool, _count))
    decomposes(f"avg_pool{_count}d_backward")(functools.partial(_average_pool_backward, _count))
    decomposes(f"_adaptive_avg_pool{_count}d")(lambda x, lengths: _resample(x, lengths, _adaptive))
    decomposes(f"_adaptive_avg_pool{_count}d_backward")(
        lambda grad, x, n=_count: _spread(grad, x.shape[-n:], _adaptive)
    )
    decomposes(f"adaptive_max_pool{_count}d")(_adaptive_max_pool)
for _name in (
    *(f"{kind}{count}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for count in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
):
    decomposes(_name)(functools.partial(_upsample, _name))
    decomposes(f"{_name}_backward")(functools.partial(_upsample_backward, _name))
