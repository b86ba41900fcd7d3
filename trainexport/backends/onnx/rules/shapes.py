"""Making tensors, and moving their elements about."""

from collections.abc import Sequence

from onnxscript import ir

from trainexport.backends.onnx.emitter import Emitter, Length, Readable, Scalar, Tensor, computed, text
from trainexport.backends.onnx.kernels import Untranslatable, held_as
from trainexport.backends.onnx.rules.reductions import total
from trainexport.backends.onnx.rules.registry import translates

_END = 2**63 - 1


@translates("full.default")
def full(e: Emitter, shape: Sequence[Length], fill: Scalar, *placement: object) -> ir.Value:
    return e.full(e.out.shape, fill)


@translates("arange.start_step")
def arange(e: Emitter, start: Scalar, end: Scalar, step: Scalar, *placement: object) -> ir.Value:
    dtype = "float64" if "float" in e.out.dtype else "int64"
    found = e.cast(e.arange(e.out.shape[0]), dtype)
    found = found if step == 1 else e.Mul(found, e.cast(step, dtype))
    return e.cast(found if start == 0 else e.Add(found, e.cast(start, dtype)))


translates("arange.default")(lambda e, end, *placement: arange(e, 0, end, 1))
translates("arange.start")(lambda e, start, end, *placement: arange(e, start, end, 1))


@translates("reshape", "squeeze")
def reshape(e: Emitter, x: Tensor, *shape: object) -> ir.Value:
    if (summed := x.made_by("aten.sum.dim_IntList")) and summed.args.get("keepdim") and x.rank:
        axes = summed.integers("dim")
        kept = tuple(size for axis, size in enumerate(x.shape) if axis not in {each % x.rank for each in axes})
        # As in a bias's gradient. A 16-bit sum must keep the rounding that follows it.
        if axes and kept == e.out.shape and held_as(x.dtype) == x.dtype:
            return total(e, e.tensor(summed.ref("self")), axes, False)
    return e.reshape(x, e.out.shape)


@translates("unsqueeze")
def unsqueeze(e: Emitter, x: Tensor, axis: int) -> ir.Value:
    return e.Unsqueeze(x, e.ints([axis]))


@translates("expand")
def expand(e: Emitter, x: Tensor, *shape: object) -> ir.Value:
    return e.Expand(x, e.ints(e.out.shape))


@translates("permute")
def permute(e: Emitter, x: Tensor, order: Sequence[int]) -> ir.Value:
    return e.Transpose(x, perm=[axis % x.rank for axis in order]) if x.rank > 1 else x.value


@translates("transpose.int", "t")
def transpose(e: Emitter, x: Tensor, first: int = 0, second: int = -1) -> ir.Value:
    order = list(range(x.rank or 1))
    order[first], order[second] = order[second], order[first]
    return permute(e, x, order)


def _cut(e: Emitter, x: Readable, axis: int, start: Length | None, end: Length | None, step: Length = 1) -> ir.Value:
    return e.Slice(x, *(e.ints([each]) for each in (start or 0, _END if end is None else end, axis, step)))


translates("slice.Tensor")(_cut)


@translates("select.int")
def select(e: Emitter, x: Tensor, axis: int, index: Length) -> ir.Value:
    return e.Gather(x, e.cast(index, "int64"), axis=axis)


@translates("split.Tensor", "split_with_sizes")
def split(e: Emitter, x: Tensor, lengths: object, axis: int) -> list[ir.Value]:
    parts = [result.shape[axis] for result in e.results if result]
    return e.several("Split", len(parts), x, e.ints(parts), axis=axis)


@translates("unbind.int")
def unbind(e: Emitter, x: Tensor, axis: int) -> list[ir.Value]:
    cast = x.made_by("aten._to_copy.default")
    stacked = e.tensor(cast.ref("self")).made_by("aten.stack.default") if cast and x.rank == 1 else None
    scalars = [e.tensor(name) for name in stacked.reads()] if stacked else []
    if {each.dtype for each in scalars} == {"float64"} and x.dtype == "float32":  # an optimizer's coefficients
        return [e.cast(each) for each in scalars]
    return [select(e, x, axis, index) for index in range(len(e.results))]


@translates("cat")
def cat(e: Emitter, parts: Sequence[Tensor], axis: int) -> ir.Value:
    return e.Concat(*(e.cast(part) for part in parts if part.rank == e.out.rank), axis=axis)


@translates("stack")
def stack(e: Emitter, parts: Sequence[Tensor], axis: int) -> ir.Value:
    return e.Concat(*(e.Unsqueeze(e.cast(part), e.ints([axis])) for part in parts), axis=axis)


