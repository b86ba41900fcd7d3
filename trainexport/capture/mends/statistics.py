"""Stand-ins for functions whose own forward or backward pass asks for a value in C++, or loops over an axis."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainexport._torch import reading
from trainexport.capture.mends.distributions import require


class _RunningProduct(torch.autograd.Function):
    """Where autograd cannot look for zeros, it makes a running product for each place along the axis."""

    @staticmethod
    def forward(ctx: Any, factors: Tensor, axis: int) -> Tensor:
        products = torch.ops.aten.cumprod.default(factors, axis)
        ctx.axis = axis
        ctx.save_for_backward(factors, products)
        return products

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (factors, products), axis = ctx.saved_tensors, ctx.axis
        if torch.is_grad_enabled():  # the formula below has no right derivative at a zero
            return torch.ops.aten.cumprod_backward(grad, factors, axis, products), None
        zeros_so_far = (factors == 0).cumsum(axis)
        is_first_zero = (factors == 0) & (zeros_so_far == 1)
        without_it = torch.ops.aten.cumprod.default(factors.masked_fill(is_first_zero, 1.0), axis)
        before, at_zero = ((grad * each).flip(axis).cumsum(axis).flip(axis) for each in (products, without_it))
        return torch.where(zeros_so_far == 0, before / factors, torch.where(is_first_zero, at_zero, 0.0)), None


def cumprod(input: Tensor, dim: int, dtype: torch.dtype | None = None, out: Tensor | None = None) -> Tensor:
    if input.requires_grad and input.is_floating_point() and input.dim() and not reading.is_inside_transform():
        return _RunningProduct.apply(input.to(dtype or input.dtype), dim)
    return torch.cumprod(input, dim, dtype=dtype, out=out)


def cov(input: Tensor, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None) -> Tensor:
    rows = torch.atleast_2d(input) * 1.0
    weights: Any = None
    for given in (each for each in (fweights, aweights) if each is not None):
        require(given >= 0, "the weights of cov cannot be negative")
        weights = given if weights is None else weights * given
    if weights is None:
        total = torch.full((), rows.shape[1])
    else:
        total = weights.sum()
        require(total != 0, "the weights of cov add up to zero")
    centred = rows - (rows if weights is None else rows * weights).sum(1, keepdim=True) / total
    spent = correction if aweights is None else correction * (weights * aweights).sum() / total
    products = centred @ (centred if weights is None else centred * weights).t().conj()
    return (products / (total - spent).clamp(min=0)).squeeze()


def corrcoef(input: Tensor) -> Tensor:
    covariance = cov(input)
    if not covariance.dim():
        return covariance / covariance
    spread = covariance.diagonal().sqrt()
    return (covariance / spread.unsqueeze(1) / spread).clamp(-1, 1)


_SEGMENTS = {
    "sum": ("sum", 0),
    "mean": ("sum", 0),
    "prod": ("prod", 1),
    "max": ("amax", -math.inf),
    "min": ("amin", math.inf),
}


def segment_reduce(
    data: Tensor, reduce: str, lengths: Tensor | None = None, indices: None = None, offsets: Tensor | None = None,
    axis: int = 0, unsafe: bool = False, initial: float | None = None,
) -> Tensor:  # fmt: skip
    """A scatter, with one more segment for the elements that are in none."""
    if offsets is None:
        assert lengths is not None
        offsets = torch.nn.functional.pad(lengths.cumsum(-1), (1, 0))
    axis, count = axis % data.dim(), offsets.shape[-1] - 1
    lengths = offsets.narrow(-1, 1, count) - offsets.narrow(-1, 0, count)
    require((lengths >= 0) & (offsets[..., -1:] <= data.shape[axis]), "the segments must lie in order within the data")
    places = torch.arange(data.shape[axis]).expand(*offsets.shape[:-1], -1).to(offsets.dtype).contiguous()
    segment = (torch.searchsorted(offsets.contiguous(), places, right=True) - 1) % (count + 1)
    later = [1] * (data.dim() - 1 - axis)
    kind, neutral = _SEGMENTS[reduce]
    start = data.new_full(
        (*data.shape[:axis], count + 1, *data.shape[axis + 1 :]), neutral if initial is None else initial
    )
    found = start.scatter_reduce(axis, segment.reshape(*segment.shape, *later).expand_as(data), data, kind).narrow(
        axis, 0, count
    )
    if reduce != "mean":
        return found
    lengths = lengths.reshape(*lengths.shape, *later)
    return found / (lengths if initial is None else lengths.clamp(min=1))


STAND_INS: dict[Callable, Callable] = {torch.segment_reduce: segment_reduce}
for _name, _stand_in in {"cumprod": cumprod, "cov": cov, "corrcoef": corrcoef}.items():
    for _usual in (getattr(torch, _name), getattr(Tensor, _name), getattr(torch.ops.aten, _name).default):
        STAND_INS[_usual] = _stand_in  # type: ignore[assignment]
