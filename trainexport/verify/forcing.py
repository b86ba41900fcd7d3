"""Sending eager code down a path that no batch at hand would take."""

import contextlib
import math
import operator
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from trainexport._torch import reading
from trainexport.capture.decisions.decider import Site, caller
from trainexport.verify.sides import Refused

_ARITHMETIC = ("add", "sub", "mul", "truediv", "pow", "radd", "rsub", "rmul", "rtruediv", "rpow", "neg", "abs")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "bool")


def _steered_type(real: type, answer: Callable[[bool], bool]) -> type:
    """A float or an int that was read from a tensor. It has its true value, and only comparisons of it are steered."""

    def arithmetic(name: str) -> Callable[..., object]:
        def method(self: Any, *other: object) -> object:
            found = getattr(real, name)(self, *other)
            return type(self)(found) if type(found) is real else found

        return method

    def comparison(name: str) -> Callable[..., object]:
        return lambda self, *other: answer(
            bool(real(self) if name == "bool" else getattr(operator, name)(real(self), *map(float, other)))
        )

    methods: dict[str, object] = {f"__{name}__": arithmetic(f"__{name}__") for name in _ARITHMETIC}
    methods |= {f"__{name}__": comparison(name) for name in _COMPARISONS}
    return type(real.__name__, (real,), methods | {"__hash__": real.__hash__})


@contextlib.contextmanager
def answering(answers: Sequence[tuple[Site, bool]]) -> Iterator[None]:
    """A context in which the questions about tensors' values that these lines ask get these answers, in order.

    Raises Refused unless each line asked just as often as there are answers for it.
    """
    waiting: dict[tuple[str, int], deque[bool]] = defaultdict(deque)
    for site, outcome in answers:
        waiting[site.file, site.line].append(outcome)
    surplus = []

    def answer(true: bool) -> bool:
        frame = caller()
        if (left := waiting.get((frame.f_code.co_filename, frame.f_lineno))) is None:
            return true
        if not left:
            surplus.append(true)
        return left.popleft() if left else true

    asking: list[object] = []

    def once(method: Callable[[Any, Any], object]) -> Callable[[Any, Any], object]:
        """A function mode that handles the usual method calls ours again, and that is still the same question."""

        def outermost(usual: Callable[[Any], object], value: object) -> object:
            if asking:
                return usual(value)
            asking.append(value)
            try:
                return method(usual, value)
            finally:
                asking.pop()

        return outermost

    steered = {real: _steered_type(real, answer) for real in (float, int)}

    def item(usual: Callable[[Tensor], Any], tensor: Tensor) -> object:
        value = usual(tensor)
        if not any(caller().f_code.co_filename == file for file, _ in waiting):
            return value
        return answer(value) if isinstance(value, bool) else steered.get(type(value), type(value))(value)

    def question(usual: Callable[[Any], bool], value: object) -> bool:
        return answer(usual(value))

    with (
        reading.replacing_methods(Tensor, {"item": once(item), "__bool__": once(question)}),
        reading.replacing_methods(math, dict.fromkeys(("isfinite", "isnan", "isinf"), question)),
    ):
        yield
    if surplus or any(waiting.values()):
        raise Refused("the code cannot be steered")
