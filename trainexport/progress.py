"""Where a long build stands, shown on a terminal. Elsewhere nothing is printed."""

import contextlib
import contextvars
import sys
import time
from collections.abc import Callable, Iterator, Sequence

_QUIET_SECONDS = 5  # a build that ends sooner shows nothing


class _Display:
    """Each stage leaves a line with its time. The line of the one that is running counts the trials of its check."""

    def __init__(self, stages: Sequence[str], clock: Callable[[], float]) -> None:
        self._stages, self._clock, self._began = list(stages), clock, clock()
        self._stage, self._stage_began, self._trials = "", self._began, 0
        self._has_line = False

    def _show(self) -> None:
        now = self._clock()
        if self._stage and now - self._began >= _QUIET_SECONDS:
            place = f"[{self._stages.index(self._stage) + 1}/{len(self._stages)}] {self._stage}"
            trials = f", trial {self._trials}" if self._trials else ""
            print(f"\r{place}{trials} ({now - self._stage_began:.0f} s)", end="", file=sys.stderr, flush=True)
            self._has_line = True

    def enter(self, stage: str) -> None:
        self._show()
        if self._has_line:
            print(file=sys.stderr, flush=True)
        self._stage, self._stage_began, self._trials, self._has_line = stage, self._clock(), 0, False
        self._show()

    def count_trial(self) -> None:
        self._trials += 1
        self._show()


_ACTIVE: contextvars.ContextVar[_Display | None] = contextvars.ContextVar("progress", default=None)


@contextlib.contextmanager
def showing(stages: Sequence[str], clock: Callable[[], float] = time.monotonic) -> Iterator[None]:
    """A context in which a build goes through these stages. It may come back to an earlier one."""
    token = _ACTIVE.set(_Display(stages, clock) if sys.stderr and sys.stderr.isatty() else None)
    try:
        yield
    finally:
        enter("")
        _ACTIVE.reset(token)


def enter(stage: str) -> None:
    if display := _ACTIVE.get():
        display.enter(stage)


def count_trial() -> None:
    if display := _ACTIVE.get():
        display.count_trial()
