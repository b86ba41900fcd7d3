"""Gathers and scatters. Sums go through ScatterElements: ONNX Runtime's ScatterND races on repeated indices."""

from collections.abc import Sequence

from onnxscript import ir

from trainexport.backends.onnx.emitter import Emitter, Length, Operand, Scalar, Tensor, Untranslatable, product
from trainexport.backends.onnx.rules.registry import translates


def _leading(e: Emitter, x: Tensor, like: Sequence[int | str]) -> ir.Value:
    """torch lets an index be smaller than its tensor, and uses the corner that it covers."""
    axes = [n for n, (a, b) in enumerate(zip(x.shape, like, strict=True)) if a != b]
    return e.Slice(x, e.ints([0] * len(axes)), e.ints([like[n] for n in axes]), e.ints(axes)) if axes else x.value


def _as_vector(e: Emitter, x: Tensor) -> Tensor:
    """ONNX's gathers and scatters take no scalars."""
    return Tensor(x.dtype, (product(x.shape),), e.reshape(x, [-1]))


@translates("embedding")
def embedding(e: Emitter, weight: Tensor, ids: Tensor, *for_backward: object) -> ir.Value:
    return e.cast(e.Gather(e.stored(weight), ids, axis=0))


def add_rows(e: Emitter, table: ir.Value, rows: ir.Value, values: ir.Value, reduction: str = "add") -> ir.Value:
    """``table[rows] += values``, for matrices."""
    spread = e.Expand(e.reshape(rows, [-1, 1]), e.Shape(values))
    return e.ScatterElements(table, spread, values, axis=0, reduction=reduction)


@translates("embedding_dense_backward")
def embedding_backward(
    e: Emitter, grad: Tensor, ids: Tensor, count: Length, padding: int, by_frequency: bool
) -> ir.Value:
    rows = e.reshape(e.cast(ids, "int64"), [-1, 1])
    values = e.reshape(grad, [product(ids.shape), e.out.shape[1]])
    if by_frequency:
        counts = add_rows(e, e.full([count, 1], 0), rows, e.full([product(ids.shape), 1], 1))
        values = e.Div(values, e.GatherElements(counts, rows, axis=0))
    if padding != -1:
        values = e.Where(e.Equal(rows, e.cast(padding, "int64")), e.cast(0), values)
    return add_rows(e, e.full(e.out.shape, 0), rows, values)


@translates("gather")
def gather(e: Emitter, x: Tensor, axis: int, index: Tensor, sparse: bool) -> ir.Value:
    if 0 in index.shape:
        return e.full(index.shape, 0, x.dtype)
    if not x.rank or not index.rank:
        return e.reshape(gather(e, _as_vector(e, x), 0, _as_vector(e, index), sparse), index.shape)
    if index.rank != x.rank:
        raise Untranslatable
    return e.GatherElements(x, index, axis=axis)


@translates("scatter.src", "scatter.value")
def scatter(e: Emitter, x: Tensor, axis: int, index: Tensor, source: Operand, reduction: str = "none") -> ir.Value:
    if 0 in index.shape:  # torch does not look at such an index, which may have any rank
        return x.value
    if not x.rank or not index.rank:
        source = _as_vector(e, source) if isinstance(source, Tensor) else source
        return e.reshape(scatter(e, _as_vector(e, x), 0, _as_vector(e, index), source, reduction), x.shape)
    if index.rank != x.rank:
        raise Untranslatable
    values = _leading(e, source, index.shape) if isinstance(source, Tensor) else e.full(index.shape, source)
    return e.ScatterElements(x, index, values, axis=axis, reduction=reduction)


translates("scatter_add")(lambda e, x, axis, index, source: scatter(e, x, axis, index, source, "add"))


@translates("scatter.reduce", "scatter.value_reduce")
def scatter_by(e: Emitter, x: Tensor, axis: int, index: Tensor, source: Operand, kind: str) -> ir.Value:
    return scatter(e, x, axis, index, source, "add" if kind == "add" else "mul")


@translates("scatter_reduce")
def scatter_reduce(
    e: Emitter, x: Tensor, axis: int, index: Tensor, source: Tensor, kind: str, with_self: bool
) -> ir.Value:
    def reduced(base: ir.Value, values: Operand, reduction: str) -> ir.Value:
        return scatter(e, Tensor(x.dtype, x.shape, base), axis, index, values, reduction)

    if kind == "mean" and "float" not in x.dtype:
        raise Untranslatable
    reduction = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}[kind]
    neutral = source if reduction in ("max", "min") else int(kind == "prod")
    start = x.value if with_self else reduced(x.value, neutral, "none")
    found = reduced(start, source, reduction)
    if reduction in ("max", "min") and "float" in x.dtype:  # these drop NaN, which a sum of magnitudes keeps
        magnitudes = reduced(e.Abs(start), Tensor(source.dtype, source.shape, e.Abs(source)), "add")
        return e.Where(e.IsNaN(magnitudes), magnitudes, found)
    if kind == "mean":
        return e.Div(found, e.Max(reduced(e.full(x.shape, int(with_self)), 1, "add"), e.cast(1)))
    return found


