"""Distributions, in plain operators over the two kinds of draw that a graph can make."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from trainexport._torch import dispatch
from trainexport.execution.custom_ops import ops

Lengths = Sequence[int]
_BITS = 24  # of one uniform draw
_NARROW = 2**32  # up to this many integers, 48 random bits choose evenly among them
_GAMMA_TRIES = 8


def require(passed: Tensor, problem: str) -> None:
    """Raises in eager PyTorch, and becomes a guard in a trace."""
    torch.ops.aten._assert_async.msg(passed.all(), problem)


def neighbours(number: float, dtype: torch.dtype) -> tuple[float, float, float]:
    """The dtype's nearest value to the number, between the next one below it and the next one above it."""
    with dispatch.outside_modes():
        nearest = torch.tensor(number, dtype=dtype, device="cpu")
        below, above = (nearest.nextafter(nearest.new_tensor(end)) for end in (-math.inf, math.inf))
        return below.item(), nearest.item(), above.item()


class Sampler:
    """``next_site`` numbers the draws. A real number is drawn for a dtype, but is not yet rounded to 16 bits."""

    def __init__(self, key: Tensor, next_site: Callable[[], int]) -> None:
        self._key, self._next_site = key, next_site

    def mask(self, size: Lengths, p: float) -> Tensor:
        return ops.bernoulli(self._key, self._next_site(), list(size), float(p))

    def fraction(self, size: Lengths, dtype: torch.dtype = torch.float32) -> Tensor:
        """From ``[0, 1)``, with 48 random bits for float64 and 24 for any other dtype."""
        first: Tensor = ops.uniform(self._key, self._next_site(), list(size))
        if dtype != torch.float64:
            return first
        return first.double() + self.fraction(size).double() * 2.0**-_BITS

    def uniform(self, size: Lengths, dtype: torch.dtype, low: float, high: float) -> Tensor:
        """As in torch, a draw that would round to ``high`` becomes ``low``."""
        drawn = self.fraction(size, dtype)
        if (low, high) != (0, 1):
            drawn = drawn * (high - low) + low
        elif drawn.dtype == dtype:
            return drawn
        # The comparison comes before the rounding, which a compiler may put off until the result is stored.
        below, nearest, _ = neighbours(high, dtype)
        rounds_to_high = nearest if drawn.dtype == dtype else (below + nearest) / 2
        return drawn.masked_fill(drawn >= rounds_to_high, low)

    def exponential(self, size: Lengths, dtype: torch.dtype = torch.float32) -> Tensor:
        """With rate 1, and never 0."""
        smallest = 2.0 ** -(2 * _BITS + 1 if dtype == torch.float64 else _BITS + 1)
        return -torch.log1p(-self.fraction(size, dtype).clamp(min=smallest))

    def normal(self, size: Lengths, dtype: torch.dtype) -> Tensor:
        return (2 * self.exponential(size, dtype)).sqrt() * (2 * math.pi * self.fraction(size, dtype)).cos()

    def cauchy(self, size: Lengths, dtype: torch.dtype) -> Tensor:
        angle = math.pi * (self.fraction(size, torch.float64) - 0.5 + 2.0 ** -(2 * _BITS + 1))
        return (angle.sin() / angle.cos()).to(torch.promote_types(dtype, torch.float32))

    def gamma(self, shape: Tensor) -> Tensor:
        """In float64, by Marsaglia and Tsang's method. Each try passes 19 times in 20, and all are made at once."""
        shape = shape.double()
        centre, size = torch.where(shape < 1, shape + 1, shape) - 1 / 3, (_GAMMA_TRIES, *shape.shape)
        noise = self.normal(size, torch.float64)
        cube = (1 + noise / (9 * centre).sqrt()) ** 3
        bound = noise * noise / 2 + centre * (1 - cube + cube.log())
        first = ((cube > 0) & (-self.exponential(size, torch.float64) < bound)).int().argmax(0, keepdim=True)
        drawn = centre * cube.abs().gather(0, first).squeeze(0)
        return torch.where(shape < 1, drawn * (-self.exponential(shape.shape, torch.float64) / shape).exp(), drawn)

    def integers(self, size: Lengths, low: int, high: int | Tensor) -> Tensor:
        """int64 from ``[low, high)``."""
        fraction, count = self.fraction(size, torch.float64), high - low
        if not isinstance(count, int) or count <= _NARROW:
            return (fraction * count).long() + low
        half = (fraction * (count / 2)).long()  # the whole might not fit in int64
        coarse = half + low + half
        # Flipping the low bits fills the gaps between coarse values, and keeps an even spread even.
        fine = coarse ^ (self.fraction(size) * 2.0**_BITS).long()
        return torch.where((fine >= low) & (fine <= high - 1), fine, coarse)

    def distinct_classes(self, weights: Tensor, count: int) -> Tensor:
        """The largest of weight / exponential is a draw in proportion to the weights."""
        return (weights / self.exponential(weights.shape, weights.dtype)).topk(count).indices

    def classes(self, weights: Tensor, count: int) -> Tensor:
        """With replacement. The running totals are integers, so a class of weight 0 covers exactly nothing."""
        weights = weights.double()
        totals = (weights / weights.sum(-1, keepdim=True) * 2.0**52).long().cumsum(-1)
        points = (self.fraction((*weights.shape[:-1], count), torch.float64) * totals[..., -1:]).long()
        return torch.searchsorted(totals, points, right=True).clamp(max=totals.shape[-1] - 1)
