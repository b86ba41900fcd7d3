"""Fourier transforms: a matrix product along a short axis, and ONNX's DFT along a long or dynamic one.

ONNX Runtime's DFT is slow, and several of its providers lack it.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trainexport._torch import library
from trainexport.backends.onnx.decompositions.complex_numbers import joined
from trainexport.backends.onnx.decompositions.registry import OF_COMPLEX, decomposes

_decomposes = functools.partial(decomposes, table=OF_COMPLEX)
_SHORT = 2048


def _dft(pairs: Tensor) -> Tensor:
    """The forward transform of ``[rows, length, 2]``. A rule translates it."""
    return torch.view_as_real(torch.fft.fft(torch.view_as_complex(pairs)))


library.define("trainexport_onnx.dft", _dft, torch.empty_like)


def _along(real: Tensor, imaginary: Tensor | None, axis: int, forward: bool, count: int) -> tuple[Tensor, Tensor]:
    """The first ``count`` terms of the transform, not scaled."""
    real, length, sign = real.movedim(axis, -1), real.shape[axis], 1.0 if forward else -1.0
    imaginary = None if imaginary is None else imaginary.movedim(axis, -1)
    if isinstance(length, int) and length <= _SHORT:
        angles = (torch.arange(length).unsqueeze(1) * torch.arange(count) % length).double() * (2 * math.pi / length)
        cosines, sines = angles.cos().to(real.dtype), (angles.sin() * -sign).to(real.dtype)
        first, second = real @ cosines, real @ sines
        if imaginary is not None:
            first, second = first - imaginary @ sines, second + imaginary @ cosines
    else:
        pairs = torch.stack([real, torch.zeros_like(real) if imaginary is None else imaginary * sign], -1)
        found = torch.ops.trainexport_onnx.dft(pairs.double().reshape(-1, length, 2)).reshape(pairs.shape)
        first, second = found.index_select(-2, torch.arange(count)).to(real.dtype).unbind(-1)
        second = second * sign
    return first.movedim(-1, axis), second.movedim(-1, axis)


def _along_each(real: Tensor, imaginary: Tensor, axes: Sequence[int], forward: bool) -> tuple[Tensor, Tensor]:
    for axis in axes:
        real, imaginary = _along(real, imaginary, axis, forward, real.shape[axis])
    return real, imaginary


def _scale(signal: Tensor, axes: Sequence[int], normalization: int) -> Tensor:
    """The normalizations are none, by the root of the number of points, and by that number."""
    return torch.full((), math.prod(signal.shape[axis] for axis in axes), dtype=torch.float64) ** (-normalization / 2)


@_decomposes("_fft_c2c")
def complex_to_complex(z: Tensor, axes: Sequence[int], normalization: int, forward: bool) -> Tensor:
    scale = _scale(z, axes, normalization)
    return joined(*(part * scale for part in _along_each(z.real, z.imag, axes, forward)))


@_decomposes("_fft_r2c")
def real_to_complex(x: Tensor, axes: Sequence[int], normalization: int, one_sided: bool) -> Tensor:
    length, scale = x.shape[axes[-1]], _scale(x, axes, normalization)
    half = _along(x, None, axes[-1], True, length // 2 + 1 if one_sided else length)
    return joined(*(part * scale for part in _along_each(*half, axes[:-1], True)))


@_decomposes("_fft_c2r")
def complex_to_real(z: Tensor, axes: Sequence[int], normalization: int, length: int) -> Tensor:
    """The missing half of the last axis is the mirror image of the given one, conjugated."""
    real, imaginary = (part.movedim(axes[-1], -1) for part in _along_each(z.real, z.imag, axes[:-1], False))
    places = torch.arange(length)
    mirrored = torch.minimum(places, length - places)
    real, imaginary = real.index_select(-1, mirrored), imaginary.index_select(-1, mirrored)
    found = _along(real, torch.where(places == mirrored, imaginary, -imaginary), -1, False, length)[0].movedim(
        -1, axes[-1]
    )
    return found * _scale(found, axes, normalization)
