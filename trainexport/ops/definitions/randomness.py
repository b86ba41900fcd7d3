"""Random draws as a hash of the seed, the step counter, the draw's place in the graph and the element's index.

The arithmetic is on int32 and wraps around. The mixing rounds use the constants of Chris Wellons's
public-domain ``lowbias32`` hash.
"""

import torch
from torch import Tensor


def _int32(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31


def _mix(bits: Tensor) -> Tensor:
    """Makes each of the high bits depend on every bit."""
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * 0x7FEB352D
    return (bits ^ ((bits >> 15) & 0x1FFFF)) * _int32(0x846CA68B)


def random_key(seed: Tensor, counter: Tensor) -> Tensor:
    """Two int32 words that determine all of one step's draws."""
    key = torch.arange(1, 3, dtype=torch.int32, device=seed.device) * 0x3C6EF372
    for word in (seed, seed >> 32, counter, counter >> 32):
        key = _mix(key ^ word.to(torch.int32))
    return key ^ ((key >> 16) & 0xFFFF)


def _draw(key: Tensor, site: int, size: list[int]) -> Tensor:
    """Integers spread evenly over ``[-2**23, 2**23)``."""
    count = 1
    for length in size:
        count = count * length
    first, second = key[0] ^ _int32(site * 0x9E3779B9), key[1] ^ _int32(site * 0x85EBCA6B)
    index = torch.arange(count, dtype=torch.int32, device=key.device)
    return (_mix((index ^ first) * 0x2C1B3C6D + second) >> 8).reshape(size)


def uniform(key: Tensor, site: int, size: list[int]) -> Tensor:
    """float32 draws from ``[0, 1)``."""
    return (_draw(key, site, size) + 2**23).to(torch.float32) * 2.0**-24


def bernoulli(key: Tensor, site: int, size: list[int], p: float) -> Tensor:
    """Booleans, each true with probability ``p``."""
    return _draw(key, site, size) < round(p * 2**24) - 2**23
