"""How operators that a stored graph may not hold are written in those that it may."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainexport._torch import dispatch, traced_operators, tracing
from trainexport.capture import canonical
from trainexport.capture.mends import pooling, shape_rules
from trainexport.capture.mends.distributions import require
from trainexport.errors import BuildError
from trainexport.ops import is_storable

aten = torch.ops.aten


def _memory_order(tensor: Tensor) -> list[int]:
    order = list(tensor.dim_order())
    if not tensor.permute(order).is_contiguous():
        raise BuildError("as_strided reads memory outside the tensor that it is given. Call .contiguous() first.")
    return order


def _positions(tensor: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None) -> Tensor:
    """Where each element of the strided view lies in the tensor's memory."""
    start: Any = 0 if offset is None else offset - tensor.storage_offset()
    index = torch.full((), start)
    for length, step in zip(size, stride, strict=True):
        index = index.unsqueeze(-1) + torch.arange(length) * step
    return torch.atleast_1d(index)


def _as_strided(tensor: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None) -> Tensor:
    """A gather: strides mean nothing on another device."""
    return tensor.permute(_memory_order(tensor)).reshape(-1)[_positions(tensor, size, stride, offset)].reshape(size)


def _as_strided_scatter(
    tensor: Tensor, source: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> Tensor:
    order = _memory_order(tensor)
    dense = tensor.permute(order)
    written = dense.reshape(-1).index_put((_positions(tensor, size, stride, offset),), source)
    return written.reshape(dense.shape).permute([order.index(axis) for axis in range(len(order))])


def _linalg_check_errors(info: Tensor, name: str, *, is_matrix: bool) -> None:
    require(info == 0, f"{name} failed: a matrix is singular or not positive definite")


def _cholesky(matrix: Tensor, upper: bool = False) -> Tensor:
    factor, info = torch.linalg.cholesky_ex(matrix, upper=upper)
    _linalg_check_errors(info, "cholesky", is_matrix=True)
    return factor


def _ormqr(reflectors: Tensor, tau: Tensor, other: Tensor, left: bool = True, transpose: bool = False) -> Tensor:
    rows, columns = reflectors.shape[-2:]
    square = torch.nn.functional.pad(reflectors, (0, rows - columns))
    orthogonal = torch.linalg.householder_product(square, tau)
    orthogonal = orthogonal.mH if transpose else orthogonal
    return orthogonal @ other if left else other @ orthogonal


def _triangular_solve(
    sides: Tensor, matrix: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    applied = matrix.mT if transpose else matrix
    found = torch.linalg.solve_triangular(applied, sides, upper=upper != transpose, unitriangular=unitriangular)
    return found, matrix.expand(*found.shape[:-2], -1, -1).clone()


def _lu(matrix: Tensor, *, pivot: bool = True) -> tuple[Tensor, ...]:
    factors, swaps, _ = torch.linalg.lu_factor_ex(matrix, pivot=pivot)
    return tuple(torch.lu_unpack(factors, swaps, unpack_pivots=pivot))


def _unique(tensor: Tensor, sorted: bool = True, return_inverse: bool = False) -> tuple[Tensor, ...]:
    return tuple(aten._unique2(tensor, True, return_inverse)[:2])


_OWN: tracing.Decompositions = {
    aten.triangular_solve.default: _triangular_solve,
    aten.linalg_lu.default: _lu,
    traced_operators.older_unique: _unique,
    aten.ormqr.default: _ormqr,
    aten.fractional_max_pool2d.default: pooling.fractional_max_pool,
    aten.fractional_max_pool3d.default: pooling.fractional_max_pool,
    aten.fractional_max_pool2d_backward.default: pooling.fractional_max_pool_backward,
    aten.fractional_max_pool3d_backward.default: pooling.fractional_max_pool_backward,
    aten.as_strided.default: _as_strided,
    aten.as_strided_scatter.default: _as_strided_scatter,
    traced_operators.check_linalg_errors: _linalg_check_errors,
}


if hasattr(aten, "cholesky"):  # torch 2.14 has removed it
    _OWN[aten.cholesky.default] = _cholesky


@functools.cache
def table() -> tracing.Decompositions:
    """The decompositions for a trace: ours, and torch's for each operator that we can neither store nor respell."""

    shape_rules.install()

    def is_foreign(overload: dispatch.Overload) -> bool:
        name = str(overload)
        kept = is_storable(name) or canonical.handles(name) or dispatch.is_mutable(overload)
        return name.startswith("aten.") and not kept and not dispatch.is_random(overload)

    stock = tracing.all_decompositions()
    return {op: function for op, function in stock.items() if is_foreign(op)} | _OWN
