"""The line of the user's code behind each operator, for a build's messages. An artifact holds none of this."""

import contextlib
import contextvars
import linecache
from collections.abc import Iterator
from dataclasses import dataclass

from trainexport.errors import layer_in_words

_OF_OPERATORS: contextvars.ContextVar[dict[tuple[str, str], "Line"] | None] = contextvars.ContextVar(
    "lines", default=None
)


@dataclass(frozen=True)
class Line:
    file: str
    number: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.number).strip()
        return f" at {self.file}:{self.number}" + (f" (`{text}`)" if text else "")


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    """A context in which ``note`` keeps what it is told."""
    token = _OF_OPERATORS.set({})
    try:
        yield
    finally:
        _OF_OPERATORS.reset(token)


def note(op: str, layer: str, line: Line | None) -> None:
    if line is not None and (known := _OF_OPERATORS.get()) is not None:
        known.setdefault((op, layer), line)


def place_of(op: str, layer: str) -> str:
    """Where a node came from, in words: its layer and, during a build, its line."""
    known = _OF_OPERATORS.get() or {}
    return f"{layer_in_words(layer)}{known.get((op, layer)) or known.get((f'{op}.default', layer)) or ''}"
