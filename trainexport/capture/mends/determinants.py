"""Determinants whose gradient does not depend on a layout.

ATen factorises the transpose of a real matrix that is contiguous, and its backward pass counts on that. A graph records
no layouts, so here the backward pass factorises the matrix itself.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _scaled_inverse_transpose(matrix: Tensor, scale: Tensor, zero_pivot: float) -> Tensor:
    factors, swaps, _ = torch.linalg.lu_factor_ex(matrix)
    factors = factors + torch.diag_embed((factors.diagonal(0, -2, -1) == 0).to(matrix.dtype) * zero_pivot)
    diagonal = torch.diag_embed(scale.unsqueeze(-1).expand(matrix.shape[:-1]))
    return torch.linalg.lu_solve(factors, swaps, diagonal, adjoint=True)


class _Determinant(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(matrix: Tensor) -> Tensor:
        return torch.linalg.det(matrix)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs, output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        """As in torch, a singular matrix gets zeros, unless it is a single number."""
        matrix, determinant = ctx.saved_tensors
        if isinstance(matrix.shape[-1], int) and matrix.shape[-1] == 1:
            return grad[..., None, None]
        return _scaled_inverse_transpose(matrix, grad * determinant, torch.finfo(matrix.dtype).eps)


class _SignAndLogarithm(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(matrix: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.linalg.slogdet(matrix))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: object) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, of_sign: Tensor, grad: Tensor) -> Tensor:
        return _scaled_inverse_transpose(ctx.saved_tensors[0], grad, zero_pivot=0.0)


def _slogdet(matrix: Tensor) -> tuple[Tensor, ...]:
    return torch.return_types.linalg_slogdet(_SignAndLogarithm.apply(matrix))  # type: ignore[attr-defined]


def _logdet(matrix: Tensor) -> Tensor:
    sign, logarithm = _SignAndLogarithm.apply(matrix)
    return torch.where(sign == -1, torch.nan, logarithm)


def _for_real_matrices(usual: Callable, own: Callable) -> Callable:
    def stand_in(*args: Tensor, **kwargs: Tensor) -> object:
        matrix, *others = *args, *kwargs.values()
        return usual(*args, **kwargs) if others or matrix.is_complex() else own(matrix)

    return stand_in


_NAMES: dict[Callable, tuple[Callable, ...]] = {
    _Determinant.apply: (torch.det, Tensor.det, torch.linalg.det, aten.det.default, aten.linalg_det.default),
    _slogdet: (torch.slogdet, Tensor.slogdet, torch.linalg.slogdet, aten.slogdet.default, aten.linalg_slogdet.default),
    _logdet: (torch.logdet, Tensor.logdet, aten.logdet.default),
}
STAND_INS = {usual: _for_real_matrices(usual, own) for own, names in _NAMES.items() for usual in names}