@translates("flip")
def flip(e: Emitter, x: Readable, axes: Sequence[int]) -> ir.Value:
    return e.Slice(x, *(e.ints(each) for each in ([-1] * len(axes), [-_END] * len(axes), axes, [-1] * len(axes))))


@translates("repeat")
def repeat(e: Emitter, x: Tensor, counts: Sequence[Length]) -> ir.Value:
    return e.Tile(e.reshape(x, [1] * (len(counts) - x.rank) + list(x.shape)), e.ints(counts))


translates("triu")(lambda e, x, diagonal: e.Trilu(x, e.cast(diagonal, "int64"), upper=1))
translates("tril")(lambda e, x, diagonal: e.Trilu(x, e.cast(diagonal, "int64"), upper=0))


def pad(e: Emitter, x: Readable, rank: int, ends: dict[int, tuple[Length, Length]], fill: Scalar = 0) -> ir.Value:
    """``ends`` has what each axis gains before and after. A negative number cuts."""
    sides = [ends.get(axis, (0, 0))[side] for side in (0, 1) for axis in range(rank)]
    if any(sides):
        return e.Pad(x, e.ints(sides), e.cast(fill))
    return x.value if isinstance(x, Tensor) else x


@translates("constant_pad_nd")
def constant_pad(e: Emitter, x: Tensor, sides: Sequence[Length], fill: Scalar) -> ir.Value:
    return pad(e, x, x.rank, {x.rank - 1 - n: (sides[2 * n], sides[2 * n + 1]) for n in range(len(sides) // 2)}, fill)


def _start(start: Length | None, length: Length) -> int | str:
    """Where a slice begins, counted from 0 and within the axis."""
    if not start:
        return 0
    at, size = text(start), text(length)
    if isinstance(start, int):
        return computed(f"max({at} + {size}, 0)" if start < 0 else f"min({at}, {size})")
    return f"max({at} + {size}, 0) if {at} < 0 else min({at}, {size})"


def _placed(e: Emitter, part: Readable, length: Length, axis: int, start: Length | None) -> ir.Value:
    """Zeros in the result's shape, with ``part`` from ``start`` on."""
    first = _start(start, e.out.shape[axis])
    rest = computed(f"{text(e.out.shape[axis])} - {text(first)} - {text(length)}")
    return pad(e, part, e.out.rank, {axis % e.out.rank: (first, rest)})


@translates("slice_backward")
def slice_backward(
    e: Emitter, grad: Tensor, shape: Sequence[Length], axis: int, start: Length, end: Length, step: Length
) -> ir.Value:
    if step == 1:
        return _placed(e, grad, grad.shape[axis], axis, start)
    return slice_scatter(e, Tensor(grad.dtype, e.out.shape, e.full(e.out.shape, 0)), grad, axis, start, end, step)


@translates("select_backward")
def select_backward(e: Emitter, grad: Tensor, shape: Sequence[Length], axis: int, index: Length) -> ir.Value:
    return _placed(e, e.Unsqueeze(grad, e.ints([axis])), 1, axis, index)


@translates("slice_scatter")
def slice_scatter(
    e: Emitter, x: Tensor, part: Tensor, axis: int, start: Length | None, end: Length | None, step: Length
) -> ir.Value:
    if step == 1:
        first = _start(start, x.shape[axis])
        after = _cut(e, x, axis, computed(f"{text(first)} + {text(part.shape[axis])}"), None)
        return e.Concat(_cut(e, x, axis, 0, first), e.cast(part), after, axis=axis)
    rows = _cut(e, e.arange(x.shape[axis]), 0, start, end, step)
    spread = e.Expand(e.column(rows, x.rank - 1 - axis % x.rank), e.ints(part.shape))
    return e.ScatterElements(x, spread, e.cast(part), axis=axis)


@translates("select_scatter")
def select_scatter(e: Emitter, x: Tensor, part: Tensor, axis: int, index: Length) -> ir.Value:
    if part.rank != x.rank - 1:
        raise Untranslatable
    shape = tuple(1 if n == axis % x.rank else size for n, size in enumerate(x.shape))
    return slice_scatter(e, x, Tensor(part.dtype, shape, e.Unsqueeze(part, e.ints([axis]))), axis, index, None, 1)


translates("view_as_real", "view_as_complex")(lambda e, x: x.value)
translates("dft")(lambda e, pairs: e.DFT(pairs, None, e.constant(1)))
