"""A snapshot of all that the model and the loss can reach in Python: to put it back, and to see what changed."""

import collections
import contextlib
import enum
import numbers
import types
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from trainexport._torch import tracing
from trainexport.capture import holders, reachable
from trainexport.capture.holders import ArrayData, GeneratorState, TensorData
from trainexport.capture.reachable import Place

Roots = Iterable[tuple[str, Any]]  # objects, each with its owner in words
_COPY_BUDGET = 64 * 2**20  # bytes
_PLAIN = (numbers.Number, str, bytes, enum.Enum, np.generic, range, frozenset, type(None))


class Snapshot:
    """The values and gradients of the tensors in ``held`` are somebody else's to look after.

    Other tensors and arrays are copied, smallest first, as far as a budget goes. Parameters never are:
    ``safeguards.untouched`` copies those when they are about to be written.
    """

    def __init__(self, roots: Roots, held: Iterable[Tensor]) -> None:
        skipped = {id(tensor) for tensor in held}
        self.tensors: dict[int, TensorData] = {}
        self.arrays: dict[int, ArrayData] = {}
        self.generators: list[GeneratorState] = []
        with tracing.outside_modes():
            self.walk = reachable.Walk(roots)
            for key, place in self.walk.places.items():
                value, kind = place.value, type(place.value)
                if issubclass(kind, Tensor) and key not in skipped and reachable.is_plain(value):
                    self.tensors[key] = TensorData(value)
                elif issubclass(kind, holders.ARRAYS) and not issubclass(kind, np.memmap):
                    self.arrays[key] = ArrayData(value)
                elif reachable.is_generator(value):
                    self.generators.append(GeneratorState(value))
            self._copy_within_budget()

    def _copy_within_budget(self) -> None:
        wanted: list[TensorData | ArrayData] = [*self.arrays.values()]
        wanted += [each for each in self.tensors.values() if not isinstance(each.tensor, nn.Parameter)]
        left = _COPY_BUDGET
        for each in sorted(wanted, key=lambda each: each.nbytes):
            left -= each.nbytes
            if left >= 0:
                each.copy_values()

    def _parts(self) -> Iterator[holders.Holder | TensorData | ArrayData | GeneratorState]:
        for found in self.walk.holders.values():
            for holder, _ in found:
                yield holder
        yield from self.tensors.values()
        yield from self.arrays.values()
        yield from self.generators

    def has_changed(self) -> bool:
        return any(self.walk.empty.values()) or any(part.has_changed() for part in self._parts())

    def restore(self) -> None:
        for container in filter(None, self.walk.empty.values()):
            container.clear()
        with tracing.outside_modes(), torch.no_grad():
            for part in self._parts():
                part.restore()

    def set_gradients_aside(self) -> None:
        """A backward pass would add to them in place."""
        for each in self.tensors.values():
            if each.tensor.is_leaf and each.tensor.grad is not None:
                each.tensor.grad = None


@contextlib.contextmanager
def restoring(roots: Roots, held: Iterable[Tensor]) -> Iterator[Snapshot]:
    snapshot = Snapshot(roots, held)
    try:
        snapshot.set_gradients_aside()
        yield snapshot
    finally:
        snapshot.restore()


Kind = Literal["value", "rewritten", "tensor", "object", "appears", "grows", "shrinks"]


@dataclass(frozen=True)
class Change:
    """How the value at a place differs from one snapshot to the next.

    A "rewritten" value is equal to the old one, but was computed anew. A "tensor" has other values. An "object" is
    another of the same type, of which no more is known.
    """

    place: Place
    kind: Kind


def _compare(before: Snapshot, after: Snapshot, old: Any, new: Any) -> Kind | None:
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


def changes(before: Snapshot, after: Snapshot, captured: Collection[tuple[int, str]]) -> list[Change]:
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


def _are_alike(old: Any, new: Any) -> bool:
    """Whether it makes sense to compare their parts. Two functions, classes or tensors are simply different."""
    if old is new:
        return True
    return type(old) is type(new) and not issubclass(type(new), Tensor | type | types.FunctionType)


def _changes_of_keys(place: Place, earlier: dict[Any, Place], later: dict[Any, Place]) -> Iterator[Change]:
    if earlier.keys() == later.keys():
        return
    added = [child for key, child in later.items() if key not in earlier]
    removed = [child for key, child in earlier.items() if key not in later]
    if any(child.holder and child.holder.is_container for child in (*added, *removed)):
        yield Change(place, "grows" if added else "shrinks")
        return
    yield from (Change(child, "appears") for child in (*added, *removed))
