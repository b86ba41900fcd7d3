"""Losses and their gradients."""

import torch
from torch import Tensor

from trainexport.backends.onnx.decompositions.registry import decomposes

_NONE, _MEAN = 0, 1


def _class_weights(x: Tensor, target: Tensor, weight: Tensor | None, ignore: int) -> tuple[Tensor, Tensor, Tensor]:
    counted = target != ignore
    classes = torch.where(counted, target.long(), 0)
    shares = counted.to(x.dtype)
    return counted, classes, shares if weight is None else shares * weight[classes.reshape(-1)].reshape(target.shape)


@decomposes("nll_loss_forward", "nll_loss2d_forward")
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


@decomposes("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore: int, total: Tensor
) -> Tensor:
    axis = min(1, x.dim() - 1)
    counted, classes, shares = _class_weights(x, target, weight, ignore)
    each = -grad / total if reduction == _MEAN else -grad
    each = torch.where(counted, each if weight is None else each * shares, 0.0)
    return torch.zeros_like(x).scatter(axis, classes.unsqueeze(axis), each.unsqueeze(axis))


@decomposes("cross_entropy_backward")
def cross_entropy_backward(
    grad: Tensor, log_probabilities: Tensor, target: Tensor, ignore: int, total: Tensor
) -> Tensor:
    counted, classes, _ = _class_weights(log_probabilities, target, None, ignore)
    share = torch.where(counted, grad / total, 0.0).unsqueeze(1)
    return (log_probabilities.exp() * share).scatter_add(1, classes.unsqueeze(1), -share)


@decomposes("soft_margin_loss_backward")
def soft_margin_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    odds = (-target * x).exp()
    found = -target * odds / (1 + odds) * grad
    return found / x.numel() if reduction == _MEAN else found


@decomposes("smooth_l1_loss_backward")
def smooth_l1_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    gap = x - target
    found = ((gap / beta).clamp(-1, 1) if beta else gap.sign()) * grad
    return found / gap.numel() if reduction == _MEAN else found


@decomposes("multi_margin_loss")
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


@decomposes("multi_margin_loss_backward")
def multi_margin_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, power: float, margin: float, weight: Tensor | None, reduction: int
) -> Tensor:
    rows, labels = torch.atleast_2d(x), target.reshape(-1, 1)
    gaps, is_label = margin - rows.gather(1, labels) + rows, torch.arange(rows.shape[1]) == labels
    slopes = torch.ones_like(gaps) if power == 1 else 2 * gaps
    slopes = torch.where((gaps > 0) & ~is_label, slopes if weight is None else slopes * weight[labels], 0.0)
    found = torch.where(is_label, -slopes.sum(1, keepdim=True), slopes) * grad.reshape(-1, 1)
    return (found / (rows.numel() if reduction == _MEAN else rows.shape[1])).reshape(x.shape)
