"""How operators that a stored graph may not hold are written in those that it may."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainexport._torch import dispatch, traced_operators, tracing
from trainexport.capture import canonical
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
    return index


def _as_strided(tensor: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None) -> Tensor:
    """A gather: strides mean nothing on another device."""
    return tensor.permute(_memory_order(tensor)).reshape(-1)[_positions(tensor, size, stride, offset)]


def _as_strided_scatter(
    tensor: Tensor, source: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> Tensor:
    order = _memory_order(tensor)
    dense = tensor.permute(order)
    written = dense.reshape(-1).index_put((_positions(tensor, size, stride, offset),), source)
    return written.reshape(dense.shape).permute([order.index(axis) for axis in range(len(order))])


def _linalg_check_errors(info: Tensor, name: str, *, is_matrix: bool) -> None:
    require(info == 0, f"{name} failed: a matrix is singular or not positive definite")


_OWN: tracing.Decompositions = {
    aten.as_strided.default: _as_strided,
    aten.as_strided_scatter.default: _as_strided_scatter,
    traced_operators.check_linalg_errors: _linalg_check_errors,
}


@functools.cache
def table() -> tracing.Decompositions:
    """The decompositions for a trace: ours, and torch's for each operator that we can neither store nor respell."""

    def is_foreign(overload: dispatch.Overload) -> bool:
        name = str(overload)
        kept = is_storable(name) or canonical.handles(name) or dispatch.is_mutable(overload)
        return name.startswith("aten.") and not kept and not dispatch.is_random(overload)

    stock = tracing.all_decompositions()
    return {op: function for op, function in stock.items() if is_foreign(op)} | _OWN
