"""Operators that only move elements, as gathers and scatters."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trainexport.backends.onnx.decompositions.registry import decomposes


def _planes(x: Tensor, offset: int, first: int, second: int) -> tuple[Tensor, Tensor]:
    """The tensor with those two axes last, and the places of the diagonal once they are flattened."""
    planes = x.movedim((first, second), (-2, -1))
    (rows, columns), down, right = planes.shape[-2:], max(-offset, 0), max(offset, 0)
    length = torch.sym_max(torch.sym_min(rows - down, columns - right), 0)
    return planes, torch.arange(length) * (columns + 1) + (down * columns + right)


@decomposes("diagonal")
def diagonal(x: Tensor, offset: int, first: int, second: int) -> Tensor:
    """torch's exporter multiplies by a mask, which spreads NaN and infinities."""
    planes, places = _planes(x, offset, first, second)
    return planes.flatten(-2).index_select(-1, places)


@decomposes("diagonal_scatter")
def diagonal_scatter(x: Tensor, source: Tensor, offset: int, first: int, second: int) -> Tensor:
    planes, places = _planes(x, offset, first, second)
    written = planes.flatten(-2).scatter(-1, places.expand(source.shape), source.to(x.dtype))
    return written.reshape(planes.shape).movedim((-2, -1), (first, second))


decomposes("diagonal_backward")(lambda grad, shape, *place: diagonal_scatter(grad.new_zeros(shape), grad, *place))
decomposes("trace")(lambda x: diagonal(x, 0, 0, 1).sum())


def _windows(count: int, size: int, step: int) -> Tensor:
    return torch.arange(count).unsqueeze(1) * step + torch.arange(size)


@decomposes("unfold")
def unfold(x: Tensor, axis: int, size: int, step: int) -> Tensor:
    if not x.dim():
        return x.expand(size)
    axis %= x.dim()
    places = _windows((x.shape[axis] - size) // step + 1, size, step)
    return torch.ops.aten.index(x, [*[None] * axis, places]).movedim(axis + 1, -1)


@decomposes("unfold_backward")
def unfold_backward(grad: Tensor, shape: Sequence[int], axis: int, size: int, step: int) -> Tensor:
    if not shape:
        return grad.sum()
    axis %= len(shape)
    places = [*[None] * axis, _windows(grad.shape[axis], size, step)]
    return torch.ops.aten.index_put(grad.new_zeros(shape), places, grad.movedim(-1, axis + 1), True)


def _padding_sources(length: int, before: int, after: int, *, reflects: bool) -> Tensor:
    """For each place of the padded axis, the place that it is a copy of."""
    places = torch.arange(length + before + after) - before
    return length - 1 - (length - 1 - places.abs()).abs() if reflects else places.clamp(0, length - 1)


def _pad(x: Tensor, padding: Sequence[int], *, reflects: bool) -> Tensor:
    for number in range(len(padding) // 2):
        axis, ends = -1 - number, padding[2 * number : 2 * number + 2]
        x = x.index_select(axis, _padding_sources(x.shape[axis], *ends, reflects=reflects))
    return x


def _pad_backward(grad: Tensor, x: Tensor, padding: Sequence[int], *, reflects: bool) -> Tensor:
    for number in range(len(padding) // 2):
        axis, ends, shape = -1 - number, padding[2 * number : 2 * number + 2], list(grad.shape)
        shape[axis] = x.shape[axis]
        grad = grad.new_zeros(shape).index_add(axis, _padding_sources(x.shape[axis], *ends, reflects=reflects), grad)
    return grad


for _kind in ("reflection", "replication"):
    for _name in (f"{_kind}_pad{count}d" for count in (1, 2, 3)):
        decomposes(_name)(functools.partial(_pad, reflects=_kind == "reflection"))
        decomposes(f"{_name}_backward")(functools.partial(_pad_backward, reflects=_kind == "reflection"))


@decomposes("roll")
def roll(x: Tensor, shifts: Sequence[int], axes: Sequence[int]) -> Tensor:
    if not axes:
        return roll(x.flatten(), shifts, [0]).reshape(x.shape)
    for shift, axis in zip(shifts, axes, strict=True):
        x = x.index_select(axis, (torch.arange(x.shape[axis]) - shift) % x.shape[axis])
    return x


def _numbered(mask: Tensor, otherwise: int) -> Tensor:
    """For each element that the mask selects, how many it selects before that one."""
    return torch.where(mask, mask.flatten().cumsum(0).reshape(mask.shape) - 1, otherwise)


@decomposes("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    values = torch.cat([source.flatten(), source.new_zeros(1)])
    return torch.where(mask, values.index_select(0, _numbered(mask, 0).flatten()).reshape(x.shape), x)


@decomposes("masked_scatter_backward")
def masked_scatter_backward(grad: Tensor, mask: Tensor, shape: Sequence[int]) -> Tensor:
    count = math.prod(shape)
    places = _numbered(mask.expand(grad.shape), count).flatten()
    return grad.new_zeros(count + 1).index_add(0, places, grad.flatten()).narrow(0, 0, count).reshape(shape)


@decomposes("put")
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    return x.flatten().index_put([index.flatten()], source.flatten(), accumulate).reshape(x.shape)


@decomposes("index_reduce")
def index_reduce(x: Tensor, axis: int, index: Tensor, source: Tensor, kind: str, with_self: bool) -> Tensor:
    rows, source = torch.atleast_1d(x).movedim(axis, -1), torch.atleast_1d(source).movedim(axis, -1)
    found = rows.scatter_reduce(-1, index.long().expand(source.shape), source, kind, include_self=with_self)
    return found.movedim(-1, axis).reshape(x.shape)


@decomposes("index_add")
def index_add_to_scalar(x: Tensor, axis: int, index: Tensor, source: Tensor, alpha: float) -> Tensor:
    """A tensor with axes has a rule."""
    return x + source.sum() * alpha
