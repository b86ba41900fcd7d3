"""The stand-in for such a number: a scalar tensor that behaves as an ``int`` or a ``float`` does.

It is not a subclass of either, since C code would then read a stale value without a word. What it cannot do, fails.
"""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from trainexport._torch import fakes
from trainexport.capture import failures
from trainexport.capture.decisions.decider import caller, callers, decider
from trainexport.capture.numbers import files
from trainexport.errors import BuildError

UNKNOWN_TEXT = "<number>"
_NUMPY_NAMES = {"absolute": "abs", "power": "pow", "true_divide": "divide", "rint": "round"}


def scalar(value: Any) -> Tensor | None:
    """Any kind of Python number as an int64 or float64 tensor. None for anything else."""
    if type(value) is Number:
        return value.tensor
    if isinstance(value, np.generic) and value.dtype.kind in "bif":
        value = value.item()
    if isinstance(value, int | torch.SymInt | torch.SymBool):
        return torch.full((), value, dtype=torch.int64)  # type: ignore[arg-type]
    if isinstance(value, float | torch.SymFloat):
        return torch.full((), value, dtype=torch.float64)  # type: ignore[arg-type]
    return None


def as_tensor(value: Any) -> Tensor:
    """A tensor as it is, and a number as its ``scalar``."""
    found = value if isinstance(value, Tensor) else scalar(value)
    assert found is not None, type(value)
    return found


def expect(passed: Tensor, problem: str, error: type[Exception] = ValueError) -> None:
    """Raise where Python would: the batch is refused. There is no guard if the state's scalars always pass."""
    if _may_be_caught(error):
        if not decider().truth(passed):
            failures.raise_as_python_would(error(problem))
    elif (values := decider().values_of(passed)) is None or not values.all():
        torch.ops.aten._assert_async.msg(passed, problem)


def _may_be_caught(error: type[Exception]) -> bool:
    """Whether the traced code names this error, or a base of it, so that raising it may be a path like any other.

    Every module's call in torch has such a handler, which only passes the error on.
    """
    names = {kind.__name__ for kind in error.__mro__}
    codes = [frame.f_code for frame in callers() if frame.f_globals is not vars(torch.nn.modules.module)]
    return any(code.co_exceptiontable and names & set(code.co_names) for code in codes)


def _expect_nonzero(divisor: Tensor) -> None:
    expect(divisor != 0, "division by zero", ZeroDivisionError)


def _unless_too_large(whole: Tensor, rough: Tensor) -> Tensor:
    """Python's integers have no limit, and int64 would wrap around in silence."""
    if not whole.is_floating_point():
        torch.ops.aten._assert_async.msg(rough.abs() < 2.0**63, "a Python integer outgrows 64 bits. Make it a float")
    return whole


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    return left * right if left.is_floating_point() else _unless_too_large(left * right, left.double() * right.double())


def _divide(left: Tensor, right: Tensor) -> Tensor:
    _expect_nonzero(right)
    return left.double() / right.double()


def _nonzero(divisor: Tensor) -> Tensor:
    """Whole numbers cannot be divided by zero at all, even on the side of a branch that is not taken."""
    _expect_nonzero(divisor)
    return divisor if decider().terms.of(divisor).value else divisor + (divisor == 0)


def _power(base: Tensor, exponent: Tensor) -> Tensor:
    """Of whole numbers it is a whole number only for a fixed exponent. Any other may be negative, or overflow."""
    fixed = decider().terms.of(exponent).value
    if fixed is not None and not base.is_floating_point() and isinstance(fixed, int) and fixed >= 0:
        return _unless_too_large(base**fixed, base.double() ** fixed)
    return base.double() ** exponent.double()


