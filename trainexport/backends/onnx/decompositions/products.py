"""Products of several tensors, and distances between rows."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trainexport.backends.onnx.decompositions.registry import decomposes


@decomposes("addbmm")
def addbmm(bias: Tensor, first: Tensor, second: Tensor, beta: float, alpha: float) -> Tensor:
    found = torch.bmm(first, second).sum(0, dtype=bias.dtype) * alpha
    return found + bias * beta if beta else found


@decomposes("_trilinear")
def trilinear(
    first: Tensor, second: Tensor, third: Tensor, lacks1: Sequence[int], lacks2: Sequence[int], lacks3: Sequence[int],
    summed: Sequence[int], unrolled: int,
) -> Tensor:  # fmt: skip
    """Two matrix products. Each operand lacks some of the axes of the whole product, which is never formed."""
    rank = first.dim() + len(lacks1)

    def without(axes: Sequence[int]) -> str:
        return "".join(chr(ord("a") + axis) for axis in range(rank) if axis not in axes and axis - rank not in axes)

    one, two, three, result = map(without, (lacks1, lacks2, lacks3, summed))
    between = "".join(letter for letter in without([]) if letter in one + two and letter in three + result)
    return torch.einsum(f"{between},{three}->{result}", torch.einsum(f"{one},{two}->{between}", first, second), third)


@decomposes("_cdist_forward")
def cdist(first: Tensor, second: Tensor, p: float, mode: int | None = None) -> Tensor:
    gaps = (first.unsqueeze(-2) - second.unsqueeze(-3)).abs()
    if p == 0:
        return gaps.ceil().clamp(max=1).sum(-1)
    return gaps.amax(-1) if p == math.inf else gaps.pow(p).sum(-1).pow(1 / p)


@decomposes("_cdist_backward")
def cdist_backward(grad: Tensor, first: Tensor, second: Tensor, p: float, distances: Tensor) -> Tensor:
    if any(isinstance(size, int) and size == 0 for size in (*grad.shape, first.shape[-1])):
        return torch.zeros_like(first)  # ATen does not broadcast an empty result
    return _along_gaps(grad, first.unsqueeze(-2) - second.unsqueeze(-3), p, distances.unsqueeze(-1))


def _along_gaps(grad: Tensor, gaps: Tensor, p: float, distances: Tensor) -> Tensor:
    if p == 0:
        return torch.zeros_like(gaps.sum(-2))
    if p == 1:
        slopes = torch.where(gaps.isnan(), gaps, gaps.sign())
    elif p == math.inf:
        slopes = gaps.sign() * (gaps.abs() == distances)
    else:
        slopes = torch.where((distances == 0) | (gaps == 0), 0.0, gaps.sign() * (gaps.abs() / distances).pow(p - 1))
    return (slopes * grad.unsqueeze(-1)).sum(-2)


def _pair_numbers(rows: int) -> Tensor:
    """For each two rows, their place among all pairs. A row with itself gets the place after the last."""
    column = torch.arange(rows)
    low, high = torch.minimum(column[:, None], column), torch.maximum(column[:, None], column)
    return torch.where(low == high, rows * (rows - 1) // 2, low * (2 * rows - low - 1) // 2 + high - low - 1)


@decomposes("_pdist_forward")
def pdist(x: Tensor, p: float) -> Tensor:
    pairs, numbers = x.shape[0] * (x.shape[0] - 1) // 2, _pair_numbers(x.shape[0]).flatten()
    return x.new_zeros(pairs + 1).scatter(0, numbers, cdist(x, x, p).flatten())[torch.arange(pairs)]


@decomposes("_pdist_backward")
def pdist_backward(grad: Tensor, x: Tensor, p: float, distances: Tensor) -> Tensor:
    numbers = _pair_numbers(x.shape[0])
    grad, distances = (torch.nn.functional.pad(each, (0, 1))[numbers] for each in (grad, distances))
    rows = torch.arange(x.shape[0])
    gaps = torch.where((rows[:, None] == rows).unsqueeze(2), 0.0, x.unsqueeze(1) - x)  # an infinity less itself is NaN
    return _along_gaps(grad, gaps, p, distances.unsqueeze(-1))
