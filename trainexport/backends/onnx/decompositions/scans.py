"""Running products and extremes along an axis, and whole products."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trainexport.backends.onnx import loops
from trainexport.backends.onnx.decompositions.registry import decomposes


def _running(step: loops.Step, start: Sequence[Tensor], sequences: Sequence[Tensor]) -> Sequence[Tensor]:
    return loops.scan(step, start, sequences)[1]


def _as_sequence(x: Tensor, axis: int) -> Tensor:
    """The axis first, and all others as one."""
    moved = torch.atleast_1d(x).movedim(axis, 0)
    return moved.reshape(moved.shape[0], math.prod(moved.shape[1:]))


def _like(sequence: Tensor, x: Tensor, axis: int) -> Tensor:
    return sequence.reshape(torch.atleast_1d(x).movedim(axis, 0).shape).movedim(0, axis).reshape(x.shape)


@decomposes("cumprod")
def cumprod(x: Tensor, axis: int, dtype: torch.dtype | None) -> Tensor:
    """torch multiplies float32 in float64."""
    factors = _as_sequence(x.to(dtype or x.dtype), axis)
    factors = factors.double() if factors.is_floating_point() else factors.long()

    def step(before: loops.Tensors, now: loops.Tensors) -> tuple[loops.Tensors, loops.Tensors]:
        after = [before[0] * now[0]]
        return after, after

    return _like(_running(step, [torch.ones_like(factors[0])], [factors])[0], x, axis)


@decomposes("logcumsumexp")
def logcumsumexp(x: Tensor, axis: int) -> Tensor:
    """torch's exporter subtracts one maximum from all terms, so early ones underflow."""
    terms = _as_sequence(x, axis).double()

    def step(before: loops.Tensors, now: loops.Tensors) -> tuple[loops.Tensors, loops.Tensors]:
        after = [torch.logaddexp(before[0], now[0])]
        return after, after

    return _like(_running(step, [torch.full_like(terms[0], -math.inf)], [terms])[0], x, axis)


def _running_extreme(x: Tensor, axis: int, *, largest: bool) -> list[Tensor]:
    """Of equal values, and of NaN, the latest counts."""
    values = _as_sequence(x, axis)

    def step(before: loops.Tensors, now: loops.Tensors) -> tuple[loops.Tensors, loops.Tensors]:
        wins = (now[0] >= before[0] if largest else now[0] <= before[0]) | now[0].isnan()
        after = [torch.where(wins, new, old) for new, old in zip(now, before, strict=True)]
        return after, after

    start = [values[0], torch.zeros_like(values[0], dtype=torch.int64)]
    return [_like(each, x, axis) for each in _running(step, start, [values, torch.arange(values.shape[0])[:, None]])]


decomposes("cummax")(lambda x, axis: _running_extreme(x, axis, largest=True))
decomposes("cummin")(lambda x, axis: _running_extreme(x, axis, largest=False))


@decomposes("prod.dim_int")
def integer_product(x: Tensor, axis: int, keep: bool, dtype: torch.dtype | None) -> Tensor:
    """One factor at a time, as ONNX Runtime multiplies integers in float64. Floats have a rule."""
    factors = _as_sequence(x.to(dtype or x.dtype), axis).long()
    ones = factors.new_ones(1, factors.shape[1])  # a loop must have a step
    (found,), _ = loops.scan(lambda before, now: ([before[0] * now[0]], []), [ones[0]], [torch.cat([ones, factors])])
    found = found.reshape(torch.atleast_1d(x).movedim(axis, 0).shape[1:])
    return found.unsqueeze(axis) if keep and x.dim() else found


decomposes("prod.default")(lambda x, dtype: integer_product(x.flatten(), 0, False, dtype))
