"""The answers that one trace gives where Python asks for a value that only a run will know."""

import contextlib
import contextvars
import itertools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import FrameType
from typing import Literal

import numpy as np
import sympy
import torch
from torch import Tensor

from trainexport import errors
from trainexport._torch import fakes, reading
from trainexport.artifact.signature import OTHER_WEIGHTS
from trainexport.capture.decisions import samples
from trainexport.capture.decisions.samples import Condition, Range
from trainexport.capture.decisions.terms import Term, Terms
from trainexport.capture.failures import is_users
from trainexport.capture.source_lines import Line
from trainexport.errors import BuildError

MAX_PATHS = 64
_MAX_DECISIONS = 2000
_TOO_LARGE = 2**30  # libraries branch on a tensor of 2**31 elements, and the check could not run that side
_OURS = f"{Path(errors.__file__).parent}{os.sep}"
_BUILDER = f"{_OURS}builder"
_ACTIVE: contextvars.ContextVar["Decider | None"] = contextvars.ContextVar("decider", default=None)

# Which branches on sizes get both their sides: none, those that the sizes' ranges leave open, or also those that
# only a size of 1 would take. Any other becomes a constraint on the sizes.
SizeBranches = Literal["none", "open", "all"]


class Retrace(BaseException):
    """Something was learnt that the trace should have known from its start. The user's code must not catch this."""


@dataclass(frozen=True)
class Site:
    """A line of the traced code."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        """It holds no local path, so an artifact may keep it."""
        return f"line {self.line} of {Path(self.file).name}, in {self.function}"


def caller() -> FrameType:
    """The innermost frame that is not trainexport's own."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    return frame


