"""Read-only tensors on a GPU that take no launch, as each is a view of a longer one that is kept."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

_NUMBERS_AT_ONCE = 4096


# These two are never freed, as a CUDA graph may have captured them. Their lengths are powers of two.
@functools.cache
def _counting(length: int, device: torch.device) -> Tensor:
    return torch.arange(length, dtype=torch.int32, device=device)


@functools.cache
def _zeros(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(length, dtype=dtype, device=device)


@functools.lru_cache(maxsize=64)
def _numbers_from(first: int, device: torch.device) -> Tensor:
    return torch.arange(first, first + _NUMBERS_AT_ONCE, device=device).float()


def positions(shape: Sequence[int], device: torch.device) -> Tensor:
    """Each element's position in row-major order, as int32."""
    count = math.prod(shape)
    return _counting(1 << (count - 1).bit_length(), device).narrow(0, 0, count).view(shape)


def zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    count = math.prod(shape)
    return _zeros(1 << (count - 1).bit_length(), dtype, device).narrow(0, 0, count).view(shape)


def number(value: int, device: torch.device) -> Tensor:
    """A float32 scalar, for a count that goes up in small steps."""
    place = value % _NUMBERS_AT_ONCE
    return _numbers_from(value - place, device).select(0, place)
