"""Operators that other libraries define. One that is written in Python is traced through, and leaves no node."""

from collections.abc import Callable

import torch
from torch import Tensor

from trainexport._torch import dispatch, library, reading, traced_operators
from trainexport.capture.mends.distributions import require
from trainexport.errors import BuildError
from trainexport.execution.custom_ops import ops

_NOT_FOREIGN = ("aten", "prims", "prim", "trainexport", "trainexport_capture")


def _checked(ends: Tensor, rows: int) -> Tensor:
    ends = ends.long()
    in_order = (ends[0] >= 0) & (ends[1:] >= ends[:-1]).all() & (ends[-1] <= rows)
    require(in_order, "the offsets of a grouped product must rise from 0 to at most the number of rows")
    return ends * in_order


def _grouped_product(
    left: Tensor, right: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: object = None
) -> Tensor:
    """``F.grouped_mm``. The groups are of rows, of columns or, in a gradient, along the axis that is summed."""
    if bias is not None or out_dtype not in (None, left.dtype):
        raise BuildError("A grouped product cannot take bias= or out_dtype=. Add the bias and convert afterwards.")
    if offs is None:
        return torch.bmm(left, right)
    if left.dim() == 3:
        return _grouped_product(right.t(), left.transpose(1, 2), offs).t()
    if right.dim() == 2:
        return ops.grouped_outer_product(_checked(offs, right.shape[0]), left.t(), right)
    return ops.grouped_product(_checked(offs, left.shape[0]), left, right)


def _grouped_gradients(input: Tensor, weight: Tensor, offs: Tensor, grad_output: Tensor) -> tuple[Tensor, Tensor]:
    return _grouped_product(grad_output, weight.transpose(1, 2), offs), _grouped_product(input.t(), grad_output, offs)


# Hugging Face's own loop over the experts branches on each one's rows, which would be a path for every set of them.
_BY_NAME: dict[str, Callable[..., object]] = {
    traced_operators.GROUPED_PRODUCT: _grouped_product,
    "transformers.grouped_mm_fallback.default": _grouped_product,
    "transformers.grouped_mm_fallback_backward.default": _grouped_gradients,
}


class ForeignOperators(dispatch.OperatorMode):
    """Autograd has seen a call by the time that it comes here, so the operator keeps its own backward pass.

    ``function_modes`` are turned on again for its code.
    """

    def __init__(self, function_modes: list[torch.overrides.TorchFunctionMode]) -> None:
        super().__init__()
        self._function_modes = function_modes

    def intercept(self, operator: dispatch.Overload, args: dispatch.Args, kwargs: dispatch.Kwargs) -> object:
        if stand_in := _BY_NAME.get(str(operator)):
            return stand_in(*args, **kwargs)
        if operator.namespace in _NOT_FOREIGN or (kernel := library.python_kernel(operator)) is None:
            return operator(*args, **kwargs)
        with self, reading.under_function_modes(self._function_modes):
            return kernel(*args, **kwargs)
