"""Guards: a bad index is made harmless and reported, and every write to state waits on the report."""

import torch
from torch import Tensor


def guard_index(index: Tensor, low: int, high: int, ignore: int | None = None) -> tuple[Tensor, Tensor]:
    """The index with 0 in place of entries outside ``[low, high)``, and whether it had none."""
    valid = (index >= low) & (index < high)
    if ignore is not None:
        valid = valid | (index == ignore)
    return index * valid.to(index.dtype), valid.all()


def first_fault(passed: list[Tensor]) -> Tensor:
    """The number of the first guard that did not pass, counting from 1, or 0 if all did."""
    fault = (~passed[-1]).to(torch.int64) * len(passed)
    for number in range(len(passed) - 1, 0, -1):
        fault = fault.masked_fill(~passed[number - 1], number)
    return fault


def commit(when: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """The next value of a piece of state."""
    return torch.where(when, new, old)
