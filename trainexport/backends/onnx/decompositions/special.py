"""Special functions, from their series. They are computed in float64, and are good to about 12 digits."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from trainexport.backends.onnx.decompositions.registry import decomposes

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)  # B2, B4 and so on
_SHIFT = 10  # from here on, the asymptotic series of the gamma functions need no more terms than those
_SPACING, _POINTS = 0.5, 13  # of the midpoint rule for erfcx
_ANGLES, _LARGE = 28, 25.0  # of the midpoint rule for Bessel functions, and where their asymptotic series takes over


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The first coefficient is that of the lowest power."""
    found = torch.full((), coefficients[-1], dtype=x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        found = found * x + coefficient
    return found


def _is_pole(x: Tensor) -> Tensor:
    return (x <= 0) & (x == x.floor())


@decomposes("lgamma")
def lgamma(x: Tensor) -> Tensor:
    """Stirling's series after a shift, and the reflection formula for negative numbers."""
    x = x.double()
    positive = torch.where(x < 0, 1 - x, x)
    small = positive.clamp(max=_SHIFT)
    shifted = torch.where(positive < _SHIFT, positive + _SHIFT, positive)
    series = _polynomial(1 / (shifted * shifted), [b / (2 * n * (2 * n - 1)) for n, b in enumerate(_BERNOULLI, 1)])
    found = (shifted - 0.5) * shifted.log() - shifted + math.log(2 * math.pi) / 2 + series / shifted
    skipped = functools.reduce(torch.mul, [small + n for n in range(_SHIFT)])
    found = torch.where(positive < _SHIFT, found - skipped.log(), found)
    reflected = math.log(math.pi) - (math.pi * (x - x.round())).sin().abs().log() - found
    return torch.where(x.isinf() | _is_pole(x), math.inf, torch.where(x < 0, reflected, found))


@decomposes("digamma")
def digamma(x: Tensor) -> Tensor:
    x = x.double()
    positive = torch.where(x < 0, 1 - x, x)
    shifted = positive + _SHIFT
    square = 1 / (shifted * shifted)
    series = square * _polynomial(square, [b / (2 * n) for n, b in enumerate(_BERNOULLI, 1)])
    found = shifted.log() - 0.5 / shifted - series - 1 / positive - sum(1 / (positive + n) for n in range(1, _SHIFT))
    angle = math.pi * (x - x.round())
    return torch.where(x < 0, torch.where(_is_pole(x), math.nan, found - math.pi * angle.cos() / angle.sin()), found)


def _zeta(power: int, start: Tensor) -> Tensor:
    """The sum of ``(start + n) ** -power`` over all n from 0, for a start that is not negative."""
    shifted = start + _SHIFT
    factors = [b * math.perm(power + 2 * n - 2, 2 * n - 1) / math.factorial(2 * n) for n, b in enumerate(_BERNOULLI, 1)]
    rest = 1 / (power - 1) + 0.5 / shifted + _polynomial(1 / (shifted * shifted), [0.0, *factors])
    return rest * shifted ** (1.0 - power) + sum((start + n) ** -float(power) for n in range(_SHIFT))


@decomposes("polygamma")
def polygamma(order: int, x: Tensor) -> Tensor:
    if order == 0:
        return digamma(x)
    x, power = x.double(), order + 1
    fraction = torch.where(x < 0, x - x.floor(), x)
    below_zero = torch.where(x < 0, (_zeta(power, 1 - fraction) - _zeta(power, 1 - x)) * (-1) ** power, 0.0)
    return (_zeta(power, fraction) + below_zero) * float((-1) ** power * math.factorial(order))


@decomposes("mvlgamma")
def mvlgamma(x: Tensor, count: int) -> Tensor:
    halves = torch.arange(count, dtype=torch.float64) / 2
    return (x.unsqueeze(-1) - halves).lgamma().sum(-1) + count * (count - 1) / 4 * math.log(math.pi)


def _scaled_tail(x: Tensor) -> Tensor:
    """``exp(x * x) * erfc(x)`` where x is not negative: the midpoint rule on its integral, plus the poles' residue."""
    square, places = x * x, [((n + 0.5) * _SPACING) ** 2 for n in range(_POINTS)]
    total = sum(math.exp(-place) / (square + place) for place in places) * x * (2 * _SPACING / math.pi)
    residue = 2 * square.exp() / (1 + (x * (2 * math.pi / _SPACING)).exp())
    return torch.where(x > 1e8, 1 / (x * math.sqrt(math.pi)), total + torch.where(x < math.pi / _SPACING, residue, 0.0))


@decomposes("special_erfcx")
def erfcx(x: Tensor) -> Tensor:
    x = x.double()
    tail = _scaled_tail(x.abs())
    return torch.where(x < 0, 2 * (x * x).exp() - tail, tail)


@decomposes("erfc")
def erfc(x: Tensor) -> Tensor:
    x = x.double()
    tail = _scaled_tail(x.abs()) * (-x * x).exp()
    return torch.where(x < 0, 2 - tail, tail)


@decomposes("erf")
def erf(x: Tensor) -> Tensor:
    """For float64. ONNX Runtime has a kernel for float32."""
    return torch.where(x.abs() < 1e-3, x * (1 - x * x / 3) * (2 / math.sqrt(math.pi)), 1 - erfc(x))


@decomposes("special_log_ndtr")
def log_ndtr(x: Tensor) -> Tensor:
    x = x.double()
    half = _scaled_tail(x.abs() / math.sqrt(2)) / 2
    return torch.where(x < 0, half.log() - x * x / 2, (-half * (-x * x / 2).exp()).log1p())


def _beyond(share: Tensor) -> Tensor:
    """The point beyond which this share, at most a half, of a normal distribution lies. It is by Newton's method."""
    wanted = share.log()
    root = (-2 * wanted).sqrt()
    point = root - (2.30753 + 0.27061 * root) / (1 + (0.99229 + 0.04481 * root) * root)  # Hastings's, to 3 digits
    for _ in range(3):
        half = _scaled_tail(point.abs() / math.sqrt(2)) / 2
        point = point.abs() + (half.log() - point * point / 2 - wanted) * half * math.sqrt(2 * math.pi)
    return torch.where(share == 0, math.inf, point)


@decomposes("special_ndtri")
def ndtri(x: Tensor) -> Tensor:
    x = x.double()
    return _beyond(torch.minimum(x, 1 - x)) * (x - 0.5).sign()


@decomposes("erfinv")
def erfinv(x: Tensor) -> Tensor:
    x = x.double()
    near_zero = x * (1 + x * x * (math.pi / 12)) * (math.sqrt(math.pi) / 2)
    return torch.where(x.abs() < 1e-3, near_zero, _beyond((1 - x.abs()) / 2) * x.sign() / math.sqrt(2))


def _scaled_bessel(order: int, x: Tensor) -> Tensor:
    """``exp(-abs(x))`` times the modified Bessel function of the first kind, of order 0 or 1."""
    size = x.double().abs()
    cosines = ((torch.arange(_ANGLES, dtype=torch.float64) + 0.5) * (math.pi / _ANGLES)).cos()
    near = ((size.unsqueeze(-1) * (cosines - 1)).exp() * cosines**order).mean(-1)
    terms = itertools.accumulate([1.0, *(((2 * n - 1) ** 2 - 4 * order) / (8 * n) for n in range(1, 12))], operator.mul)
    found = torch.where(size < _LARGE, near, _polynomial(1 / size, list(terms)) / (2 * math.pi * size).sqrt())
    return torch.where(size < 1e-6, x * (1 - size) / 2, found * x.sign()) if order else found


decomposes("special_i0e")(functools.partial(_scaled_bessel, 0))
decomposes("special_i1e")(functools.partial(_scaled_bessel, 1))
decomposes("i0")(lambda x: _scaled_bessel(0, x) * x.abs().to(torch.result_type(x, 1.0)).exp())
decomposes("special_i1")(lambda x: _scaled_bessel(1, x) * x.abs().to(torch.result_type(x, 1.0)).exp())


@decomposes("hypot")
def hypot(x: Tensor, y: Tensor) -> Tensor:
    large, small = torch.maximum(x.abs(), y.abs()), torch.minimum(x.abs(), y.abs())
    found = torch.where(large == 0, 0.0, large * (1 + (small / large) ** 2).sqrt())
    return torch.where(x.isinf() | y.isinf(), math.inf, found)


@decomposes("hardshrink_backward", "softshrink_backward")
def shrink_backward(grad: Tensor, x: Tensor, width: float) -> Tensor:
    return torch.where(x.abs() > width, grad, 0.0)