def callers() -> Iterator[FrameType]:
    """The frames of the traced code that are running, from the innermost outwards, and none of the build's caller."""
    frame: FrameType | None = caller()
    while frame is not None and not frame.f_code.co_filename.startswith(_BUILDER):
        if not frame.f_code.co_filename.startswith(_OURS) and not reading.is_machinery(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def users_line() -> Line | None:
    """The innermost line that is running outside torch. There is none in a model that only has torch's own layers."""
    frame = next((frame for frame in callers() if is_users(frame.f_code.co_filename)), None)
    return None if frame is None else Line(frame.f_code.co_filename, frame.f_lineno)


@dataclass(frozen=True)
class Decision:
    """``refusal`` is set if the other side is not to be traced, and says why.

    ``size`` is the condition if it is one on sizes, and ``is_unusual_size`` says that the example goes the other way.
    """

    site: Site
    outcome: bool
    about: Literal["numbers", "sizes", "data"]
    refusal: str = ""
    size: str = ""
    is_unusual_size: bool = False


@dataclass
class Lessons:
    """What earlier traces have shown.

    Attributes:
        raising: The sides that raise at once, with the error in words.
        pinned: The conditions on sizes whose other side could not be traced.
        set_up: The branches that a first call makes on each of many weights, as Prodigy asks which ones are zeros.
            Only the side that the build's own weights take is traced.
        followed_sizes: Whether a branch on sizes was followed on both sides.
        differs_at_one: Whether a branch that was not followed would go the other way at size 1.
    """

    size_branches: SizeBranches = "open"
    raising: dict[tuple[Site, bool], str] = field(default_factory=dict)
    pinned: set[str] = field(default_factory=set)
    set_up: set[Site] = field(default_factory=set)
    followed_sizes: bool = False
    differs_at_one: bool = False


class Decider:
    """Answers as the ``script`` says, and beyond its end takes a side of its own choice.

    ``sizes`` has each symbol's least size, its greatest and the example's.
    """

    def __init__(
        self,
        script: Sequence[bool],
        terms: Terms,
        ranges: Mapping[str, Range],
        sizes: Mapping[sympy.Symbol, tuple[int, int | None, int]],
        lessons: Lessons,
    ) -> None:
        self.terms, self._script, self._ranges, self._sizes, self._lessons = terms, script, ranges, sizes, lessons
        self.decisions: list[Decision] = []
        self.tests: list[Tensor] = []  # the boolean of each decision
        self.conditions: list[Condition] = []  # those on the state's scalars
        self.consulted: set[str] = set()
        self.answers: list[tuple[Site, bool]] = []  # each time that a value of the data was asked about
        self.refusal: BuildError | None = None  # kept here too, as NumPy raises an error of its own in its place
        self._on_sizes: list[sympy.Basic] = []
        self._known: dict[object, bool] = {}

    @contextlib.contextmanager
    def deciding(self) -> Iterator[None]:
        token = _ACTIVE.set(self)
        try:
            yield
        finally:
            _ACTIVE.reset(token)

    def _site(self) -> Site:
        frame = caller()
        return Site(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)

    def _choose(self, test: Tensor, about: Literal["numbers", "sizes", "data"], sides: list[bool]) -> bool:
        """``sides`` are the outcomes that can happen, with the one to take first."""
        site, position = self._site(), len(self.decisions)
        if position >= _MAX_DECISIONS:
            raise BuildError(
                f"It is asked for a value more than {_MAX_DECISIONS} times, as a loop that runs until a value is "
                "reached is. Give the loop a fixed length."
            )
        sides = [side for side in sides if (site, side) not in self._lessons.raising] or sides
        outcome = self._script[position] if position < len(self._script) else sides[0]
        refusal = ""
        if (not outcome) not in sides:
            unreached = f"The step would take a branch at {site}, for which the build found no state"
            refusal = self._lessons.raising.get((site, not outcome), unreached)
        self.decisions.append(Decision(site, outcome, about, refusal))
        self.tests.append(test)
        return outcome

    def values_of(self, tensor: Tensor) -> np.ndarray | None:
        """Values that a scalar takes on this path, or None if it depends on the data."""
        term = self.terms.of(tensor)
        if term.variables is None:
            return None
        self.consulted |= term.variables
        return samples.values_of(term, self.conditions, self._ranges)

    def truth(self, test: Tensor, identity: object = None) -> bool:
        """The answer to ``bool(test)``, for a boolean scalar."""
        term = self.terms.of(test)
        identity = term if identity is None else identity
        if identity not in self._known:
            is_data = term.variables is None
            self._known[identity] = self._on_data(test) if is_data else self._on_numbers(test, term)
        if term.variables is None:
            self.answers.append((self._site(), self._known[identity]))
        return self._known[identity]

    def _on_data(self, test: Tensor) -> bool:
        site = self._site()
        if site not in self._lessons.set_up or (outcome := self.terms.at_build(test)) is None:
            return self._choose(test, "data", [True, False])
        outcome = self._choose(test, "data", [outcome])
        self.decisions[-1] = replace(self.decisions[-1], refusal=f"{OTHER_WEIGHTS} {site}. Build from these weights")
        return outcome

    def _on_numbers(self, test: Tensor, term: Term) -> bool:
        keys = term.variables or frozenset()
        self.consulted |= keys
        if all(self._ranges[key].low == self._ranges[key].high for key in keys):
            return bool(samples.values_of(term, (), self._ranges)[0])
        sides = [side for side in (False, True) if samples.solve(keys, [*self.conditions, (term, side)], self._ranges)]
        outcome = self._choose(test, "numbers", sides or [False])
        self.conditions.append((term, outcome))
        return outcome

    def sizes_where(self, *more: sympy.Basic) -> dict[sympy.Symbol, int] | None:
        """Sizes at which this path's conditions on sizes hold, and these too. The example's are tried first."""
        conditions = [*self._on_sizes, *more]
        symbols = sorted({symbol for each in conditions for symbol in each.free_symbols}, key=str)
        literals = sorted({abs(int(number)) for each in conditions for number in each.atoms(sympy.Integer)})
        choices = []
        for symbol in symbols:
            low, high, example = self._sizes[symbol]
            near = [example, example + 1, 2, 3, *(n + step for n in literals for step in (0, 1, -1)), 1]
            choices.append([size for size in dict.fromkeys(near) if low <= size <= (high or size)])
        for chosen in itertools.islice(itertools.product(*choices), 500):
            found = dict(zip(symbols, chosen, strict=True))
            with contextlib.suppress(ArithmeticError, AssertionError):
                if all(each.subs(found) == sympy.true for each in conditions):
                    return found
        return None

    def truth_of_sizes(self, test: torch.SymBool) -> bool | None:
        """The answer to ``bool(test)``, or None to let torch assume what the example's sizes give."""
        expression, lessons = fakes.expression_of(test), self._lessons
        symbols = expression.free_symbols
        if expression in self._known:
            return self._known[expression]
        if not symbols or symbols - self._sizes.keys() or str(expression) in lessons.pinned:
            return None
        if any(abs(number) >= _TOO_LARGE for number in expression.atoms(sympy.Integer)):
            return None
        usual = expression.subs({symbol: self._sizes[symbol][2] for symbol in symbols}) == sympy.true
        stated = {True: expression, False: sympy.Not(expression)}
        sides = [side for side in (not usual, usual) if self.sizes_where(stated[side]) is not None]
        if lessons.size_branches == "none" or sides in ([usual], []):
            return None
        if fakes.is_always_true(test if usual else torch.sym_not(test)):
            at_one = self.sizes_where(stated[not usual]) or {}
            if 1 not in at_one.values():
                return None  # torch has assumed it already
            lessons.differs_at_one = True
            if lessons.size_branches == "open":
                return None
        lessons.followed_sizes = True
        # The example's side comes last. The other often only raises, and then that one trace is all that is lost.
        outcome = self._choose(torch.full((), test, dtype=torch.bool), "sizes", sides)  # type: ignore[call-overload]
        self.decisions[-1] = replace(self.decisions[-1], size=str(expression), is_unusual_size=outcome != usual)
        self._known[expression] = outcome
        self._on_sizes.append(stated[outcome])
        return outcome

    def one_of(self, tensor: Tensor) -> int | None:
        """A whole number's value, with a path for each that it may have. None if there are too many."""
        values = self.values_of(tensor)
        distinct = [] if values is None else np.unique(values).tolist()
        if len(distinct) > MAX_PATHS:
            return None
        return next((int(value) for value in distinct if self.truth(tensor == value)), None)


def decider() -> Decider:
    """The one of the trace that is running."""
    found = _ACTIVE.get()
    if found is None:
        raise BuildError("A number that was computed while tracing was kept outside the state, and used afterwards.")
    return found
