"""Giving a file of the traced code its own ``float``, ``int``, ``min``, ``max``, ``len`` and ``math``.

Python's own insist on a real number. They are replaced only in the globals of the files that prove to need that, so
that torch and everything else in the process keep the real ones.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Literal

from trainexport._torch import reading
from trainexport.capture.decisions.decider import Retrace

_ABSENT = object()
Globals = dict[str, Any]
Need = Literal["numbers", "len"]


@dataclass
class Files:
    """``tables`` are the globals that get stand-ins, by their id and by which ones they get."""

    tables: dict[tuple[int, Need], Globals] = field(default_factory=dict)

    @contextlib.contextmanager
    def with_stand_ins(self, stand_ins_for: Callable[[Globals, Need], Globals]) -> Iterator[None]:
        token, replaced = _ACTIVE.set(self), []
        try:
            for (_, need), table in self.tables.items():
                for name, stand_in in stand_ins_for(table, need).items():
                    replaced.append((table, name, table.get(name, _ABSENT)))
                    table[name] = stand_in
            yield
        finally:
            for table, name, original in replaced:
                table.pop(name) if original is _ABSENT else table.update({name: original})
            _ACTIVE.reset(token)


_ACTIVE: contextvars.ContextVar[Files | None] = contextvars.ContextVar("files", default=None)


def provide_stand_ins(frame: FrameType, need: Need = "numbers") -> None:
    """Trace again with stand-ins in this frame's file, unless it has them."""
    files = _ACTIVE.get()
    if files and (id(frame.f_globals), need) not in files.tables and not reading.is_machinery(frame.f_code.co_filename):
        files.tables[id(frame.f_globals), need] = frame.f_globals
        raise Retrace


def provide_extremes(frame: FrameType) -> None:
    """A comparison may come from ``min`` or ``max``, which need no branch."""
    if not {"min", "max"}.isdisjoint(frame.f_code.co_names):
        provide_stand_ins(frame)


def _whole_keys(containers: Iterable[object]) -> set[int]:
    """The integers among the keys of those that are dicts or sets."""
    tables = [each for each in containers if issubclass(type(each), dict | set | frozenset)]
    return {key for table in tables for key in table if type(key) is int}  # type: ignore[attr-defined]


def possible_keys(frame: FrameType) -> list[int]:
    """The keys that code may look a number up under: those of the dicts and sets that it names, or that it writes."""
    names = frame.f_code.co_names
    near = [*frame.f_locals.values(), *(frame.f_globals.get(name) for name in names)]
    for _ in range(2):  # as in self.settings.milestones
        tables = [getattr(each, "__dict__", None) for each in near if type(each).__dictoffset__]
        near += [table[name] for table in tables if isinstance(table, dict) for name in names if name in table]
    near += [part for each in near if type(each) is dict for part in each.values()]
    written = [each if type(each) in (tuple, frozenset) else (each,) for each in frame.f_code.co_consts]
    in_code = [set(each) for each in written if len(each) > 1 or not _whole_keys(near)]
    return sorted(_whole_keys([*near, *in_code]))
