"""Sums that are exact for integers and accurate for any number of floats.

ONNX Runtime adds integers in float64, and floats one after another, which drifts by 0.4% over a few million terms.
"""

from collections.abc import Sequence

from onnxscript import ir

from trainexport.backends.onnx.emitter import Emitter, TensorType, is_worth_a_branch, product
from trainexport.backends.onnx.kernels import dtype_of

Shape = Sequence[int | str]
# As many equal terms as this add up to within 1e-5 in float32. Neighbours in memory go to several running sums.
_SHORT, _SHORT_ADJACENT = 1024, 8192


def _integer_total(e: Emitter, value: ir.Value, shape: Shape, axes: Sequence[int], keepdim: bool) -> ir.Value:
    """A product with ones."""
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    order, terms = [*kept, *axes], product([shape[axis] for axis in axes])
    rows = e.reshape(e.permute(value, order), [product([shape[axis] for axis in kept]), terms])
    found = e.MatMul(rows, e.full([terms, 1], 1, dtype_of(value)))
    if keepdim:
        return e.reshape(found, [1 if axis in axes else size for axis, size in enumerate(shape)])
    return e.reshape(found, [shape[axis] for axis in kept])


def _is_short(shape: Shape, axes: Sequence[int]) -> bool:
    terms = product([shape[axis] for axis in axes])
    adjacent = list(axes) == list(range(len(shape) - len(axes), len(shape)))
    if isinstance(terms, int):
        return terms <= (_SHORT_ADJACENT if adjacent else _SHORT)
    # Rows as long as they are many, such as attention's, would not fit in memory if they were long.
    return adjacent and len(axes) == 1 and shape[-1] in shape[:-1]


def _long_total(
    e: Emitter, value: ir.Value, shape: Shape, axes: Sequence[int], keepdim: bool, operator: str
) -> ir.Value:
    """In float64, unless a dynamic length turns out to be short."""
    dtype, terms = dtype_of(value), product([shape[axis] for axis in axes])

    def narrow(e: Emitter) -> list[ir.Value]:
        return [e.node(operator, value, e.ints(axes), keepdims=keepdim)]

    def wide(e: Emitter) -> list[ir.Value]:
        return [e.cast(e.node(operator, e.cast(value, "float64"), e.ints(axes), keepdims=keepdim), dtype)]

    if isinstance(terms, int) or not is_worth_a_branch(shape):
        return wide(e)[0]
    left = tuple(1 if axis in axes else size for axis, size in enumerate(shape) if keepdim or axis not in axes)
    return e.branch(e.cast(f"{terms} <= {_SHORT}", "bool"), narrow, wide, [TensorType(dtype, left)])[0]


def total(
    e: Emitter, value: ir.Value, shape: Shape, axes: Sequence[int], keepdim: bool, first_step: str = "ReduceSum"
) -> ir.Value:
    """The sum over ``axes``, which rise from 0. The innermost are added in float32 while that is accurate,
    so that only their sums need float64. ``first_step`` may be ReduceSumSquare for floats.
    """
    dtype = dtype_of(value)
    if not axes:
        return value
    if "float" not in dtype:
        return _integer_total(e, value, shape, axes, keepdim)
    if dtype == "float64" or _is_short(shape, axes):
        return e.node(first_step, value, e.ints(axes), keepdims=keepdim)
    cut = next((n for n in range(1, len(axes)) if _is_short(shape, axes[n:])), None)
    if cut is None:
        return _long_total(e, value, shape, axes, keepdim, first_step)
    outer, inner = axes[:cut], axes[cut:]
    partial = e.node(first_step, value, e.ints(inner), keepdims=keepdim)
    left = [1 if axis in inner else size for axis, size in enumerate(shape) if keepdim or axis not in inner]
    return total(e, partial, left, outer, keepdim)
