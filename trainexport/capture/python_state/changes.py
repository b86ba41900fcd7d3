"""What differs between two snapshots of Python-side state."""

import collections
import enum
import numbers
import types
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from torch import Tensor

from trainexport.capture.python_state.reachable import Place
from trainexport.capture.python_state.snapshot import Snapshot

_PLAIN = (numbers.Number, str, bytes, enum.Enum, np.generic, range, frozenset, type(None))
Kind = Literal["value", "rewritten", "tensor", "object", "appears", "grows", "shrinks"]


@dataclass(frozen=True)
class Change:
    """How the value at a place differs from one snapshot to the next.

    A "rewritten" value is equal to the old one, but was computed anew. A "tensor" has other values. An "object" is
    another of the same type, of which no more is known.
    """

    place: Place
    kind: Kind


def _compare(before: Snapshot, after: Snapshot, old: object, new: object) -> Kind | None:
    kind = type(new)
    if id(old) in before.tensors and id(new) in after.tensors:
        if not before.tensors[id(old)].equals(after.tensors[id(new)]):
            return "tensor"
    elif id(old) in before.arrays and id(new) in after.arrays:
        if not before.arrays[id(old)].equals(after.arrays[id(new)]):
            return "value"
        return None if old is new else "rewritten"
    if old is new:
        return None
    if issubclass(type(old), Tensor) and issubclass(kind, Tensor):
        return "object"
    if type(old) is not kind:
        return "value"
    if not issubclass(kind, _PLAIN):
        return "object"
    if old != new:
        return "value"
    return "rewritten" if issubclass(kind, float | np.floating) else None


def changes_between(before: Snapshot, after: Snapshot, captured: Collection[tuple[int, str]]) -> list[Change]:
    """``captured`` has the id of each table, with the name in it, whose tensor a graph carries from step to step."""
    found: list[Change] = []
    waiting = collections.deque(zip(before.walk.roots, after.walk.roots, strict=True))
    seen = {(id(old.value), id(new.value)) for old, new in waiting}
    while waiting:
        old, new = waiting.popleft()
        earlier, later = before.walk.children(old), after.walk.children(new)
        found += _changes_of_keys(new, earlier, later)
        for key, child in later.items():
            if key not in earlier or child.holder is None:
                continue
            if (id(child.holder.target), child.key) in captured and issubclass(type(child.value), Tensor):
                kind = None
            else:
                kind = _compare(before, after, earlier[key].value, child.value)
            if kind is not None:
                found.append(Change(child, kind))
            pair = (id(earlier[key].value), id(child.value))
            entered = pair[0] in before.walk.holders or pair[1] in after.walk.holders
            if entered and pair not in seen and _are_alike(earlier[key].value, child.value):
                seen.add(pair)
                waiting.append((earlier[key], child))
    return found


def _are_alike(old: object, new: object) -> bool:
    """Whether it makes sense to compare their parts. Two functions, classes or tensors are simply different."""
    if old is new:
        return True
    return type(old) is type(new) and not issubclass(type(new), Tensor | type | types.FunctionType)


def _changes_of_keys(place: Place, earlier: dict[Hashable, Place], later: dict[Hashable, Place]) -> Iterator[Change]:
    if earlier.keys() == later.keys():
        return
    added = [child for key, child in later.items() if key not in earlier]
    removed = [child for key, child in earlier.items() if key not in later]
    if any(child.holder and child.holder.is_container for child in (*added, *removed)):
        yield Change(place, "grows" if added else "shrinks")
        return
    yield from (Change(child, "appears") for child in (*added, *removed))
