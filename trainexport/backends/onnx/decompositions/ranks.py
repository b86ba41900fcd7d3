"""Order statistics, searches and counts."""

from collections.abc import Callable

import torch
from torch import Tensor

from trainexport.backends.onnx import loops
from trainexport.backends.onnx.decompositions.registry import decomposes


def _ranked(x: Tensor, axis: int, keep: bool, choose: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """A value and its index. From the values in rising order along the last axis, ``choose`` gives its rank."""
    rows = torch.atleast_1d(x).movedim(axis, -1)
    values, order = rows.sort(stable=True, dim=-1)
    rank = choose(values).expand(*rows.shape[:-1], 1)
    found = [each.gather(-1, rank).movedim(-1, axis) for each in (values, order)]
    return [each if keep and x.dim() else each.squeeze(axis) for each in found]


@decomposes("kthvalue")
def kthvalue(x: Tensor, k: int, axis: int, keep: bool) -> list[Tensor]:
    return _ranked(x, axis, keep, lambda values: torch.full((), k - 1))


def _middle_of_numbers(values: Tensor) -> Tensor:
    """NaN is sorted last."""
    return ((~values.isnan()).sum(-1, keepdim=True) - 1).clamp(min=0) // 2


def _middle_or_first_nan(values: Tensor) -> Tensor:
    numbers = (~values.isnan()).sum(-1, keepdim=True)
    return torch.where(numbers < values.shape[-1], numbers, (numbers - 1) // 2)


def _most_frequent(values: Tensor) -> Tensor:
    """The last of the first longest run."""
    places = torch.arange(values.shape[-1])
    is_start = (values != values.index_select(-1, (places - 1).clamp(min=0))) | (places == 0)
    return (places - torch.where(is_start, places, 0).cummax(-1).values).argmax(-1, keepdim=True)


decomposes("median.dim")(lambda x, axis, keep: _ranked(x, axis, keep, _middle_or_first_nan))
decomposes("median.default")(lambda x: _ranked(x.flatten(), 0, False, _middle_or_first_nan)[0])
decomposes("nanmedian.dim")(lambda x, axis, keep: _ranked(x, axis, keep, _middle_of_numbers))
decomposes("nanmedian.default")(lambda x: _ranked(x.flatten(), 0, False, _middle_of_numbers)[0])
decomposes("mode")(lambda x, axis, keep: _ranked(x, axis, keep, _most_frequent))


@decomposes("searchsorted.Tensor")
def searchsorted(
    edges: Tensor, points: Tensor, narrow: bool, right: bool, side: str | None, sorter: Tensor | None
) -> Tensor:
    """A binary search, in as many rounds as the edges need. If their number varies, in enough for any."""
    edges = edges if sorter is None else edges.gather(-1, sorter)
    count, rows = edges.shape[-1], points.flatten() if edges.dim() == 1 else points

    def step(before: loops.Tensors, now: loops.Tensors) -> tuple[loops.Tensors, loops.Tensors]:
        further = before[0] + now[0]
        edge = edges.gather(-1, further.clamp(max=count) - 1)
        is_past = ~(edge > rows) if right or side == "right" else ~(edge >= rows)
        return [torch.where(is_past & (further <= count), further, before[0])], []

    strides = 1 << torch.arange(count.bit_length() if isinstance(count, int) else 31)
    (found,), _ = loops.scan(step, [torch.zeros_like(rows, dtype=torch.int64)], [strides], reverse=True)
    return found.reshape(points.shape)


decomposes("searchsorted.Scalar")(lambda edges, point, *options: searchsorted(edges, torch.full((), point), *options))
decomposes("bucketize.Tensor")(lambda x, edges, narrow, right: searchsorted(edges, x, narrow, right, None, None))


@decomposes("histc")
def histc(x: Tensor, bins: int, low: float, high: float) -> Tensor:
    values = x.flatten()
    least, most = (values.amin(), values.amax()) if low == high else (x.new_full((), low), x.new_full((), high))
    margin = (least == most).to(x.dtype)
    least, most = least - margin, most + margin
    inside = (values >= least) & (values <= most)
    places = torch.where(inside, (values - least) * bins / (most - least), 0.0).long().clamp(max=bins - 1)
    return x.new_zeros(bins).index_add(0, places, inside.to(x.dtype))
