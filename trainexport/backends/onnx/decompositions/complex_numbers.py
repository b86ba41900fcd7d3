"""Complex arithmetic in real operators. ONNX holds a complex tensor as a real one with a last axis of 2.

The operators that treat the two parts alike need nothing here: see ``complex_parts``.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainexport.backends.onnx.decompositions.registry import OF_COMPLEX, decomposes
from trainexport.backends.onnx.kernels import Untranslatable

_decomposes = functools.partial(decomposes, table=OF_COMPLEX)


def parts(value: Any) -> tuple[Any, Any]:
    """The real and the imaginary part of a tensor or a number."""
    if not isinstance(value, Tensor):
        return (value.real, value.imag) if isinstance(value, complex) else (value, 0.0)
    return (value.real, value.imag) if value.is_complex() else (value, torch.zeros_like(value))


@_decomposes("complex")
def joined(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1))


def _is_complex(value: object) -> bool:
    return isinstance(value, complex) or (isinstance(value, Tensor) and value.is_complex())


def _product(times: Callable[[Any, Any], Tensor], first: Any, second: Any) -> Tensor:
    (a, b), (c, d) = parts(first), parts(second)
    if not _is_complex(first):
        return joined(times(a, c), times(a, d))
    if not _is_complex(second):
        return joined(times(a, c), times(b, c))
    return joined(times(a, c) - times(b, d), times(a, d) + times(b, c))


for _name in ("mul", "mm.default", "bmm.default", "mv", "dot"):
    _decomposes(_name)(functools.partial(_product, getattr(torch, _name.partition(".")[0])))


@_decomposes("addmm.default")
def addmm(bias: Tensor, first: Tensor, second: Tensor, beta: float, alpha: float) -> Tensor:
    return first @ second * alpha + bias * beta


@_decomposes("addcmul")
def addcmul(z: Tensor, first: Tensor, second: Tensor, value: float) -> Tensor:
    return z + first * second * value


@_decomposes("addcdiv")
def addcdiv(z: Tensor, first: Tensor, second: Tensor, value: float) -> Tensor:
    return z + first / second * value


@_decomposes("abs")
def magnitude(z: Tensor) -> Tensor:
    return (z.real.double().square() + z.imag.double().square()).sqrt().to(z.dtype.to_real())


@_decomposes("reciprocal")
def reciprocal(z: Tensor) -> Tensor:
    size = z.abs()
    return joined(z.real / size / size, -z.imag / size / size)


@_decomposes("div.Tensor", "div.Scalar")
def quotient(first: Tensor, second: Any) -> Tensor:
    if _is_complex(second):
        return first * (second.reciprocal() if isinstance(second, Tensor) else 1 / second)
    return joined(first.real / second, first.imag / second)


@_decomposes("sgn")
def direction(z: Tensor) -> Tensor:
    size = z.abs()
    return z / size.masked_fill(size == 0, 1.0)


@_decomposes("polar")
def polar(size: Tensor, angle: Tensor) -> Tensor:
    return joined(size * angle.cos(), size * angle.sin())


@_decomposes("pow.Tensor_Scalar")
def power(z: Tensor, exponent: float) -> Tensor:
    if isinstance(exponent, complex):
        raise Untranslatable
    if exponent in (1, 2, 3):
        return functools.reduce(torch.mul, [z] * int(exponent))
    return polar(z.abs() ** exponent, z.angle() * exponent)


@_decomposes("_to_copy")
def converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.is_complex:
        return joined(*(part.to(dtype.to_real()) for part in parts(x)))
    return x != 0 if dtype == torch.bool else x.real.to(dtype)


@_decomposes("eq")
def equal(first: Tensor, second: Any) -> Tensor:
    (a, b), (c, d) = parts(first), parts(second)
    return (a == c) & (b == d)


@_decomposes("linalg_vector_norm")
def norm(z: Tensor, order: float, axes: list[int] | None, keep: bool, dtype: torch.dtype | None) -> Tensor:
    return torch.linalg.vector_norm(z.abs(), order, axes, keep)


_decomposes("ne")(lambda first, second: ~equal(first, second))
_decomposes("isnan")(lambda z: z.real.isnan() | z.imag.isnan())
_decomposes("isinf")(lambda z: z.real.isinf() | z.imag.isinf())
_decomposes("_conj_physical")(lambda z: joined(z.real, -z.imag))
_decomposes("angle")(lambda z: torch.atan2(z.imag, z.real))
_decomposes("exp")(lambda z: polar(z.real.exp(), z.imag))
_decomposes("log")(lambda z: joined(z.abs().log(), z.angle()))
_decomposes("sqrt")(lambda z: power(z, 0.5))
