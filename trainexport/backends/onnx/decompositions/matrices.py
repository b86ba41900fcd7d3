"""Linear systems, inverses, determinants and Cholesky factors, by elimination, one column at a time."""

import torch
from torch import Tensor

from trainexport.backends.onnx import loops
from trainexport.backends.onnx.decompositions.registry import decomposes

Tensors = loops.Tensors


def _line(matrix: Tensor, axis: int, number: Tensor) -> Tensor:
    """One row or column, which keeps its axis."""
    return matrix.index_select(axis, number.reshape(1))


def _first_failure(failed: Tensor) -> Tensor:
    """As LAPACK reports it: the place along the last axis, counted from 1, or 0 if there is none."""
    return torch.where(failed.any(-1), failed.int().argmax(-1) + 1, 0).int()


def _swap(count: int, first: Tensor, second: Tensor) -> Tensor:
    """The order of ``count`` places in which these two have changed places."""
    places = torch.arange(count)
    return torch.where(places == first, second, torch.where(places == second, first, places))


@decomposes("linalg_solve_triangular")
def solve_triangular(matrix: Tensor, sides: Tensor, upper: bool, left: bool = True, unit: bool = False) -> Tensor:
    if not left:
        return solve_triangular(matrix.mT, sides.mT, not upper, True, unit).mT
    rows = torch.arange(matrix.shape[-1]).unsqueeze(1)

    def step(before: Tensors, now: Tensors) -> tuple[Tensors, Tensors]:
        column, solved = _line(matrix, -1, now[0]), _line(before[0], -2, now[0])
        solved = solved if unit else solved / _line(column, -2, now[0])
        others = torch.where(rows < now[0] if upper else rows > now[0], before[0] - column * solved, before[0])
        return [torch.where(rows == now[0], solved, others)], []

    batch = torch.broadcast_shapes(matrix.shape[:-2], sides.shape[:-2])
    return loops.scan(step, [sides.expand(*batch, *sides.shape[-2:])], [rows.squeeze(1)], reverse=upper)[0][0]


@decomposes("linalg_cholesky_ex")
def cholesky(matrix: Tensor, upper: bool, raises: bool) -> tuple[Tensor, Tensor]:
    rows = torch.arange(matrix.shape[-1]).unsqueeze(1)

    def step(before: Tensors, now: Tensors) -> tuple[Tensors, Tensors]:
        column = _line(before[0], -1, now[0])
        column = torch.where(rows >= now[0], column / _line(column, -2, now[0]).sqrt(), 0.0)
        return [before[0] - column * column.mT], [column.squeeze(-1)]

    _, (columns,) = loops.scan(step, [matrix.mT if upper else matrix], [rows.squeeze(1)])
    lower = columns.movedim(0, -1)
    return lower.mT if upper else lower, _first_failure(~(lower.diagonal(0, -2, -1) > 0))


@decomposes("cholesky_solve")
def cholesky_solve(sides: Tensor, factor: Tensor, upper: bool) -> Tensor:
    lower = factor.mT if upper else factor
    return solve_triangular(lower.mT, solve_triangular(lower, sides, False), True)


def _identity(matrix: Tensor) -> Tensor:
    places = torch.arange(matrix.shape[-1])
    return (places.unsqueeze(1) == places).to(matrix.dtype)


decomposes("cholesky_inverse")(lambda factor, upper: cholesky_solve(_identity(factor), factor, upper))


