"""Matrix products and normalisations."""

import functools
from collections.abc import Sequence

from onnxscript import ir

from trainexport.backends.onnx import sums
from trainexport.backends.onnx.emitter import Emitter, Length, Scalar, Tensor, Untranslatable
from trainexport.backends.onnx.rules.registry import translates


def untransposed(e: Emitter, x: Tensor) -> tuple[Tensor, bool]:
    if transpose := x.made_by("aten.t.default"):
        return e.tensor(transpose.ref("self")), True
    return x, False


@translates("addmm")
def addmm(
    e: Emitter, bias: Tensor | None, first: Tensor, second: Tensor, beta: Scalar = 1, alpha: Scalar = 1
) -> ir.Value:
    if "float" not in first.dtype or not isinstance(alpha, int | float) or not isinstance(beta, int | float):
        raise Untranslatable
    (a, flip_a), (b, flip_b) = untransposed(e, first), untransposed(e, second)
    operands = [a, b, bias] if bias and beta else [a, b]
    return e.Gemm(*operands, transA=flip_a, transB=flip_b, alpha=float(alpha), beta=float(beta))


@translates("mm.default")
def mm(e: Emitter, first: Tensor, second: Tensor) -> ir.Value:
    return addmm(e, None, first, second) if "float" in first.dtype else e.MatMul(first, second)


def _transposed_last(e: Emitter, x: Tensor) -> ir.Value:
    """Matrices that were transposed and then stacked, in the other order. A product absorbs a Transpose next to it."""
    stacking = x.made_by("aten.reshape.default")
    moved = e.tensor(stacking.ref("self")) if stacking else x
    swap = moved.made_by("aten.transpose.int")
    if not stacking or not swap or moved.shape[-2:] != x.shape[-2:] or x.dtype != "float32":
        return x.value
    if {swap.args["dim0"], swap.args["dim1"]} not in ({-1, -2}, {moved.rank - 1, moved.rank - 2}):
        return x.value
    return e.Transpose(e.reshape(e.tensor(swap.ref("self")), [x.shape[0], x.shape[2], x.shape[1]]), perm=[0, 2, 1])


@translates("bmm.default")
def bmm(e: Emitter, first: Tensor, second: Tensor) -> ir.Value:
    return e.MatMul(_transposed_last(e, first), _transposed_last(e, second))


@translates("mv", "dot")
def with_vector(e: Emitter, first: Tensor, vector: Tensor) -> ir.Value:
    """Not MatMul: ONNX Runtime fuses a transpose into it wrongly when the other operand is a vector."""
    return sums.total(e, e.Mul(first, vector), first.shape, [first.rank - 1], False)


def _groups(e: Emitter, rows: Tensor, ends: Tensor) -> list[ir.Value]:
    """Each group's rows, and last those that are in none."""
    if not isinstance(count := ends.shape[0], int):
        raise Untranslatable
    counts = e.Sub(e.Concat(ends, e.ints(rows.shape[:1]), axis=0), e.Concat(e.constant([0]), ends, axis=0))
    return e.several("Split", count + 1, rows, counts, axis=0)


@translates("grouped_product")
def grouped_product(e: Emitter, ends: Tensor, rows: Tensor, matrices: Tensor) -> ir.Value:
    *groups, rest = _groups(e, rows, ends)
    swap = matrices.made_by("aten.transpose.int")
    is_swapped = swap is not None and {swap.args["dim0"], swap.args["dim1"]} in ({1, 2}, {-1, -2})
    stored = e.tensor(swap.ref("self")) if swap and is_swapped else matrices
    found = [e.Gemm(each, e.Gather(stored, e.constant(n)), transB=is_swapped) for n, each in enumerate(groups)]
    zeros = e.Expand(e.cast(0), e.Concat(e.Shape(rest, end=1), e.ints(matrices.shape[2:]), axis=0))
    return e.Concat(*found, zeros, axis=0)


@translates("grouped_outer_product")
def grouped_outer_product(e: Emitter, ends: Tensor, left: Tensor, right: Tensor) -> ir.Value:
    """Each group gains a row of zeros, as some runtimes leave the product of an empty one unwritten."""
    one_more, found = e.constant([0, 0, 1, 0]), []
    for first, second in zip(_groups(e, left, ends)[:-1], _groups(e, right, ends), strict=False):
        found.append(e.Unsqueeze(e.Gemm(e.Pad(first, one_more), e.Pad(second, one_more), transA=1), e.constant([0])))
    return e.Concat(*found, axis=0)


def _softmax(op_type: str, e: Emitter, x: Tensor, axis: int, half_to_float: bool) -> ir.Value:
    if not x.rank:
        return e.reshape(e.node(op_type, e.reshape(x, [1]), axis=0), [])
    return e.node(op_type, x, axis=axis)


translates("_softmax")(functools.partial(_softmax, "Softmax"))
translates("_log_softmax")(functools.partial(_softmax, "LogSoftmax"))


@translates("native_layer_norm")
def layer_norm(
    e: Emitter, x: Tensor, shape: Sequence[Length], weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[ir.Value]:
    if x.dtype == "float64":
        raise Untranslatable
    scale = weight or e.full(x.shape[-len(shape) :], 1)
    operands = [x, scale, bias] if bias else [x, scale]
    return e.several("LayerNormalization", 3, *operands, axis=-len(shape), epsilon=eps)
