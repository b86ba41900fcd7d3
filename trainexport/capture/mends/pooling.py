"""Max pooling over windows at any places, in gathers. Fractional max pooling is stored in this form."""

from collections.abc import Sequence

import torch
from torch import Tensor


def window_maxima(x: Tensor, windows: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The maxima, and their places in the flat planes. As in torch, the last NaN wins, or else the first maximum.

    For each of the last axes, ``windows`` has the places that each output covers: ``[..., outputs, taps]``.
    """
    count = len(windows)
    places = windows[0]
    for own, length in zip(windows[1:], x.shape[x.dim() - count + 1 :], strict=True):
        both = places[..., :, None, :, None] * length + own[..., None, :, None, :]
        places = both.flatten(-4, -3).flatten(-2)
    planes = x.flatten(-count)
    places = places.expand(*planes.shape[:-1], *places.shape[-2:])
    values = planes.gather(-1, places.flatten(-2)).unflatten(-1, places.shape[-2:])
    first_top = torch.where(values == values.amax(-1, keepdim=True), places, planes.shape[-1]).amin(-1)
    last_nan = torch.where(values.isnan(), places, -1).amax(-1)
    found, shape = torch.where(last_nan >= 0, last_nan, first_top), [each.shape[-2] for each in windows]
    return planes.gather(-1, found).unflatten(-1, shape), found.unflatten(-1, shape)


def fractional_max_pool(
    x: Tensor, kernel: Sequence[int], lengths: Sequence[int], samples: Tensor
) -> tuple[Tensor, Tensor]:
    """Each plane has a sample for each axis, which shifts its windows. In two dimensions the width's comes first."""
    count, windows = len(kernel), []
    samples = samples[: x.shape[0]] if x.dim() == count + 2 else samples[0]
    for axis, (before, size, after) in enumerate(zip(x.shape[-count:], kernel, lengths, strict=True)):
        shift, numbers = samples[..., 1 - axis if count == 2 else axis].unsqueeze(-1), torch.arange(after)
        stride = samples.new_full((), before - size) / torch.sym_max(after - 1, 1)
        starts = ((numbers + shift) * stride).long() - (shift * stride).long()
        windows.append(torch.where(numbers == after - 1, before - size, starts).unsqueeze(-1) + torch.arange(size))
    return window_maxima(x, windows)


def fractional_max_pool_backward(
    grad: Tensor, x: Tensor, kernel: Sequence[int], lengths: Sequence[int], places: Tensor
) -> Tensor:
    first = -len(kernel)
    return (
        torch.zeros_like(x).flatten(first).scatter_add(-1, places.flatten(first), grad.flatten(first)).reshape(x.shape)
    )
