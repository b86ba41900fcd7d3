"""Operators written in simpler ATen operators, where torch's own decomposition is missing or slow in ONNX Runtime.

Each takes the operator's arguments in its schema's order.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from trainexport._torch import tracing
from trainexport._torch.dispatch import is_overload
from trainexport.backends.onnx import resampling
from trainexport.backends.onnx.emitter import Untranslatable
from trainexport.execution import operators
from trainexport.ops.definitions import DEFINITIONS

Decomposition = Callable[..., Tensor | Sequence[Tensor]]
Finder = Callable[[str], Decomposition | None]  # from the name of an operator
_NONE, _MEAN = 0, 1


def _class_weights(x: Tensor, target: Tensor, weight: Tensor | None, ignore: int) -> tuple[Tensor, Tensor, Tensor]:
    counted = target != ignore
    classes = torch.where(counted, target.long(), 0)
    shares = counted.to(x.dtype)
    return counted, classes, shares if weight is None else shares * weight[classes.reshape(-1)].reshape(target.shape)


def nll_loss_forward(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore: int
) -> tuple[Tensor, Tensor]:
    """The second result is what the backward divides by. torch's exporter fakes it."""
    axis = min(1, x.dim() - 1)
    counted, classes, shares = _class_weights(x, target, weight, ignore)
    picked = torch.where(counted, x.gather(axis, classes.unsqueeze(axis)).squeeze(axis), 0.0)
    picked = picked if weight is None else picked * shares
    if reduction == _NONE:
        return -picked, shares.sum() * (x.dim() == 1)
    return -picked.sum() / shares.sum() if reduction == _MEAN else -picked.sum(), shares.sum()


def nll_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore: int, total: Tensor
) -> Tensor:
    axis = min(1, x.dim() - 1)
    counted, classes, shares = _class_weights(x, target, weight, ignore)
    each = -grad / total if reduction == _MEAN else -grad
    each = torch.where(counted, each if weight is None else each * shares, 0.0)
    return torch.zeros_like(x).scatter(axis, classes.unsqueeze(axis), each.unsqueeze(axis))


def cross_entropy_backward(
    grad: Tensor, log_probabilities: Tensor, target: Tensor, ignore: int, total: Tensor
) -> Tensor:
    counted, classes, _ = _class_weights(log_probabilities, target, None, ignore)
    share = torch.where(counted, grad / total, 0.0).unsqueeze(1)
    return (log_probabilities.exp() * share).scatter_add(1, classes.unsqueeze(1), -share)


def _channels(x: Tensor) -> Tensor:
    return x.reshape(x.shape[0], x.shape[1], -1)