@decomposes("linalg_lu_factor_ex")
def lu_factor(matrix: Tensor, pivots: bool = True, raises: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """Both factors in one matrix, the row that each row was swapped with, counted from 1, and the first zero pivot."""
    height, width = matrix.shape[-2:]
    rows, columns = torch.arange(height).unsqueeze(1), torch.arange(width)

    def step(before: Tensors, now: Tensors) -> tuple[Tensors, Tensors]:
        best = torch.where(rows >= now[0], _line(before[0], -1, now[0]).abs(), -1.0).argmax(-2)
        swapped = before[0].gather(-2, _swap(height, now[0], best).unsqueeze(-1).expand(matrix.shape))
        row, column = _line(swapped, -2, now[0]), _line(swapped, -1, now[0])
        pivot = _line(row, -1, now[0])
        shares = torch.where(pivot == 0, column, column / pivot)
        below = torch.where(columns == now[0], shares, torch.where(columns > now[0], swapped - shares * row, swapped))
        return [torch.where(rows > now[0], below, swapped)], [best.squeeze(-1)]

    (factors,), (swaps,) = loops.scan(step, [matrix], [torch.arange(torch.sym_min(height, width))])
    return factors, (swaps.movedim(0, -1) + 1).int(), _first_failure(factors.diagonal(0, -2, -1) == 0)


def _row_order(swaps: Tensor, height: int) -> Tensor:
    """For each row of the factors' product, the row of the matrix that it is."""

    def step(before: Tensors, now: Tensors) -> tuple[Tensors, Tensors]:
        return [before[0].gather(-1, _swap(height, now[0], now[1].unsqueeze(-1)))], []

    start = torch.arange(height).expand(*swaps.shape[:-1], height)
    return loops.scan(step, [start], [torch.arange(swaps.shape[-1]), swaps.long().movedim(-1, 0) - 1])[0][0]


@decomposes("linalg_lu_solve")
def lu_solve(factors: Tensor, swaps: Tensor, sides: Tensor, left: bool = True, adjoint: bool = False) -> Tensor:
    if not left:
        return lu_solve(factors, swaps, sides.mT, True, not adjoint).mT
    sides = sides.expand(*torch.broadcast_shapes(factors.shape[:-2], sides.shape[:-2]), *sides.shape[-2:])
    order = _row_order(swaps, factors.shape[-1]).unsqueeze(-1).expand(sides.shape)
    if adjoint:
        solved = solve_triangular(factors.mT, solve_triangular(factors.mT, sides, False), True, unit=True)
        return torch.zeros_like(solved).scatter(-2, order, solved)
    return solve_triangular(factors, solve_triangular(factors, sides.gather(-2, order), False, unit=True), True)


@decomposes("_linalg_solve_ex")
def solve(matrix: Tensor, sides: Tensor, left: bool, raises: bool) -> tuple[Tensor, ...]:
    factors, swaps, failure = lu_factor(matrix)
    is_vector = sides.dim() == 1 or (sides.dim() == matrix.dim() - 1 and sides.shape == matrix.shape[:-1])
    found = lu_solve(factors, swaps, sides.unsqueeze(-1) if is_vector else sides, left)
    return found.squeeze(-1) if is_vector else found, factors, swaps, failure


@decomposes("linalg_inv_ex")
def inverse(matrix: Tensor, raises: bool) -> tuple[Tensor, Tensor]:
    factors, swaps, failure = lu_factor(matrix)
    return lu_solve(factors, swaps, _identity(matrix)), failure


def _signed_pivots(factors: Tensor, swaps: Tensor) -> Tensor:
    """Their product is the determinant."""
    pivots = factors.diagonal(0, -2, -1)
    return torch.where(swaps == torch.arange(swaps.shape[-1]) + 1, pivots, -pivots)


@decomposes("_linalg_det")
def determinant(matrix: Tensor) -> tuple[Tensor, ...]:
    factors, swaps, _ = lu_factor(matrix)
    return _signed_pivots(factors, swaps).prod(-1), factors, swaps


@decomposes("_linalg_slogdet")
def log_determinant(matrix: Tensor) -> tuple[Tensor, ...]:
    factors, swaps, _ = lu_factor(matrix)
    pivots = _signed_pivots(factors, swaps)
    return pivots.sign().prod(-1), pivots.abs().log().sum(-1), factors, swaps
