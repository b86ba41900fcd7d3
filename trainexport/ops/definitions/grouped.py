"""Matrix products in which each group of rows has a matrix of its own, as in a mixture of experts.

A group ends before its entry in ``ends``, and starts where the one before it ends. Later rows are in no group.
"""

import torch
from torch import Tensor


def _groups(rows: Tensor, ends: Tensor) -> list[Tensor]:
    """Each group's rows, and last those that are in none."""
    return list(rows.tensor_split(ends.tolist()))


def grouped_product(ends: Tensor, rows: Tensor, matrices: Tensor) -> Tensor:
    """``[rows, inner]`` by ``[groups, inner, columns]``. A row that is in no group gives zeros."""
    *groups, rest = _groups(rows, ends)
    products = [group @ matrix for group, matrix in zip(groups, matrices, strict=True)]
    return torch.cat([*products, rest.new_zeros(rest.shape[0], matrices.shape[2])])


def grouped_outer_product(ends: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """For each group, ``left.T @ right`` over its rows. This is the gradient of the matrices."""
    found = left.new_empty(ends.shape[0], left.shape[1], right.shape[1])
    for result, first, second in zip(found, _groups(left, ends), _groups(right, ends), strict=False):
        torch.mm(first.t(), second, out=result)
    return found
