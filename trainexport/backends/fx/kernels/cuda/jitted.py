"""Draws and guards as single elementwise kernels. They give what the definitions in ``ops/definitions`` do.

Such a kernel has no element index, so that is an operand. And its operands share one dtype, so beside float32 the
integers travel as their bits.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trainexport._torch import cuda_kernels
from trainexport.backends.fx.kernels import gpu_constants
from trainexport.backends.fx.passes import cuda_forms
from trainexport.execution.operators import implements
from trainexport.ops.definitions import guards, randomness

_MOST_ELEMENTS = 2**27  # the kernels address their operands in 32 bits

_DRAW = """
template <typename T> int trainexport_bits(T position, T first, T second, long long site) {
  unsigned int bits = (unsigned int)position ^ (unsigned int)first ^ (unsigned int)site * 0x9E3779B9u;
  bits = bits * 0x2C1B3C6Du + ((unsigned int)second ^ (unsigned int)site * 0x85EBCA6Bu);
  bits = (bits ^ (bits >> 16)) * 0x7FEB352Du;
  bits = (bits ^ (bits >> 15)) * 0x846CA68Bu;
  return (int)bits >> 8;
}"""
_CODE = {
    "draw": _DRAW
    + """
template <typename T> T trainexport_draw(T position, T first, T second, long long site) {
  return trainexport_bits(position, first, second, site);
}""",
    "dropout": _DRAW
    + """
template <typename T> T trainexport_dropout(T x, T position, T first, T second,
                                            long long site, long long limit, double scale) {
  int drawn = trainexport_bits(__float_as_int(position), __float_as_int(first), __float_as_int(second), site);
  return x * (drawn < limit ? (T)scale : (T)0);
}""",
    "guard": """
template <typename T> void trainexport_guard(T index, long long low, long long high, long long ignored, bool ignores,
                                             T& safe, T& valid) {
  valid = (low <= index && index < high) || (ignores && index == ignored);
  safe = valid ? index : 0;
}""",
}
_SCALARS: dict[str, dict[str, float]] = {
    "draw": {"site": 0},
    "dropout": {"site": 0, "limit": 0, "scale": 1.0},
    "guard": {"low": 0, "high": 0, "ignored": 0, "ignores": False},
}


@functools.cache
def _kernel(name: str) -> Callable[..., Any]:
    return cuda_kernels.compile_elementwise(_CODE[name], 2 if name == "guard" else 1, **_SCALARS[name])


def _hashed_operands(key: Tensor, size: Sequence[int]) -> list[Tensor]:
    """Each element's position, and the key's two words."""
    return [gpu_constants.positions(size, key.device), *key.unbind()]


def _is_in_reach(size: Sequence[int]) -> bool:
    count = math.prod(size)
    return isinstance(count, int) and 0 < count <= _MOST_ELEMENTS


def _limit(p: float) -> int:
    return round(p * 2**24) - 2**23


@implements(cuda_forms.BERNOULLI)
def bernoulli(key: Tensor, site: int, size: list[int], p: float) -> Tensor:
    if not _is_in_reach(size):
        return randomness.bernoulli(key, site, size, p)
    return _kernel("draw")(*_hashed_operands(key, size), site=site) < _limit(p)


@implements(cuda_forms.UNIFORM)
def uniform(key: Tensor, site: int, size: list[int]) -> Tensor:
    if not _is_in_reach(size):
        return randomness.uniform(key, site, size)
    return _kernel("draw")(*_hashed_operands(key, size), site=site).float().mul_(2.0**-24).add_(0.5)


@implements(cuda_forms.DROPOUT)
def dropout(tensor: Tensor, scale: float, key: Tensor, site: int, p: float) -> Tensor:
    if not _is_in_reach(tensor.shape):
        mask = randomness.bernoulli(key, site, list(tensor.shape), p)
        return torch.ops.aten.native_dropout_backward(tensor, mask, scale)
    as_floats = [each.view(torch.float32) for each in _hashed_operands(key, tensor.shape)]
    return _kernel("dropout")(tensor, *as_floats, site=site, limit=_limit(p), scale=float(scale)).to(tensor.dtype)


@implements(cuda_forms.GUARD_INDEX)
def guard_index(index: Tensor, low: int, high: int, ignore: int | None = None) -> tuple[Tensor, Tensor]:
    if not _is_in_reach(index.shape) or index.dtype not in (torch.int32, torch.int64) or not isinstance(high, int):
        return guards.guard_index(index, low, high, ignore)
    safe, valid = _kernel("guard")(index, low=low, high=high, ignored=ignore or 0, ignores=ignore is not None)
    return safe, valid.all()
