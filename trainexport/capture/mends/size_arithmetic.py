"""Stand-ins, while tracing, for the Python arithmetic that torch's symbolic sizes get wrong in silence.

Each is right at every size, or else reads the size as a plain number, which pins it to the example's.
Each takes the name of the method that it replaces and torch's own version of that, and then the method's arguments.
"""

import contextlib
import math
import sys
from collections.abc import Callable

from torch import SymFloat, SymInt

from trainexport._torch import fakes
from trainexport.capture.expressions import LARGEST_PRODUCT
from trainexport.capture.failures import is_users

Method = Callable[..., object]
SymbolicNumber = SymInt | SymFloat
Number = int | float | SymbolicNumber
_EXACT_IN_A_FLOAT = 2**53
_SHORT_DENOMINATOR = 2**10
_READS_CHARACTERS = ("__len__", "__iter__", "__getitem__", "__contains__", "__hash__", "__eq__", "__ne__", "count")


def _round(name: str, usual: Method, size: SymInt, ndigits: int | None = None) -> SymInt:
    """torch ignores the second argument. Python rounds a tie to the even multiple."""
    if ndigits is None or ndigits >= 0:
        return size
    unit = 10 ** -int(ndigits)
    return (size + unit // 2 - 1 + size // unit % 2) // unit * unit


def _sealed(number: object) -> object:
    """SymPy does not look inside a division."""
    if not isinstance(number, SymFloat):
        return number
    expression = fakes.expression_of(number)
    return number / 1.0 if expression.is_Add or expression.is_Mul or expression.is_Pow else number


def _in_order(name: str, usual: Method, left: SymbolicNumber, right: object) -> object:
    """SymPy regroups sums and products of floats. That changes last bits, and so what ``int`` or ``ceil`` gives."""
    return usual(_sealed(left), _sealed(right))


def _truncation(name: str, usual: Method, number: SymFloat) -> object:
    """torch simplifies ``int(a / b)`` to ``a // b``, which differs below zero."""
    return usual(number if fakes.is_always_true(number >= 0) else number / 1.0)


def _has_few_digits(number: Number) -> bool:
    if isinstance(number, float):
        return (number * _SHORT_DENOMINATOR).is_integer()
    return isinstance(number, int | SymInt)


def _floor_division(name: str, usual: Method, size: SymbolicNumber, other: object) -> object:
    """torch merges ``a // b // c`` into ``a // (b * c)``, which differs for a negative ``c``.

    Of floats it takes the floor of the rounded quotient, so that ``1 // 0.1`` is 10 where Python has 9.
    """
    if not isinstance(other, Number):
        return NotImplemented
    dividend, divisor = (other, size) if name == "__rfloordiv__" else (size, other)
    if isinstance(size, SymInt) and isinstance(other, int | SymInt):
        if not fakes.is_true_for_example(divisor < 0):
            return usual(size, other)
        return -dividend // -int(divisor)  # type: ignore[operator]
    is_power_of_two = isinstance(divisor, int | float) and math.frexp(divisor)[0] == 0.5
    if is_power_of_two or (_has_few_digits(dividend) and _has_few_digits(divisor)):
        return usual(size, other)
    return float(dividend) // float(divisor)


def _remainder(name: str, usual: Method, size: SymbolicNumber, other: object) -> object:
    """torch takes every remainder for a whole number, and simplifies what follows accordingly."""
    if isinstance(other, Number) and any(isinstance(each, float | SymFloat) for each in (size, other)):
        return getattr(float(size), name)(float(other))
    return usual(size, other)


def _exact_power(name: str, usual: Method, size: SymInt, other: int | SymInt, *modulus: int) -> object:
    """A size expression takes powers in floating point. Comparing the result makes that limit a constraint."""
    if modulus:
        return pow(int(size), int(other), int(*modulus))
    found = usual(size, other)
    is_product = name == "__pow__" and isinstance(other, int) and other <= LARGEST_PRODUCT
    if not isinstance(found, SymInt) or is_product or abs(found) < _EXACT_IN_A_FLOAT:  # type: ignore[arg-type]
        return found
    return getattr(int(size), name)(int(other))


class _SizeText(str):
    """A size's text. A message may hold it and leave the size dynamic, but reading its characters pins the size."""

    size: SymbolicNumber

    def real(self) -> str:
        return str(int(self.size) if isinstance(self.size, SymInt) else float(self.size))

    def __int__(self) -> int:
        return int(self.real())

    def __float__(self) -> float:
        return float(self.real())


def _on_real_text(name: str) -> Method:
    return lambda text, *args: getattr(text.real(), name)(*args)


for _name in _READS_CHARACTERS:
    setattr(_SizeText, _name, _on_real_text(_name))


def _text(name: str, usual: Method, size: SymbolicNumber) -> object:
    if not is_users(sys._getframe(2).f_code.co_filename):  # the caller of the method
        return usual(size)
    text = _SizeText(usual(size))
    text.size = size
    return text


_SUMS_AND_PRODUCTS = ("__add__", "__radd__", "__sub__", "__rsub__", "__mul__", "__rmul__")
_STAND_INS: dict[tuple[type, str], Method] = {
    (SymInt, "__round__"): _round,
    (SymInt, "__pow__"): _exact_power,
    (SymInt, "__rpow__"): _exact_power,
    (SymFloat, "__trunc__"): _truncation,
    **{(kind, name): _text for kind in (SymInt, SymFloat) for name in ("__str__", "__repr__")},
    **{(kind, name): _floor_division for kind in (SymInt, SymFloat) for name in ("__floordiv__", "__rfloordiv__")},
    **{(kind, name): _remainder for kind in (SymInt, SymFloat) for name in ("__mod__", "__rmod__")},
    **{(kind, name): _in_order for kind in (SymInt, SymFloat) for name in _SUMS_AND_PRODUCTS},
}


def _method(kind: type, name: str, stand_in: Method) -> Method:
    usual = getattr(kind, name)
    return lambda *args: stand_in(name, usual, *args)


def as_in_python() -> contextlib.AbstractContextManager[None]:
    """A context in which symbolic sizes have the stand-ins."""
    methods = {(kind, name): _method(kind, name, stand_in) for (kind, name), stand_in in _STAND_INS.items()}
    for kind in (SymInt, SymFloat):
        methods[kind, "__divmod__"] = lambda a, b: (a // b, a % b)
        methods[kind, "__rdivmod__"] = lambda b, a: (a // b, a % b)
    return fakes.replacing_arithmetic(methods)
