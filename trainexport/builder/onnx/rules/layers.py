"""Matrix products, normalisations and max pooling."""

import functools
from collections.abc import Sequence
from typing import Any

from trainexport.builder.onnx.emitter import Emitter, Tensor, Untranslatable, product
from trainexport.builder.onnx.rules.registry import translates


def _untransposed(e: Emitter, x: Tensor) -> tuple[Any, bool]:
    if x.source is not None and x.source.op == "aten.t.default":
        return e.tensors[x.source.ref("self")], True
    return x, False


@translates("addmm")
def addmm(e: Emitter, bias: Tensor | None, first: Tensor, second: Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    if "float" not in first.dtype or not isinstance(alpha, int | float) or not isinstance(beta, int | float):
        raise Untranslatable
    (a, flip_a), (b, flip_b) = _untransposed(e, first), _untransposed(e, second)
    return e.Gemm(
        a, b, *[bias] * bool(bias and beta), transA=flip_a, transB=flip_b, alpha=float(alpha), beta=float(beta)
    )


@translates("mm.default")
def mm(e: Emitter, first: Tensor, second: Tensor) -> Any:
    return addmm(e, None, first, second) if "float" in first.dtype else e.MatMul(first, second)


translates("bmm.default")(lambda e, first, second: e.MatMul(first, second))
# Not MatMul: ONNX Runtime fuses a transpose into it wrongly when the other operand is a vector.
translates("mv", "dot")(lambda e, first, second: e.ReduceSum(e.Mul(first, second), e.ints([-1]), keepdims=0))


def _softmax(op_type: str, e: Emitter, x: Tensor, axis: int, half_to_float: bool) -> Any:
    return e.node(op_type, x, axis=axis) if x.rank else e.cast(op_type == "Softmax")


translates("_softmax")(functools.partial(_softmax, "Softmax"))
translates("_log_softmax")(functools.partial(_softmax, "LogSoftmax"))


@translates("native_layer_norm")
def layer_norm(e: Emitter, x: Tensor, shape: Any, weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    if x.dtype == "float64":
        raise Untranslatable
    scale = weight or e.full(x.shape[-len(shape) :], 1)
    return e.LayerNormalization(x, scale, *[bias] * bool(bias), axis=-len(shape), epsilon=eps, outputs=3)


def _per_axis(option: Sequence[int], count: int) -> list[int]:
    return list(option) * (count // len(option))


def _max_pool(
    count: int, e: Emitter, x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Any:
    """ONNX numbers the maxima through the whole tensor, and torch within each plane."""
    kernel, stride, padding, dilation = (
        _per_axis(each, count) for each in (kernel, stride or kernel, padding, dilation)
    )
    planes, lengths = product(x.shape[:-count]), x.shape[-count:]
    value = e.reshape(x, [1, planes, *lengths])
    if ceil_mode or any(pad >= size for pad, size in zip(padding, kernel, strict=True)):
        if not all(isinstance(size, int) for size in (*lengths, *e.out.shape[-count:])):
            raise Untranslatable
        parts = zip(e.out.shape[-count:], stride, dilation, kernel, lengths, padding, strict=True)
        after = [max(0, (o - 1) * s + d * (k - 1) + 1 - i - p) for o, s, d, k, i, p in parts]
    else:
        after = padding
    if any(pad >= size for pad, size in zip(after, kernel, strict=True)):  # ONNX Runtime refuses such padding
        options = {"pads": padding * 2, "ceil_mode": 1}
    else:
        options = {"pads": padding + after}
    top, at = e.MaxPool(value, kernel_shape=kernel, strides=stride, dilations=dilation, outputs=2, **options)
    starts = e.reshape(e.Mul(e.arange(planes), e.cast(product(lengths), "int64")), [-1] + [1] * count)
    return e.reshape(top, e.out.shape), e.reshape(e.Sub(at, starts), e.out.shape)


def _max_pool_backward(count: int, e: Emitter, grad: Tensor, x: Tensor, *options: Any) -> Any:
    planes, pooled = product(x.shape[:-count]), product(grad.shape[-count:])
    at, values = (e.reshape(each, [planes, pooled]) for each in (options[-1], grad))
    zeros = e.full([planes, product(x.shape[-count:])], 0)
    return e.reshape(e.ScatterElements(zeros, at, values, axis=1, reduction="add"), x.shape)


for _count in (2, 3):
    translates(f"max_pool{_count}d_with_indices")(functools.partial(_max_pool, _count))
    translates(f"max_pool{_count}d_with_indices_backward", f"adaptive_max_pool{_count}d_backward")(
        functools.partial(_max_pool_backward, _count)
    )
