"""The output projection, cross-entropy and their gradients as a Scan, so that the full logits never exist.

The arithmetic is that of the fx backend's kernels.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnxscript import ir

from trainexport.backends.onnx.emitter import Emitter, Tensor, TensorType
from trainexport.backends.onnx.rules.layers import untransposed
from trainexport.backends.onnx.rules.packed import unpacked
from trainexport.backends.onnx.rules.registry import translates
from trainexport.ir.graph import ITEM_SIZE, Shape
from trainexport.passes.chunked_loss import BLOCK_CLASSES, CHUNK_BYTES, MIN_ROWS

_ANY = "?"  # a length that only the labels decide


@dataclass(frozen=True)
class _CountedRows:
    """The rows whose label is not ignored, or that are not finite. ``places`` says where they stood."""

    e: Emitter
    hidden: Tensor
    places: ir.Value
    counted: ir.Value
    target: ir.Value

    @classmethod
    def of(cls, e: Emitter, hidden: Tensor, target: Tensor, ignored: int) -> "_CountedRows":
        labels = e.cast(target, "int64")
        counted = e.Not(e.Equal(labels, e.constant(ignored)))
        size = e.Abs(e.ReduceSum(hidden, e.constant([1]), keepdims=0))
        kept = e.Or(counted, e.Not(e.Less(size, e.like(float("inf"), hidden.value))))
        return cls(e, hidden, e.reshape(e.NonZero(kept), [-1]), counted, labels)

    @property
    def length(self) -> ir.Value:
        return self.e.Shape(self.places)

    def padded(self, length: ir.Value) -> list[ir.Value]:
        """The rows, and as columns their labels and whether they count. Rows that do not count fill up the length."""
        e = self.e
        labels = e.Where(self.counted, self.target, e.constant(0))
        columns = [e.Unsqueeze(each, e.constant([1])) for each in (labels, e.cast(self.counted, self.hidden.dtype))]
        pads = e.Concat(e.constant([0, 0]), e.Sub(length, self.length), e.constant([0]), axis=0)
        return [e.Pad(e.Gather(each, self.places, axis=0), pads) for each in (self.hidden.value, *columns)]

    @property
    def count(self) -> ir.Value:
        return self.e.ReduceSum(self.e.cast(self.counted, self.hidden.dtype), keepdims=0)

    def shares(self, counts: ir.Value) -> ir.Value:
        return self.e.Div(counts, self.e.Max(self.count, self.e.like(1, counts)))

    def mean(self, losses: ir.Value, counts: ir.Value) -> ir.Value:
        e, zero = self.e, self.e.constant(0, self.hidden.dtype)
        each = e.reshape(e.Where(e.Greater(counts, zero), losses, zero), [-1])
        return e.Div(e.cast(e.ReduceSum(e.cast(each, "float64"), keepdims=0), self.hidden.dtype), self.count)

    def put_back(self, gradient: ir.Value) -> ir.Value:
        """The gradient of all the rows."""
        e = self.e
        own = e.Slice(e.reshape(gradient, [-1, self.hidden.shape[1]]), e.constant([0]), self.length)
        return e.ScatterND(e.full(self.hidden.shape, 0, self.hidden.dtype), e.reshape(self.places, [-1, 1]), own)


def _quotient_up(e: Emitter, total: ir.Value, part: ir.Value) -> ir.Value:
    return e.Div(e.Add(total, e.Sub(part, e.constant([1]))), part)


@translates("linear_cross_entropy")
def linear_cross_entropy(
    e: Emitter, hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignored: int, wanted: Sequence[str]
) -> list[ir.Value]:
    (width, classes), dtype = weight.shape, hidden.dtype
    matrix, is_flipped = untransposed(e, weight)
    summed: dict[str, Shape] = {"weight": (width, classes), "transposed": (classes, width), "bias": (1, classes)}
    summed = {kind: shape for kind, shape in summed.items() if kind in wanted}
    most = max(CHUNK_BYTES // (int(classes) * ITEM_SIZE[dtype]), MIN_ROWS)
    if summed.keys() - {"bias"} and isinstance(width, int):
        most = max(most, width)  # each chunk copies the weight's gradient, so its logits may be as large as that
    rows = _CountedRows.of(e, hidden, target, ignored)
    length = e.Max(rows.length, e.constant([1]))
    chunks = _quotient_up(e, length, e.constant([most]))
    step = _quotient_up(e, length, chunks)
    parts, labels, counts = rows.padded(e.Mul(chunks, step))

    def body(e: Emitter, given: Sequence[ir.Value]) -> list[Tensor]:
        *sums_so_far, part, label, share = given
        log_odds = e.LogSoftmax(e.Gemm(part, matrix, *([bias] if bias else []), transB=is_flipped), axis=1)
        emitted = [Tensor(dtype, (_ANY, 1), e.Neg(e.GatherElements(log_odds, label, axis=1)))]
        less_one = e.Expand(e.constant(-1, dtype), e.Shape(label))
        grad = e.ScatterElements(e.Exp(log_odds), label, less_one, axis=1, reduction="add")
        if "hidden" in wanted:
            emitted.append(Tensor(dtype, (_ANY, width), e.Mul(e.Gemm(grad, matrix, transB=not is_flipped), share)))
        factors = {
            "weight": (e.Mul(part, share), grad),
            "transposed": (grad, e.Mul(part, share)),
            "bias": (share, grad),
        }
        operands = [(*factors[kind], *sums_so_far[n : n + 1]) for n, kind in enumerate(summed)]
        sums = [e.Gemm(*each, transA=True) for each in operands]
        return [Tensor(dtype, shape, made) for shape, made in zip(summed.values(), sums, strict=True)] + emitted

    columns = [(parts, dtype, width), (labels, "int64", 1), (rows.shares(counts), dtype, 1)]

    def in_chunks(e: Emitter) -> list[ir.Value]:
        zero = e.cast(e.Sub(chunks, chunks), dtype)  # a runtime would make constant zeros once, and keep them for ever
        zeros = [Tensor(dtype, shape, e.Expand(zero, e.ints(shape))) for shape in summed.values()]
        cut = e.Concat(chunks, step, e.constant([-1]), axis=0)
        sequences = [Tensor(kind, (_ANY, _ANY, last), e.Reshape(value, cut)) for value, kind, last in columns]
        made = e.scan(body, zeros, sequences, reverse=False)
        return [*made[: len(summed)], *(e.Flatten(each, axis=2) for each in made[len(summed) :])]

    def at_once(e: Emitter) -> list[ir.Value]:
        """A Scan would hold the weight's gradient three times: as zeros, in the loop, and as its result."""
        return [each.value for each in body(e, [value for value, _, _ in columns])]

    shapes = summed | {"losses": (_ANY, 1)} | ({"hidden": (_ANY, width)} if "hidden" in wanted else {})
    types = [TensorType(dtype, shape) for shape in shapes.values()]
    made = e.branch(e.Equal(chunks, e.constant([1])), at_once, in_chunks, types) if summed else in_chunks(e)
    found = dict(zip(shapes, made, strict=True))
    loss = rows.mean(found["losses"], counts)
    return [loss, *(rows.put_back(found[kind]) if kind == "hidden" else found[kind] for kind in wanted)]


