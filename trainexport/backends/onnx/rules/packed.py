"""Weights that are stored small, and the marks that keep repeated work late."""

import functools
from collections.abc import Sequence

from onnxscript import ir

from trainexport.backends.onnx.emitter import Emitter, Length, Tensor
from trainexport.backends.onnx.rules.registry import translates


def unpacked(
    e: Emitter, parts: Sequence[ir.Value], like: Sequence[Tensor], bits: int, columns: int, zero: ir.Value | None = None
) -> ir.Value:
    """A float32 matrix from any rows of a weight's codes, scales and minimums. ``like`` has the parts' types.

    Each part is first reshaped to a shape that depends on ``zero``, so nothing here is done before that exists.
    """

    def shaped(part: ir.Value, *shape: int) -> ir.Value:
        return e.Reshape(part, e.constant(shape) if zero is None else e.Add(e.constant(shape), zero))

    if bits == 16:
        return e.cast(shaped(parts[0], -1, columns), "float32")
    length = int(like[0].shape[-1]) * 8 // bits
    group = length // int(like[1].shape[-1])
    if bits == 4:
        pairs = shaped(parts[0], -1, length // 2)
        low, high = e.BitwiseAnd(pairs, e.like(15, pairs)), e.BitShift(pairs, e.like(4, pairs), direction="RIGHT")
        codes = e.reshape(e.Concat(low, high, axis=1), [-1, group])
    else:
        codes = shaped(parts[0], -1, group)
    scaled = e.DequantizeLinear(codes, e.cast(shaped(parts[1], -1), "float32"), axis=0)
    rows = e.reshape(e.Add(scaled, e.cast(shaped(parts[2], -1, 1), "float32")), [-1, length])
    return rows if length == columns else e.Slice(rows, *map(e.constant, ([0], [columns], [1])))


@translates("unpack", "unpack_after")
def unpack(
    e: Emitter, codes: Tensor, scales: Tensor | None, minimums: Tensor | None, bits: int, columns: int, dtype: object,
    signal: Tensor | None = None,
) -> ir.Value:  # fmt: skip
    parts = [each for each in (codes, scales, minimums) if each]
    rows = unpacked(e, [e.stored(each) for each in parts], parts, bits, columns, signal.value if signal else None)
    shape: Sequence[Length] = e.out.shape
    return e.cast(rows if codes.rank == 2 else e.reshape(rows, shape))


@translates("wait")
def wait(e: Emitter, tensors: Sequence[Tensor]) -> ir.Value:
    """ONNX Runtime folds a Shape that it can infer, but not a Size."""
    return e.Mul(functools.reduce(e.Add, [e.Size(each) for each in tensors]), e.constant(0))


@translates("after")
def after(e: Emitter, tensor: Tensor, signal: Tensor) -> ir.Value:
    return e.Reshape(tensor, e.Add(e.Shape(tensor), signal), allowzero=True)
