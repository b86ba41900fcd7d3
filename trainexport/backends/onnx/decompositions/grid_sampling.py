"""``grid_sample`` in two or three dimensions, and its gradients, in gathers and scatters."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainexport.backends.onnx.decompositions.registry import decomposes

_LINEAR, _NEAREST, _BICUBIC = 0, 1, 2
_ZEROS, _BORDER, _REFLECTION = 0, 1, 2
_CUBIC = -0.75


class Tap(NamedTuple):
    """One of the places along an axis that each sample reads, with its weight and that weight's derivative."""

    at: Tensor
    inside: Tensor
    weight: Tensor
    slope: Tensor


def _padded(place: Tensor, length: int, padding: int, corners: bool) -> tuple[Tensor, Tensor]:
    """The place that the padding moves a place to, and the derivative of that move."""
    slope = torch.ones_like(place)
    if padding == _REFLECTION:
        start, span = (0.0, place.new_full((), length - 1)) if corners else (-0.5, place.new_full((), length))
        turns, rest = ((place - start).abs() / span).floor(), (place - start).abs().fmod(span)
        is_back = turns % 2 == 1
        slope = torch.where(is_back == (place < start), slope, -slope)
        place = torch.where(span == 0, 0.0, torch.where(is_back, span - rest, rest) + start)
    if padding == _ZEROS:
        return place, slope
    return place.clamp(0, length - 1), torch.where((place > 0) & (place < length - 1), slope, 0.0)


def _taps(coordinate: Tensor, length: int, mode: int, padding: int, corners: bool) -> list[Tap]:
    """``coordinate`` runs from -1 to 1 over the axis."""
    stretch = coordinate.new_full((), length - 1 if corners else length) / 2
    place = (coordinate + 1) * stretch - (0.0 if corners else 0.5)

    def tap(at: Tensor, weight: Tensor, slope: Tensor) -> Tap:
        inside = (at >= 0) & (at < length)
        return Tap(torch.where(inside, at, 0.0).long(), inside, weight, slope * stretch)

    if mode == _BICUBIC:  # it pads each tap, and the others pad the place
        found = []
        for offset in (-1, 0, 1, 2):
            gap = (place - place.floor() - offset).abs()
            if offset in (0, 1):
                weight, slope = (
                    ((_CUBIC + 2) * gap - (_CUBIC + 3)) * gap * gap + 1,
                    (3 * (_CUBIC + 2) * gap - 2 * (_CUBIC + 3)) * gap,
                )
            else:
                weight, slope = (((gap - 5) * gap + 8) * gap - 4) * _CUBIC, ((3 * gap - 10) * gap + 8) * _CUBIC
            at, _ = _padded(place.floor() + offset, length, padding, corners)
            found.append(tap(at, weight, slope if offset <= 0 else -slope))
        return found
    place, slope = _padded(place, length, padding, corners)
    if mode == _NEAREST:
        return [tap(place.round(), torch.ones_like(place), torch.zeros_like(place))]
    below = place.floor()
    return [tap(below, 1 - (place - below), -slope), tap(below + 1, place - below, slope)]


def _corners(x: Tensor, grid: Tensor, *options: Any) -> Iterator[tuple[Tensor, Tensor, Sequence[Tap]]]:
    """For each choice of a tap on every axis: its places in the flat image, whether they exist, and those taps."""
    points, lengths = grid.flatten(1, -2).unsqueeze(1), x.shape[2:]
    axes = [_taps(points[..., -1 - axis], length, *options) for axis, length in enumerate(lengths)]
    for taps in itertools.product(*axes):
        at = taps[0].at
        for tap, length in zip(taps[1:], lengths[1:], strict=True):
            at = at * length + tap.at
        yield at.expand(-1, x.shape[1], -1), functools.reduce(torch.logical_and, [tap.inside for tap in taps]), taps


def _product(factors: Iterable[Tensor]) -> Tensor:
    return functools.reduce(torch.mul, factors)


@decomposes("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(x: Tensor, grid: Tensor, *options: Any) -> Tensor:
    terms = [
        torch.where(inside, x.flatten(2).gather(2, at), 0.0) * _product(tap.weight for tap in taps)
        for at, inside, taps in _corners(x, grid, *options)
    ]
    return functools.reduce(torch.add, terms).reshape(*x.shape[:2], *grid.shape[1:-1])


@decomposes("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sample_backward(
    grad: Tensor, x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool, wanted: Sequence[bool]
) -> tuple[Tensor, Tensor]:
    grad, flat = grad.flatten(2), x.flatten(2)
    of_image, of_axes = torch.zeros_like(flat), [torch.zeros_like(grad[:, :1])] * grid.shape[-1]
    for at, inside, taps in _corners(x, grid, mode, padding, corners):
        of_image = of_image.scatter_add(2, at, torch.where(inside, grad * _product(tap.weight for tap in taps), 0.0))
        along = (torch.where(inside, flat.gather(2, at), 0.0) * grad).sum(1, keepdim=True)
        for axis in range(len(taps) if mode != _NEAREST else 0):
            slope = _product(tap.slope if number == axis else tap.weight for number, tap in enumerate(taps))
            of_axes[axis] = of_axes[axis] + along * slope
    return of_image.reshape(x.shape), torch.stack(of_axes[::-1], -1).reshape(grid.shape)