@translates("packed_cross_entropy")
def packed_cross_entropy(
    e: Emitter, hidden: Tensor, codes: Tensor, scales: Tensor | None, minimums: Tensor | None, bits: int,
    bias: Tensor | None, target: Tensor, ignored: int, wanted: Sequence[str],
) -> list[ir.Value]:  # fmt: skip
    parts = [each for each in (codes, scales, minimums) if each]
    classes, width, dtype = int(codes.shape[0]), int(hidden.shape[1]), hidden.dtype
    rows = _CountedRows.of(e, hidden, target, ignored)
    states, labels, counts = rows.padded(e.Max(rows.length, e.constant([1])))

    def body(e: Emitter, given: Sequence[ir.Value]) -> list[Tensor]:
        before, own, total, *mixed, start = given
        ends = start, e.Add(start, e.constant([BLOCK_CLASSES]))
        weight = e.cast(unpacked(e, [e.Slice(e.stored(each), *ends) for each in parts], parts, bits, width), dtype)
        logits = e.Gemm(states, weight, *([e.Slice(bias, *ends)] if bias else []), transB=True)
        last = e.Sub(e.Shape(weight, end=1), e.constant([1]))
        places = e.Min(e.Max(e.Sub(labels, start), e.constant(0)), last)
        own = e.Where(e.GreaterOrEqual(labels, start), e.GatherElements(logits, places, axis=1), own)
        top = e.Max(before, e.ReduceMax(logits, e.constant([1])))
        shrink, odds = e.Exp(e.Sub(before, top)), e.Exp(e.Sub(logits, top))
        total = e.Add(e.Mul(total, shrink), e.ReduceSum(odds, e.constant([1])))
        columns = [Tensor(dtype, (_ANY, 1), each) for each in (top, own, total)]
        return columns + [Tensor(dtype, (_ANY, width), e.Gemm(odds, weight, e.Mul(each, shrink))) for each in mixed]

    def filled(number: float, like: ir.Value, last: int) -> Tensor:
        return Tensor(dtype, (_ANY, last), e.Expand(e.constant(number, dtype), e.Shape(like)))

    carried = [filled(number, labels, 1) for number in (float(np.finfo(dtype).min), 0, 0)]
    carried += [filled(0, states, width) for _ in wanted]
    starts = [[start] for start in range(0, classes, BLOCK_CLASSES)]
    top, own, total, *mixed = e.scan(body, carried, [Tensor("int64", (len(starts), 1), e.constant(starts))], False)
    found = [rows.mean(e.Sub(e.Log(total), e.Sub(own, top)), counts)]
    if wanted:
        chosen = [e.Gather(e.stored(each), labels, axis=0) for each in parts]
        gap = e.Sub(e.Div(mixed[0], total), e.cast(unpacked(e, chosen, parts, bits, width), dtype))
        found.append(rows.put_back(e.Mul(gap, rows.shares(counts))))
    return found
