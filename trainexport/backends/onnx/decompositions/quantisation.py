"""Fake quantisation, as training for quantisation uses it. The second result says where a gradient passes."""

import torch
from torch import Tensor

from trainexport.backends.onnx.decompositions.registry import decomposes

_SMALLEST_SCALE = 6.1e-5  # the least normal float16, as in torch


def _rounded(x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int) -> tuple[Tensor, Tensor]:
    scale = scale.float()
    steps = (x * (1 / scale) + zero).round() if zero.is_floating_point() else (x * (1 / scale)).round() + zero
    return (steps.nan_to_num(low).clamp(low, high) - zero) * scale, (steps >= low) & (steps <= high)


def _if_enabled(enabled: Tensor, x: Tensor, rounded: Tensor, passes: Tensor) -> tuple[Tensor, Tensor]:
    is_on = enabled.reshape(()) != 0
    return torch.where(is_on, rounded, x), passes | ~is_on


@decomposes("fake_quantize_per_tensor_affine_cachemask")
def per_tensor(x: Tensor, scale: float, zero: int, low: int, high: int) -> tuple[Tensor, Tensor]:
    return _rounded(x, torch.full((), scale), torch.full((), zero), low, high)


@decomposes("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def by_tensors(x: Tensor, scale: Tensor, zero: Tensor, enabled: Tensor, low: int, high: int) -> tuple[Tensor, Tensor]:
    return _if_enabled(enabled, x, *_rounded(x, scale.reshape(()), zero.reshape(()).long(), low, high))


@decomposes("fake_quantize_per_channel_affine_cachemask")
def per_channel(x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int) -> tuple[Tensor, Tensor]:
    shape = [-1] + [1] * (x.dim() - 1 - axis % x.dim())
    return _rounded(x, scale.reshape(shape), zero.reshape(shape), low, high)


def _scale_and_zero(least: Tensor, most: Tensor, low: int, high: int, symmetric: bool) -> tuple[Tensor, Tensor]:
    """The range always takes in 0. It is ``symmetric`` only if there are values on both sides of that."""
    least, most = least.clamp(max=0).double(), most.clamp(min=0).double()
    centred = (least < 0) & (most > 0) & symmetric
    below, above = (high - low) // 2 + 1, (high - low) // 2
    step = torch.maximum(-least / below, most / above).float().double()
    least, most = torch.where(centred, -step * below, least), torch.where(centred, step * above, most)
    scale = (most - least) / (high - low)
    scale = torch.where((1 / scale.float()).isinf(), 0.1, scale)
    from_low, from_high = low - least / scale, high - most / scale
    is_low_surer = abs(low) - (least / scale).abs() < abs(high) - (most / scale).abs()
    zero = torch.where(centred, (low + high) / 2, torch.where(is_low_surer, from_low, from_high))
    return scale.clamp(min=_SMALLEST_SCALE).float(), zero.clamp(low, high).round().int()


@decomposes("_fused_moving_avg_obs_fq_helper_functional")
def observe_and_quantise(
    x: Tensor, observes: Tensor, enabled: Tensor, least: Tensor, most: Tensor, scale: Tensor, zero: Tensor,
    rate: float, low: int, high: int, axis: int, by_channel: bool, symmetric: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    """It also gives the running extremes, the scale and the zero point after this call."""
    rows = x.movedim(axis, 0).reshape(x.shape[axis], -1) if by_channel else x.reshape(1, -1)

    def averaged(old: Tensor, now: Tensor) -> Tensor:
        now = now.float().reshape(old.shape)
        return torch.where(observes.reshape(()) != 0, torch.where(old.isinf(), now, old + rate * (now - old)), old)

    least, most = averaged(least, rows.amin(1)), averaged(most, rows.amax(1))
    chosen = _scale_and_zero(least, most, low, high, symmetric)
    scale, zero = (
        torch.where(enabled.reshape(()) != 0, new, old) for new, old in zip(chosen, (scale, zero), strict=True)
    )
    found = (
        per_channel(x, scale, zero, axis, low, high)
        if by_channel
        else _rounded(x, scale.reshape(()), zero.reshape(()), low, high)
    )
    return *_if_enabled(enabled, x, *found), least, most, scale, zero