_ARITHMETIC: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": _multiply,
    "truediv": _divide,
    "floordiv": lambda left, right: torch.div(left, _nonzero(right), rounding_mode="floor"),
    "mod": lambda left, right: torch.remainder(left, _nonzero(right)),
    "pow": _power,
    "and": operator.and_,
    "or": operator.or_,
}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def _alike(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    return (left, right) if left.dtype == right.dtype else (left.double(), right.double())


class Number:
    """``tensor`` is an int64 or float64 scalar that needs no gradient. ``calls`` adds its ``__torch_function__``."""

    __slots__ = ("_symbol", "tensor")
    __array_priority__ = 1000

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor.to(torch.float64 if tensor.is_floating_point() else torch.int64)
        self._symbol: fakes.Symbolic | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So ``isinstance`` says what it would say of the real number."""
        return float if self.tensor.is_floating_point() else int

    def symbol(self) -> Any:
        """The number as torch's own symbolic one, for an argument that cannot be a tensor."""
        if self._symbol is None:
            self._symbol = torch.ops.aten._local_scalar_dense.default(self.tensor)
        return self._symbol

    def __array_ufunc__(self, function: np.ufunc, method: str, *operands: object, **options: object) -> object:
        tensors = [scalar(each) for each in operands]
        same = getattr(torch, _NUMPY_NAMES.get(function.__name__, function.__name__), None)
        if method != "__call__" or options or same is None or any(each is None for each in tensors):
            self._refuse(f"NumPy's {function.__name__}")
        keeps_whole = function.resolve_dtypes((*[np.dtype(int)] * function.nin, None))[-1].kind != "f"
        is_whole = keeps_whole and not any(each.is_floating_point() for each in tensors)  # type: ignore[union-attr]
        found = same(*(each if is_whole else each.double() for each in tensors))  # type: ignore[union-attr]
        return decider().truth(found) if found.dtype == torch.bool else Number(found)

    def clip(self, min: object = None, max: object = None, **unused: object) -> "Number":
        """What ``numpy.clip`` calls."""
        found = self if min is None else np.maximum(self, min)  # type: ignore[call-overload]
        return found if max is None else np.minimum(found, max)  # type: ignore[call-overload]

    def item(self) -> "Number":
        """As a NumPy number has it."""
        return self

    def __neg__(self) -> "Number":
        return Number(-self.tensor)

    def __pos__(self) -> "Number":
        return self

    def __abs__(self) -> "Number":
        return Number(self.tensor.abs())

    def _whole(self, rounding: Callable[[Tensor], Tensor]) -> "Number":
        return Number(rounding(self.tensor).long()) if self.tensor.is_floating_point() else self

    def __floor__(self) -> "Number":
        return self._whole(torch.floor)

    def __ceil__(self) -> "Number":
        return self._whole(torch.ceil)

    def __trunc__(self) -> "Number":
        return self._whole(torch.trunc)

    def __round__(self, digits: int | None = None) -> "Number":
        if digits is None:
            return self._whole(torch.round)
        rounded = (self.tensor.double() * 10.0**digits).round() / 10.0**digits
        return Number(rounded.to(self.tensor.dtype))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __bool__(self) -> bool:
        return decider().truth(self.tensor != 0)

    def _refuse(self, use: str) -> NoReturn:
        decider().refusal = BuildError(
            f"It needs the value of a number that changes from step to step, for {use}. Such a number may go into "
            "arithmetic, comparisons, the functions of math and tensor operations. To look a value up by it, make the "
            "table a tensor."
        )
        raise decider().refusal  # type: ignore[misc]

    def __float__(self) -> float:
        files.provide_stand_ins(caller())
        self._refuse("a function that is written in C")

    def __int__(self) -> int:
        files.provide_stand_ins(caller())
        return self.__index__()

    def __index__(self) -> int:
        if self.tensor.is_floating_point():
            raise TypeError("'float' object cannot be interpreted as an integer")
        if (found := decider().one_of(self.tensor)) is None:
            self._refuse("the length of a loop, a position in a list or a size")
        return found

    def __hash__(self) -> int:
        """For ``epoch in milestones``: there is a path for each key that it may equal."""
        return next((hash(key) for key in files.possible_keys(caller()) if self == key), id(self))

    def __format__(self, specification: str) -> str:
        return UNKNOWN_TEXT

    def __repr__(self) -> str:
        return UNKNOWN_TEXT

    def __copy__(self) -> "Number":
        return self

    def __deepcopy__(self, memo: object) -> "Number":
        return self


def _arithmetic(function: Callable[[Tensor, Tensor], Tensor], is_reflected: bool) -> Callable[[Number, object], object]:
    def method(self: Number, other: object) -> object:
        if (operand := scalar(other)) is None:
            return NotImplemented
        return Number(function(*_alike(*((operand, self.tensor) if is_reflected else (self.tensor, operand)))))

    return method


def _comparison(name: str) -> Callable[[Number, object], object]:
    def method(self: Number, other: object) -> object:
        if (operand := scalar(other)) is None:
            return NotImplemented
        files.provide_extremes(caller())
        return decider().truth(getattr(torch, name)(*_alike(self.tensor, operand)))

    return method


for _name, _function in _ARITHMETIC.items():
    setattr(Number, f"__{_name}__", _arithmetic(_function, is_reflected=False))
    setattr(Number, f"__r{_name}__", _arithmetic(_function, is_reflected=True))
for _name in _COMPARISONS:
    setattr(Number, f"__{_name}__", _comparison(_name))
