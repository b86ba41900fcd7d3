"""``associative_scan`` in plain operators. State-space models turn to it when they see that they are being traced."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainexport._torch import dispatch, reading

Combine = Callable[[list[Tensor], list[Tensor]], list[Tensor]]


def _prefixes(combine: Combine, items: list[Tensor]) -> list[Tensor]:
    """Along the first axis, by pairs. The graph grows with the logarithm of the length, which is pinned."""
    length = int(items[0].shape[0])
    if length < 2:
        return items
    odd = _prefixes(combine, combine([each[0:-1:2] for each in items], [each[1::2] for each in items]))
    even = [each[:1] for each in items]
    if length > 2:
        later = combine([each[: (length - 1) // 2] for each in odd], [each[2::2] for each in items])
        even = [torch.cat(pair) for pair in zip(even, later, strict=True)]
    places = torch.arange(length)
    order = places // 2 + places % 2 * ((length + 1) // 2)
    return [torch.cat(pair).index_select(0, order) for pair in zip(even, odd, strict=True)]


def _scan(
    combine_fn: Callable[..., Any], xs: Any, dim: int, reverse: bool = False, combine_mode: str = "pointwise"
) -> Any:
    def like_xs(tensors: list[Tensor]) -> Any:
        remaining = iter(tensors)
        return dispatch.map_leaves(lambda _: next(remaining), xs)

    def combine(first: list[Tensor], second: list[Tensor]) -> list[Tensor]:
        on_slices = combine_fn if combine_mode == "pointwise" else torch.vmap(combine_fn)
        return dispatch.leaves(on_slices(like_xs(first), like_xs(second)))

    items = [each.movedim(dim, 0) for each in dispatch.leaves(xs)]
    found = _prefixes(combine, [each.flip(0) for each in items] if reverse else items)
    return like_xs([(each.flip(0) if reverse else each).movedim(0, dim) for each in found])


def in_plain_operators() -> contextlib.AbstractContextManager[None]:
    return reading.replacing_associative_scan(_scan)
