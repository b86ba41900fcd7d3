"""Convolution and its backward, in any number of dimensions: strided, dilated, grouped and transposed.

A transposed convolution is the input gradient of a plain one, so three pieces serve for both.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnxscript import ir

from trainexport.backends.onnx import sums
from trainexport.backends.onnx.emitter import Emitter, Ints, Length, Tensor, Untranslatable, computed, product, text
from trainexport.backends.onnx.rules.registry import translates
from trainexport.backends.onnx.rules.shapes import flip, pad
from trainexport.ir.graph import Shape

_FEW_TAPS = 32  # over all channels, as in a first layer
_MAX_TAPS = 64  # beyond this, copying the input once for each tap costs too much memory


@dataclass
class _Geometry:
    """Of the plain convolution, from a ``wide`` tensor to a ``narrow`` one."""

    weight: Tensor
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int

    @classmethod
    def of(cls, weight: Tensor, groups: int, *options: Ints) -> "_Geometry":
        if not all(isinstance(each, int) for each in itertools.chain(weight.shape, [groups], *options)):
            raise Untranslatable
        stride, padding, dilation = (list(option) * ((weight.rank - 2) // len(option)) for option in options)
        return cls(weight, stride, padding, dilation, groups)

    @property
    def kernel(self) -> list[int]:
        return [int(size) for size in self.weight.shape[2:]]

    @property
    def reach(self) -> list[int]:
        return [step * (size - 1) for step, size in zip(self.dilation, self.kernel, strict=True)]

    @property
    def spatial(self) -> list[int]:
        return list(range(2, self.weight.rank))


def _narrowing(e: Emitter, wide: Tensor, at: _Geometry, bias: Tensor | None) -> ir.Value:
    options = {"strides": at.stride, "pads": at.padding * 2, "dilations": at.dilation, "group": at.groups}
    operands = [wide, at.weight, bias] if bias else [wide, at.weight]
    return e.Conv(*operands, kernel_shape=at.kernel, **options)


def _widening(e: Emitter, narrow: Tensor, at: _Geometry, wide_shape: Shape, exact: bool = True) -> ir.Value:
    options = {"dilations": at.dilation, "group": at.groups, "kernel_shape": at.kernel}
    margins = [reach - padding for reach, padding in zip(at.reach, at.padding, strict=True)]
    if exact and set(at.stride) == {1} and min(margins) >= 0:  # Conv is the faster kernel
        outputs, inputs = int(at.weight.shape[0]) // at.groups, int(at.weight.shape[1])
        split = e.reshape(flip(e, at.weight, at.spatial), [at.groups, outputs, inputs, -1])
        weight = e.reshape(e.Transpose(split, perm=[0, 2, 1, 3]), [at.groups * inputs, outputs, *at.kernel])
        return e.Conv(narrow, weight, pads=margins * 2, **options)
    whole = e.ConvTranspose(narrow, at.weight, strides=at.stride, **options)
    ends: list[Length] = []
    lacking: dict[int, tuple[Length, Length]] = {}
    for axis, stride, padding, reach in zip(at.spatial, at.stride, at.padding, at.reach, strict=True):
        end = f"{text(wide_shape[axis])} + {padding}"
        ends.append(computed(end))
        lacking[axis] = (0, computed(f"max(0, {end} - ({text(narrow.shape[axis])} - 1) * {stride} - {reach + 1})"))
    return e.Slice(pad(e, whole, narrow.rank, lacking), e.ints(at.padding), e.ints(ends), e.ints(at.spatial))


def _weight_gradient_by_rows(e: Emitter, wide: Tensor, narrow: Tensor, at: _Geometry) -> ir.Value:
    """One matrix product, with a row for each output position that holds the pixels under the kernel there."""
    count, channels, last = len(at.spatial), wide.shape[1], [0, *at.spatial, 1]
    padded = pad(e, e.Transpose(wide, perm=last), wide.rank, {1 + n: (p, p) for n, p in enumerate(at.padding)})
    lengths = [computed(f"{text(size)} + {2 * p}") for size, p in zip(wide.shape[2:], at.padding, strict=True)]
    pixels = e.constant(0)
    for n in range(count):
        starts = e.column(e.Mul(e.arange(narrow.shape[2 + n]), e.constant(at.stride[n])), 2 * count - 1 - n)
        taps = e.column(e.constant(range(0, at.reach[n] + 1, at.dilation[n])), count - 1 - n)
        pixels = e.Add(e.Mul(pixels, e.cast(lengths[n], "int64")), e.Add(starts, taps))
    rows = e.Gather(e.reshape(padded, [wide.shape[0], product(lengths), channels]), pixels, axis=1)
    grads = e.reshape(e.Transpose(narrow, perm=[1, 0, *at.spatial]), [narrow.shape[1], -1])
    found = e.Gemm(grads, e.reshape(rows, [-1, product([*at.kernel, channels])]))
    channels_last = e.reshape(found, [narrow.shape[1], *at.kernel, channels])
    return e.Transpose(channels_last, perm=[0, count + 1, *range(1, count + 1)])


def _weight_gradient_by_planes(e: Emitter, wide: Tensor, narrow: Tensor, at: _Geometry, extra: Ints) -> ir.Value:
    """For few channels, which Gather moves slowly: a convolution with the identity lays out each tap's pixels."""
    taps = int(product(at.weight.shape[1:]))
    identity = e.constant(np.eye(taps).reshape(taps, -1, *at.kernel), wide.dtype)
    planes = e.Conv(wide, identity, strides=at.stride, pads=at.padding * 2, dilations=at.dilation)
    planes = _trimmed(e, planes, narrow.shape, extra, at)
    area = product(narrow.shape[2:])
    grads, planes = e.reshape(narrow, [*narrow.shape[:2], area]), e.reshape(planes, [wide.shape[0], taps, area])
    each = e.MatMul(grads, e.Transpose(planes, perm=[0, 2, 1]))
    return e.reshape(sums.total(e, each, (*narrow.shape[:2], taps), [0], False), at.weight.shape)


