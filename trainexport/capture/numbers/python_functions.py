"""Stand-ins for ``float``, ``int``, ``min``, ``max`` and ``math``. On real numbers they are Python's own."""

import builtins
import functools
import math
import operator
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainexport._torch import fakes, reading
from trainexport.capture.decisions.decider import decider
from trainexport.capture.decisions.terms import is_single
from trainexport.capture.numbers.files import Globals, Need
from trainexport.capture.numbers.number import Number, expect, scalar


def _is_unknown(value: object) -> bool:
    """A size that is computed from the inputs' sizes alone is left to torch."""
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return fakes.depends_on_data(value)
    return type(value) is Number or (reading.is_being_traced(value) and is_single(value))


def _operand(value: Any) -> Tensor:
    found = scalar(value.item() if isinstance(value, Tensor) else value)
    if found is None:
        raise TypeError(f"must be real number, not {type(value).__name__}")
    return found


class _LikeBuiltin(type):
    """The class of a stand-in for a type, which is that type to ``isinstance``, to ``==`` and to NumPy."""

    real: type

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, cls.real)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, cls.real)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.real

    def __hash__(cls) -> int:
        return hash(cls.real)

    def __getattr__(cls, name: str) -> object:
        return np.dtype(cls.real) if name == "dtype" else getattr(cls.real, name)

    def __call__(cls, *args: Any, **kwargs: Any) -> object:
        if len(args) != 1 or not _is_unknown(args[0]):
            return cls.real(*args, **kwargs)
        value = args[0].item() if isinstance(args[0], Tensor) else args[0]
        if not _is_unknown(value):
            return cls.real(value)
        if cls.real is int and isinstance(value, torch.SymInt):
            return value
        return Number(_operand(value).double()) if cls.real is float else math.trunc(Number(_operand(value)))


def real_type(value: object) -> object:
    """``float`` or ``int`` for its stand-in, which may be given as a dtype. Anything else stays as it is."""
    return value.real if type(value) is _LikeBuiltin else value


def _extreme(real: Callable[..., Any], is_better: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def better(best: Any, other: Any) -> Any:
        if not isinstance(best, Tensor) and not isinstance(other, Tensor):
            first, second = _operand(best), _operand(other)
            return Number(torch.where(is_better(second, first), second, first))
        return torch.where(is_better(other, best), other, best)

    def extreme(*args: Any, **kwargs: Any) -> Any:
        items = list(args[0]) if len(args) == 1 else list(args)
        are_scalars = all(is_single(each) or isinstance(each, int | float | fakes.Symbolic) for each in items)
        if kwargs or not are_scalars or not any(map(_is_unknown, items)):
            return real(items, **kwargs)
        return functools.reduce(better, items)

    return extreme


def _log(value: Tensor, base: Tensor | None = None) -> Tensor:
    return value.log() if base is None else value.log() / base.log()


def _is_close(left: Tensor, right: Tensor, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> Tensor:
    return (left == right) | ((left - right).abs() <= (rel_tol * left.abs().maximum(right.abs())).clamp(min=abs_tol))


_SAME_IN_TORCH = (
    "sqrt exp expm1 log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh erf erfc pow hypot copysign fmod "
    "isnan isinf isfinite lgamma"
)
_MATH: dict[str, Callable[..., Tensor]] = {name: getattr(torch, name) for name in _SAME_IN_TORCH.split()}
_MATH |= {"log": _log, "fabs": torch.abs, "isclose": _is_close}
_DOMAINS: dict[str, Callable[[Tensor], Tensor]] = {  # true where Python raises
    "sqrt": lambda value: value < 0,
    "log1p": lambda value: value <= -1,
    **dict.fromkeys(("log", "log2", "log10"), lambda value: value <= 0),
    **dict.fromkeys(("asin", "acos"), lambda value: value.abs() > 1),
}


_OVERFLOWING = ("exp", "expm1", "sinh", "cosh")


def _math_function(name: str) -> Callable[..., object]:
    def function(*args: Any, **kwargs: Any) -> object:
        if not any(map(_is_unknown, args)):
            return getattr(math, name)(*args, **kwargs)
        if name not in _MATH:  # it rounds to a whole number
            return getattr(math, name)(Number(_operand(args[0])))
        operands = [_operand(each).double() for each in args]
        if name in _DOMAINS:
            expect(~_DOMAINS[name](operands[0]), f"math.{name} is given a number outside its domain")
        found = _MATH[name](*operands, **kwargs)
        if name in _OVERFLOWING:
            expect(~found.isinf() | operands[0].isinf(), "math range error", OverflowError)
        return decider().truth(found) if found.dtype == torch.bool else Number(found)

    return function


_FUNCTIONS = {name: _math_function(name) for name in (*_MATH, "floor", "ceil", "trunc")}
_MATH_MODULE = types.ModuleType("math")
vars(_MATH_MODULE).update(vars(math) | _FUNCTIONS)
_BUILT_IN = {
    "float": _LikeBuiltin("float", (), {"real": float}),
    "int": _LikeBuiltin("int", (), {"real": int}),
    "min": _extreme(builtins.min, operator.lt),
    "max": _extreme(builtins.max, operator.gt),
}
_BY_IDENTITY = {id(math): _MATH_MODULE} | {id(getattr(math, name)): each for name, each in _FUNCTIONS.items()}


def _length(value: Any) -> Any:
    """Python's own makes a plain number of a dynamic size, which pins it."""
    return value.shape[0] if isinstance(value, Tensor) and value.dim() else len(value)


def stand_ins_for(table: Globals, need: Need) -> Globals:
    """What to put into a file's globals. It may have imported ``math`` or its functions under any name."""
    if need == "len":
        return {} if "len" in table else {"len": _length}
    found: Globals = {name: stand_in for name, stand_in in _BUILT_IN.items() if name not in table}
    return found | {name: _BY_IDENTITY[id(value)] for name, value in table.items() if id(value) in _BY_IDENTITY}