def _normalised(x: Tensor, centred: Tensor, scale: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    found = centred * (scale if weight is None else scale * weight).unsqueeze(1)
    return (found if bias is None else found + bias.unsqueeze(1)).reshape(x.shape).to(x.dtype)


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


def group_norm_backward(
    grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor | None,
    rows: int, channels: int, area: int, groups: int, wanted: Sequence[bool],
) -> tuple[Tensor, ...]:  # fmt: skip
    grads, scale = _grouped(grad, groups), scale[:, :, None, None]
    unit = (_grouped(x, groups) - mean[:, :, None, None]) * scale
    inner = grads if weight is None else grads * weight.reshape(groups, -1, 1)
    found = (inner - inner.mean((2, 3), keepdim=True) - unit * (inner * unit).mean((2, 3), keepdim=True)) * scale
    return found.reshape(x.shape), (grads * unit).sum(3).sum(0).flatten(), grads.sum(3).sum(0).flatten()


def weight_norm_backward(
    grad: Tensor, direction: Tensor, length: Tensor, norms: Tensor, axis: int
) -> tuple[Tensor, Tensor]:
    along = (grad * direction).sum([n for n in range(direction.dim()) if n != axis], keepdim=True)
    return length / norms * (grad - direction * along / (norms * norms)), along / norms


def var_mean(x: Tensor, axes: Sequence[int] | None, correction: float | None, keep: bool) -> tuple[Tensor, Tensor]:
    axes = list(axes or range(x.dim()))
    mean = x.mean(axes, keepdim=True)
    centred = x - mean
    count = torch.full((), math.prod(x.shape[axis] for axis in axes), dtype=x.dtype)
    freedom = (count - (1 if correction is None else correction)).clamp(min=0)
    return (centred * centred).sum(axes, keepdim=keep) / freedom, mean if keep else mean.squeeze(axes)


def std_mean(x: Tensor, axes: Sequence[int] | None, correction: float | None, keep: bool) -> tuple[Tensor, Tensor]:
    variance, mean = var_mean(x, axes, correction, keep)
    return variance.sqrt(), mean


def diagonal(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    """torch's exporter multiplies by a mask, which spreads NaN and infinities."""
    planes = x.movedim((first, second), (-2, -1))
    planes = planes[..., offset:] if offset >= 0 else planes[..., -offset:, :]
    rows, columns = planes.shape[-2:]
    return planes.flatten(-2).index_select(-1, torch.arange(torch.sym_min(rows, columns)) * (columns + 1))


def addbmm(bias: Tensor, first: Tensor, second: Tensor, beta: float, alpha: float) -> Tensor:
    found = torch.bmm(first, second).sum(0, dtype=bias.dtype) * alpha
    return found + bias * beta if beta else found


def logcumsumexp(x: Tensor, axis: int) -> Tensor:
    """Each prefix by itself. torch's exporter subtracts one maximum from all, so early terms underflow."""
    rows = torch.atleast_1d(x).movedim(axis, -1)
    places = torch.arange(rows.shape[-1])
    prefixes = torch.where(places <= places.unsqueeze(1), rows.unsqueeze(-2), -math.inf)
    return prefixes.logsumexp(-1).movedim(-1, axis).reshape(x.shape)


def integer_product(x: Tensor, axis: int, keep: bool, dtype: torch.dtype | None) -> Tensor:
    """By halves, as ONNX Runtime multiplies integers in float64."""
    factors = torch.atleast_1d(x).to(dtype or torch.int64).movedim(axis, 0)
    if x.is_floating_point() or factors.is_floating_point() or not isinstance(factors.shape[0], int):
        raise Untranslatable
    found = factors.new_ones(factors.shape[1:])
    while factors.shape[0]:
        half, is_odd = divmod(factors.shape[0], 2)
        if is_odd:
            found = found * factors[-1]
        factors = factors[:half] * factors[half : 2 * half]
    return found.unsqueeze(axis) if keep and x.dim() else found


def soft_margin_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    odds = (-target * x).exp()
    found = -target * odds / (1 + odds) * grad
    return found / x.numel() if reduction == _MEAN else found


def smooth_l1_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    gap = x - target
    found = ((gap / beta).clamp(-1, 1) if beta else gap.sign()) * grad
    return found / gap.numel() if reduction == _MEAN else found


def multi_margin_loss(
    x: Tensor, target: Tensor, power: float, margin: float, weight: Tensor | None, reduction: int
) -> Tensor:
    rows, labels = torch.atleast_2d(x), target.reshape(-1, 1)
    gaps = margin - rows.gather(1, labels) + rows
    terms = torch.where((gaps > 0) & (torch.arange(rows.shape[1]) != labels), gaps**power, 0.0)
    each = (terms if weight is None else terms * weight[labels]).mean(1)
    if reduction == _NONE:
        return each.reshape(target.shape)
    return each.mean() if reduction == _MEAN else each.sum()


_OWN: dict[str, Decomposition] = {
    **resampling.DECOMPOSITIONS,
    "nll_loss_forward": nll_loss_forward,
    "nll_loss2d_forward": nll_loss_forward,
    "nll_loss_backward": nll_loss_backward,
    "nll_loss2d_backward": nll_loss_backward,
    "_native_batch_norm_legit_functional": batch_norm,
    "_native_batch_norm_legit": lambda x, weight, bias, *options: batch_norm(x, weight, bias, None, None, *options),
    "native_batch_norm_backward": batch_norm_backward,
    "native_group_norm": group_norm,
    "native_group_norm_backward": group_norm_backward,
    "_weight_norm_interface_backward": weight_norm_backward,
    "cross_entropy_backward": cross_entropy_backward,
    "var_mean": var_mean,
    "var": lambda *arguments: var_mean(*arguments)[0],
    "std_mean": std_mean,
    "std": lambda *arguments: std_mean(*arguments)[0],
    "diagonal": diagonal,
    "trace": lambda x: diagonal(x, 0, 0, 1).sum(),
    "addbmm": addbmm,
    "logcumsumexp": logcumsumexp,
    "prod.dim_int": integer_product,
    "prod.default": lambda x, dtype: integer_product(x.flatten(), 0, False, dtype),
    "soft_margin_loss_backward": soft_margin_loss_backward,
    "smooth_l1_loss_backward": smooth_l1_loss_backward,
    "multi_margin_loss": multi_margin_loss,
}


def own(op: str) -> Decomposition | None:
    """A name in the table stands for all of an operator's overloads; NAME.OVERLOAD for one."""
    return _OWN.get(op.partition(".")[2]) or _OWN.get(op.split(".")[1]) or DEFINITIONS.get(op)


def stock(op: str) -> Decomposition | None:
    """torch's decomposition, taking keyword-only arguments in their places too."""
    operator = operators.resolve(op)
    if not is_overload(operator.function) or (function := tracing.all_decompositions().get(operator.function)) is None:
        return None

    def call(*given: object) -> Tensor | Sequence[Tensor]:
        args, kwargs = operator.split(dict(zip(operator.row.parameters, given, strict=True)))
        return function(*args, **{name: value for name, value in kwargs.items() if value is not None})

    return call