def _weight_gradient(e: Emitter, wide: Tensor, narrow: Tensor, at: _Geometry, extra: Ints) -> ir.Value:
    """The input convolved with the gradient, with the batch as the channels, and stride and dilation swapped."""
    if at.groups == 1 and int(product(at.weight.shape[1:])) <= _FEW_TAPS:
        return e.branch(
            e.all_finite(wide),  # the identity's zeros would spread any other value as NaN
            lambda inner: [_weight_gradient_by_planes(inner, wide, narrow, at, extra)],
            lambda inner: [_weight_gradient_by_rows(inner, wide, narrow, at)],
            [at.weight],
        )[0]
    if at.groups == 1 and int(product(at.kernel)) <= _MAX_TAPS:
        return _weight_gradient_by_rows(e, wide, narrow, at)
    batch, inputs, swapped = wide.shape[0], at.weight.shape[1], [1, 0, *at.spatial]
    split = e.reshape(wide, [batch, at.groups, inputs, *wide.shape[2:]])
    moved = e.Transpose(split, perm=[2, 1, 0, *(axis + 1 for axis in at.spatial)])
    images = e.reshape(moved, [inputs, product([at.groups, batch]), *wide.shape[2:]])
    options = {"strides": at.dilation, "dilations": at.stride, "pads": at.padding * 2, "group": at.groups}
    found = e.Conv(images, e.Transpose(narrow, perm=swapped), **options)
    return e.Transpose(_corner(e, found, at.kernel, at), perm=swapped)


def _corner(e: Emitter, value: ir.Value, lengths: Sequence[Length], at: _Geometry) -> ir.Value:
    return e.Slice(value, e.ints([0] * len(lengths)), e.ints(lengths), e.ints(at.spatial))


def _trimmed(e: Emitter, value: ir.Value, shape: Shape, extra: Ints, at: _Geometry) -> ir.Value:
    """An output padding as large as the stride gives the plain convolution a position that the input lacks."""
    return value if max(extra) < min(at.stride) else _corner(e, value, shape[2:], at)


@translates("convolution")
def convolution(
    e: Emitter, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Ints, padding: Ints, dilation: Ints,
    transposed: bool, output_padding: Ints, groups: int,
) -> ir.Value:  # fmt: skip
    at = _Geometry.of(weight, groups, stride, padding, dilation)
    if not transposed:
        return _narrowing(e, x, at, bias)
    found = _widening(e, x, at, e.out.shape, exact=not any(output_padding))
    return e.Add(found, e.column(bias, len(at.kernel))) if bias else found


@translates("convolution_backward")
def convolution_backward(
    e: Emitter, grad: Tensor, x: Tensor, weight: Tensor, bias_shape: object, stride: Ints, padding: Ints,
    dilation: Ints, transposed: bool, output_padding: Ints, groups: int, wanted: Sequence[bool],
) -> list[ir.Value]:  # fmt: skip
    at = _Geometry.of(weight, groups, stride, padding, dilation)
    if transposed:
        of_input = _trimmed(e, _narrowing(e, grad, at, None), x.shape, output_padding, at)
    else:
        of_input = _widening(e, grad, at, x.shape)
    wide, narrow = (grad, x) if transposed else (x, grad)
    of_weight = _weight_gradient(e, wide, narrow, at, output_padding)
    return [of_input, of_weight, sums.total(e, grad.value, grad.shape, [0, *at.spatial], False)]
