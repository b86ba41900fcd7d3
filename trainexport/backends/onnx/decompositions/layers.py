"""Normalisations, and the statistics that they use."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trainexport.backends.onnx.decompositions.registry import decomposes
from trainexport.backends.onnx.kernels import Untranslatable


def _channels(x: Tensor) -> Tensor:
    return x.reshape(x.shape[0], x.shape[1], -1)


def _normalised(x: Tensor, centred: Tensor, scale: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    found = centred * (scale if weight is None else scale * weight).unsqueeze(1)
    return (found if bias is None else found + bias.unsqueeze(1)).reshape(x.shape).to(x.dtype)


@decomposes("_native_batch_norm_legit_functional")
def batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, running_mean: Tensor | None, running_var: Tensor | None,
    training: bool, momentum: float, eps: float,
) -> tuple[Tensor, ...]:  # fmt: skip
    if not training:
        raise Untranslatable
    rows = _channels(x).to(torch.promote_types(x.dtype, torch.float32))
    count = torch.full((), rows.shape[0] * rows.shape[2], dtype=rows.dtype)
    mean = rows.sum(2).sum(0) / count
    centred = rows - mean.unsqueeze(1)
    squares = (centred * centred).sum(2).sum(0)
    scale = (squares / count + eps).rsqrt()
    pairs = ((running_mean, mean), (running_var, squares / (count - 1)))
    moved = [old * (1 - momentum) + new * momentum for old, new in pairs if old is not None]
    return _normalised(x, centred, scale, weight, bias), mean, scale, *moved


@decomposes("native_batch_norm_backward")
def batch_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, running_mean: Tensor, running_var: Tensor,
    mean: Tensor, scale: Tensor, training: bool, eps: float, wanted: Sequence[bool],
) -> tuple[Tensor, ...]:  # fmt: skip
    mean, scale = (mean, scale) if training else (running_mean, (running_var + eps).rsqrt())
    grads, centred = _channels(grad).to(mean.dtype), _channels(x).to(mean.dtype) - mean.unsqueeze(1)
    total, along = grads.sum(2).sum(0), (grads * centred).sum(2).sum(0)
    if training:
        count = grads.shape[0] * grads.shape[2]
        grads = grads - (centred * (along * scale * scale / count).unsqueeze(1) + (total / count).unsqueeze(1))
    return _normalised(x, grads, scale, weight, None), along * scale, total


def _grouped(x: Tensor, groups: int) -> Tensor:
    """As [batch, group, channel, place], in at least float32."""
    return _channels(x).unflatten(1, (groups, -1)).to(torch.promote_types(x.dtype, torch.float32))


@decomposes("native_group_norm")
def group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, rows: int, channels: int, area: int, groups: int, eps: float
) -> tuple[Tensor, ...]:
    parts = _grouped(x, groups)
    mean = parts.mean((2, 3), keepdim=True)
    centred = parts - mean
    scale = ((centred * centred).mean((2, 3), keepdim=True) + eps).rsqrt()
    found = centred * (scale if weight is None else scale * weight.reshape(groups, -1, 1))
    found = found if bias is None else found + bias.reshape(groups, -1, 1)
    return found.reshape(x.shape).to(x.dtype), mean.flatten(1), scale.flatten(1)


@decomposes("native_group_norm_backward")
def group_norm_backward(
    grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor | None,
    rows: int, channels: int, area: int, groups: int, wanted: Sequence[bool],
) -> tuple[Tensor, ...]:  # fmt: skip
    grads, scale = _grouped(grad, groups), scale[:, :, None, None]
    unit = (_grouped(x, groups) - mean[:, :, None, None]) * scale
    inner = grads if weight is None else grads * weight.reshape(groups, -1, 1)
    found = (inner - inner.mean((2, 3), keepdim=True) - unit * (inner * unit).mean((2, 3), keepdim=True)) * scale
    return found.reshape(x.shape), (grads * unit).sum(3).sum(0).flatten(), grads.sum(3).sum(0).flatten()


@decomposes("_weight_norm_interface_backward")
def weight_norm_backward(
    grad: Tensor, direction: Tensor, length: Tensor, norms: Tensor, axis: int
) -> tuple[Tensor, Tensor]:
    along = (grad * direction).sum([n for n in range(direction.dim()) if n != axis], keepdim=True)
    return length / norms * (grad - direction * along / (norms * norms)), along / norms


@decomposes("var_mean")
def var_mean(x: Tensor, axes: Sequence[int] | None, correction: float | None, keep: bool) -> tuple[Tensor, Tensor]:
    axes = list(axes or range(x.dim()))
    mean = x.mean(axes, keepdim=True)
    centred = x - mean
    count = torch.full((), math.prod(x.shape[axis] for axis in axes), dtype=x.dtype)
    freedom = (count - (1 if correction is None else correction)).clamp(min=0)
    return (centred * centred).sum(axes, keepdim=keep) / freedom, mean if keep else mean.squeeze(axes)


@decomposes("std_mean")
def std_mean(x: Tensor, axes: Sequence[int] | None, correction: float | None, keep: bool) -> tuple[Tensor, Tensor]:
    variance, mean = var_mean(x, axes, correction, keep)
    return variance.sqrt(), mean


decomposes("_native_batch_norm_legit")(lambda x, weight, bias, *rest: batch_norm(x, weight, bias, None, None, *rest))
decomposes("var")(lambda *arguments: var_mean(*arguments)[0])
decomposes("std")(lambda *arguments: std_mean(*arguments)[0])
