"""Tracing ``interpolate`` as ATen's own operators.

torch would trace its Python versions of them, which lack the kernels' shortcuts for an axis that keeps or exactly
doubles its size, and so pick other elements when the scale is fractional.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trainexport._torch import tracing
from trainexport._torch.dispatch import Overload

_NEAREST = ("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d")
_NAMES = (
    *_NEAREST,
    *("_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d"),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _takes_channels_last_kernel(image: Tensor) -> bool:
    layout = _CHANNELS_LAST.get(image.dim())
    return layout is not None and image.is_contiguous(memory_format=layout) and image.shape[1] > 3


def _by_size_or_scale(name: str, image: Tensor, lengths: Sequence[int] | None, *options: Any) -> Tensor:
    """The overload that ``interpolate`` calls. ATen's own would pin the image's sizes."""
    *corners, factors = options
    operator = getattr(torch.ops.aten, name).default
    if factors is None:
        return operator(image, lengths, *corners)
    lengths, scales = [], []
    for before, scale in zip(image.shape[2:], map(float, factors), strict=True):
        after = before * int(scale) if scale.is_integer() else torch.sym_int(before * scale)
        # A stored graph means the kernel for contiguous operands, which takes the shortcuts less often.
        may_differ = name in _NEAREST and not scale.is_integer() and _takes_channels_last_kernel(image)
        scales.append(None if may_differ and after in (before, 2 * before) else scale)
        lengths.append(after)
    return operator(image, lengths, *corners, *scales)


def kept_whole() -> contextlib.AbstractContextManager[None]:
    """A context in which a trace records the upsampling operators."""
    kernels: dict[Overload, Callable | None] = {}
    for name in _NAMES:
        overloads = getattr(torch.ops.aten, name)
        kernels |= {overloads.default: None, overloads.vec: functools.partial(_by_size_or_scale, name)}
    return tracing.python_kernels(kernels)


def _empty_gradient(grad_output: Tensor, output_size: list, input_size: list, *_: object, **__: object) -> Tensor:
    return grad_output.new_empty(input_size)


for _name in _NAMES:  # ATen's own rules for most of these pin every size
    tracing.add_shape_rule(getattr(torch.ops.aten, f"{_name}_backward").default, _empty_gradient)