@translates("index_select")
def index_select(e: Emitter, x: Tensor, axis: int, index: Tensor) -> ir.Value:
    return e.Gather(x, e.reshape(index, [-1]), axis=axis) if x.rank else x.value


@translates("index_add")
def index_add(e: Emitter, x: Tensor, axis: int, index: Tensor, source: Tensor, alpha: Scalar) -> ir.Value:
    if not x.rank:
        raise Untranslatable
    spread = e.Expand(e.column(index, x.rank - 1 - axis % x.rank), e.ints(source.shape))
    scaled = source if alpha == 1 else e.Mul(source, e.cast(alpha))
    return e.ScatterElements(x, spread, scaled, axis=axis, reduction="add")


@translates("nonzero")
def nonzero(e: Emitter, x: Tensor) -> ir.Value:
    return e.Transpose(e.NonZero(e.cast(x, "bool")), perm=[1, 0])


@translates("masked_select")
def masked_select(e: Emitter, x: Tensor, mask: Tensor) -> ir.Value:
    values, chosen = (e.reshape(e.Expand(each, e.Shape(other)), [-1]) for each, other in ((x, mask), (mask, x)))
    return e.Gather(values, e.reshape(e.NonZero(chosen), [-1]), axis=0)


class _Rows:
    """torch's advanced indexing, as a choice of rows of a matrix: indexed axes first, and the others in a row."""

    def __init__(self, e: Emitter, x: Tensor, indices: Sequence[Tensor | None]) -> None:
        self.axes: list[int] = []
        self.rank = 0
        rows: ir.Value | None = None
        axis = 0
        for index in indices:
            if index is None:
                axis += 1
                continue
            is_mask = index.dtype in ("bool", "uint8")
            span = range(axis, axis + (index.rank if is_mask else 1))
            axis = span.stop
            length = e.cast(product([x.shape[n] for n in span]), "int64")
            if is_mask:
                own = e.reshape(e.NonZero(e.reshape(e.cast(index, "bool"), [-1])), [-1])
            else:
                own = e.Mod(e.cast(index, "int64"), length)
            rows = own if rows is None else e.Add(e.Mul(rows, length), own)
            self.axes += span
            self.rank = max(self.rank, 1 if is_mask else index.rank)
        if rows is None or not self.axes:
            raise Untranslatable
        self.rows = rows
        rest = [n for n in range(x.rank) if n not in self.axes]
        self.order, self.rest = self.axes + rest, [x.shape[n] for n in rest]
        self.height = product([x.shape[n] for n in self.axes])
        self.moved = e.permute(x.value, self.order)
        # Adjacent indices leave their result in their own place; separated ones put it first.
        before = self.axes[0] if self.axes[-1] - self.axes[0] + 1 == len(self.axes) else 0
        self.result_order = [
            *range(self.rank, self.rank + before),
            *range(self.rank),
            *range(self.rank + before, self.rank + len(rest)),
        ]


def _inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


@translates("index.Tensor")
def index(e: Emitter, x: Tensor, indices: Sequence[Tensor | None]) -> ir.Value:
    at = _Rows(e, x, indices)
    return e.permute(e.Gather(e.reshape(at.moved, [at.height, *at.rest]), at.rows, axis=0), at.result_order)


@translates("index_put")
def index_put(e: Emitter, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> ir.Value:
    at = _Rows(e, x, indices)
    if (rank := len(at.result_order)) < values.rank:
        raise Untranslatable
    padded = e.reshape(e.cast(values), [1] * (rank - values.rank) + list(values.shape))
    aligned = e.permute(padded, _inverse(at.result_order))
    spread = e.Expand(aligned, e.Concat(e.Shape(at.rows), e.ints(at.rest), axis=0))
    table = e.reshape(at.moved, [at.height, product(at.rest)])
    written = add_rows(e, table, at.rows, e.Flatten(spread, axis=at.rank), "add" if accumulate else "none")
    return e.permute(e.reshape(written, [x.shape[n] for n in at.order]), _inverse(at.order))
