"""The tensors that the table's calls take, in each dtype and with each kind of values."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

# ties: few distinct values, and zeros of both signs. extreme: infinities, or the largest integers.
# nan: NaN too, or large integers that differ only in their last bits.
KINDS = ("ordinary", "ties", "extreme", "nan")
Operand = Callable[[torch.dtype, str], Tensor]
_FLOATS = (0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-20, -30.0, 100.0, math.inf, -math.inf)
_FULL_ROW, _ONE_IN = 1, 7


def _integers(dtype: torch.dtype, kind: str) -> list[int]:
    """Never the lowest: ATen ends the process when that is divided by -1."""
    info = torch.iinfo(dtype)
    if kind == "extreme":
        large = [info.max, info.max - 1, info.min + 1, info.max // 3, 2**31, 2**32 + 1, -(2**31) - 1, 2**32 - 1]
    else:
        large = [2**53 + 1, 2**53, 2**53 + 2, -(2**53) - 1, -(2**53), 2**24 + 1, 2**24, -(2**24) - 1, 100, -101]
    return [number for number in (*large, 0, 1, -1, 2, -3, 7) if info.min <= number <= info.max]


def _pool(dtype: torch.dtype, kind: str) -> Tensor:
    if not dtype.is_floating_point:
        return torch.tensor(_integers(dtype, kind), dtype=dtype)
    return torch.tensor([math.nan, *_FLOATS[1:]] if kind == "nan" else _FLOATS, dtype=dtype)


def _values(shape: tuple[int, ...], dtype: torch.dtype, kind: str) -> Tensor:
    if dtype == torch.bool:
        return torch.rand(shape) < {"ordinary": 0.5, "ties": 0.5, "extreme": 0.9, "nan": 0.1}[kind]
    if dtype.is_complex:
        return torch.complex(_values(shape, torch.float32, kind), _values(shape, torch.float32, kind))
    if kind == "ties":
        return (torch.randn(shape) * 0.8).round().to(dtype if dtype.is_floating_point else torch.int64).to(dtype)
    if not dtype.is_floating_point:
        if kind == "ordinary":
            return torch.randint(-9 if dtype.is_signed else 0, 10, shape).to(dtype)
        pool = _pool(dtype, kind)
        return pool[torch.randint(len(pool), shape)]
    found = torch.randn(shape, dtype=dtype)
    if kind == "ordinary" or not found.numel():
        return found
    specials = torch.tensor([math.nan] if kind == "nan" else [math.inf, -math.inf], dtype=dtype)
    if found.dim() == 2 and len(found) > 3:
        found[_FULL_ROW] = specials[-1]
    flat = found.view(-1)
    places = torch.randperm(len(flat))[: len(flat) // (_ONE_IN * max(1, found.dim() - 1)) + 1]
    flat[places] = specials[torch.arange(len(places)) % len(specials)]
    return found


def tensor(*shape: int) -> Operand:
    """Edge values are scattered among ordinary ones, so that some rows and windows have none."""
    return lambda dtype, kind: _values(shape, dtype, kind)


def grid(axis: int) -> Operand:
    """A square whose edge values run along one axis, so that two such squares hold every pair."""

    def make(dtype: torch.dtype, kind: str) -> Tensor:
        side = len(_FLOATS) if dtype.is_floating_point else 16
        if kind in ("ordinary", "ties") or dtype == torch.bool or dtype.is_complex:
            return _values((side, side), dtype, kind)
        pool = _pool(dtype, kind)
        return pool[torch.arange(side) % len(pool)].unsqueeze(axis).expand(side, side).contiguous()

    return make


def changed(operand: Operand, change: Callable[[Tensor], Tensor]) -> Operand:
    return lambda dtype, kind: change(operand(dtype, kind))


def typed(operand: Operand, dtype: torch.dtype) -> Operand:
    """In this dtype, whatever the call's."""
    return lambda _, kind: operand(dtype, kind)


def tame(operand: Operand) -> Operand:
    """With ordinary values, whatever the kind."""
    return lambda dtype, _: operand(dtype, "ordinary")


def indices(high: int, *shape: int, low: int = 0) -> Operand:
    return lambda *_: torch.randint(low, high, shape)


def fixed(entries: object) -> Operand:
    return lambda *_: torch.tensor(entries)
