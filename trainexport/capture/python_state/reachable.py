"""Walking from the model and the loss to every Python object that their code can get at."""

import collections
import dis
import functools
import inspect
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from trainexport._torch import modules
from trainexport.capture.python_state import holders
from trainexport.capture.python_state.holders import Holder
from trainexport.objects.tree import MAX_ITEMS, is_library, is_open, slots_of

Root = tuple[str, object]  # where a walk starts: its owner in words, and the object
_Titled = tuple[Holder, str | None]  # a holder, and the title of the places in it

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_CONTAINERS = frozenset({dict, collections.OrderedDict, list, set})
_UNNAMED_STEPS = (modules.PARAMETERS, modules.BUFFERS, modules.CHILDREN, "__self__", "__func__")
_CELL_CONTENTS = vars(types.CellType)["cell_contents"]
_MEMO = type(functools.cache(len))


@dataclass(slots=True, eq=False, repr=False)
class Place:
    """Where a value was found: under ``key`` in a holder of the value at ``parent``. A root has neither.

    ``title`` is a root's owner, such as "the loss". Elsewhere it starts the name afresh, as a class's name does.
    """

    value: Any
    parent: "Place | None" = None
    holder: Holder | None = None
    key: Hashable = None
    title: str | None = None

    @property
    def owner(self) -> str:
        return self.parent.owner if self.parent else str(self.title)

    @property
    def name(self) -> str:
        """The dotted path from the root or the last title, as the user would write it."""
        if self.parent is None:
            return ""
        start = self.parent.name if self.title is None else self.title
        if self.key in _UNNAMED_STEPS:
            return start
        end = str(self.key) if isinstance(self.key, str | int) else f"<{type(self.key).__name__}>"
        return f"{start}.{end}" if start else end

    def current(self) -> Any:
        """The value that is here now."""
        if self.parent is None or self.holder is None:
            return self.value
        return self.parent.current()[self.key] if self._is_in_tuple() else self.holder.read().get(self.key)

    def put(self, value: object) -> None:
        """Put a value here, if that can be done. A tuple around it is made anew."""
        if self.parent is not None and self._is_in_tuple():
            old = self.parent.current()
            items = [value if position == self.key else item for position, item in enumerate(old)]
            self.parent.put(tuple.__new__(type(old), items))
        elif self.holder is not None and not isinstance(self.holder, holders.Immutable):
            self.holder.write({**self.holder.read(), self.key: value})

    def _is_in_tuple(self) -> bool:
        is_item = isinstance(self.holder, holders.Immutable) and self.holder.is_container
        return is_item and self.parent is not None and issubclass(type(self.parent.value), tuple)

    def __repr__(self) -> str:
        return f"{self.name!r} of {self.owner}" if self.name else self.owner


def _is_installed(table: dict[str, object]) -> bool:
    """Whether these are the globals of a file in an installed package."""
    file = str(table.get("__file__"))
    return "site-packages" in file or "dist-packages" in file


@functools.lru_cache(maxsize=8192)
def _names_in(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals that some code names, and all its names, with those of the functions that it defines."""
    named = [step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")]
    every = list(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            inner_named, inner_every = _names_in(inner)
            named += inner_named
            every += inner_every
    return tuple(dict.fromkeys(named)), tuple(dict.fromkeys(every))


class Walk:
    """Breadth first, so that each object is known by its shortest name. No code of the objects' own is run.

    That is why this package tests ``issubclass(type(value), kind)``: ``isinstance`` may ask the value for its class.
    ``holders`` has the holders of each object that was entered, by its id. Each has a title, as a ``Place`` does.
    An ``empty`` container needs none, which saves most of the work: each layer has a dozen unused tables of hooks.
    """

    def __init__(self, roots: Iterable[Root]) -> None:
        self.roots = [Place(value, title=owner) for owner, value in roots]
        self.places: dict[int, Place] = {}
        self.holders: dict[int, list[_Titled]] = {}
        self.empty: dict[int, dict | list | set] = {}
        self._slots: Callable[[type], dict] = functools.cache(slots_of)
        waiting: collections.deque[Place] = collections.deque()
        for root in self.roots:
            if self.places.setdefault(id(root.value), root) is root:
                waiting.append(root)
        while waiting:
            place = waiting.popleft()
            self.holders[id(place.value)] = found = list(self._holders_of(place.value))
            for holder, title in found:
                if len(holder.saved) > MAX_ITEMS:
                    continue
                for key, value in holder.saved.items():
                    if type(value) in _CONTAINERS and not value:
                        self.empty[id(value)] = value
                    elif type(value) not in _ATOMS and id(value) not in self.places:
                        self.places[id(value)] = child = Place(value, place, holder, key, title)
                        waiting.append(child)

    def children(self, place: Place) -> dict[Hashable, Place]:
        """The places inside a place's value, under keys that are the same in another walk."""
        return {
            (type(holder), title, key): Place(value, place, holder, key, title)
            for holder, title in self.holders.get(id(place.value), ())
            for key, value in holder.saved.items()
        }

    def every_place(self) -> Iterator[Place]:
        """Each place that holds a value. ``places`` has only the first for each object."""
        for parent in self.places.values():
            yield from self.children(parent).values()

    def _holders_of(self, value: Any) -> Iterator[_Titled]:
        kind = type(value)
        if kind is types.FunctionType:
            yield from self._of_function(value)
        elif issubclass(kind, type):
            if not is_library(vars(value).get("__module__", "builtins")):
                yield holders.ClassAttributes(value), value.__name__
                yield holders.Immutable({base.__name__: base for base in value.__bases__}), ""
        elif not issubclass(kind, types.ModuleType):
            for holder in (*_of_builtin(value), *self._of_instance(value)):
                yield holder, None

    def _of_instance(self, value: object) -> Iterator[Holder]:
        kind = type(value)
        is_users = not is_library(kind.__module__)
        if is_open(kind) or issubclass(kind, Tensor):
            if kind.__dictoffset__:
                yield holders.Attributes(object.__getattribute__(value, "__dict__"))
            elif kind.__module__ == "_thread" and hasattr(value, "__dict__"):
                yield holders.Attributes(vars(value))
            if slots := self._slots(kind):
                yield holders.Slots(value, slots)
        if is_users:
            yield holders.Immutable({"__class__": kind})

    def _of_function(self, function: types.FunctionType) -> Iterator[_Titled]:
        """A library's function is entered only for what it wraps."""
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            yield holders.Slots(cell, {name: _CELL_CONTENTS}), ""
        table = function.__globals__
        if is_library(table.get("__name__")):
            return
        yield holders.Attributes(vars(function)), function.__name__
        yield holders.Defaults(function), function.__name__
        named, every = _names_in(function.__code__)
        yield from self._of_file(table, named, every, set())
        if not _is_installed(table):  # a file may also be imported inside the function
            imported = [sys.modules[name] for name in every if name in sys.modules]
            yield from self._of_imported(imported, every, set())

    def _of_file(
        self, table: dict[str, object], names: Iterable[str], attributes: tuple[str, ...], entered: set[int]
    ) -> Iterator[_Titled]:
        """An installed package's code is followed within its file only: beyond it lies the whole package."""
        file, installed = str(table.get("__name__")), _is_installed(table)
        for name in names:
            value = table.get(name)
            if issubclass(type(value), types.ModuleType):
                yield from self._of_imported([value], attributes, entered)
            else:
                is_code = type(value) is types.FunctionType or issubclass(type(value), type)
                if not (installed and is_code and value.__module__ != file):
                    yield holders.Global(table, name), file

    def _of_imported(
        self, imported: Iterable[object], attributes: tuple[str, ...], entered: set[int]
    ) -> Iterator[_Titled]:
        """What code may reach as ``settings.step``, in the user's own files."""
        for module in imported:
            if type(module) is not types.ModuleType or id(module) in entered:
                continue
            entered.add(id(module))
            table = vars(module)
            if not is_library(table.get("__name__")) and not _is_installed(table):
                yield from self._of_file(table, [name for name in attributes if name[:2] != "__"], attributes, entered)


def _of_builtin(value: Any) -> Iterator[Holder]:
    """The holders of what is, or is derived from, one of Python's, NumPy's or torch's own types."""
    kind = type(value)
    if issubclass(kind, dict):
        yield holders.Dictionary(value)
    elif issubclass(kind, list | collections.deque):
        yield holders.Series(value)
    elif issubclass(kind, set):
        yield holders.Members(value)
    elif issubclass(kind, tuple):
        yield holders.Immutable(dict(enumerate(tuple.__iter__(value))), is_container=True)
    elif issubclass(kind, Tensor):
        if value.is_leaf:
            yield holders.TensorTraits(value)
    elif kind is types.MethodType:
        yield holders.Immutable({"__self__": value.__self__, "__func__": value.__func__})
    elif kind in (types.BuiltinMethodType, types.MethodWrapperType):
        yield holders.Immutable({"__self__": value.__self__})
    elif kind in (staticmethod, classmethod):
        yield holders.Immutable({"__func__": value.__func__})
    elif kind is property:
        yield holders.Immutable({"getter": value.fget, "setter": value.fset})
    elif issubclass(kind, functools.partial):
        yield holders.Partial(value)
    elif kind is _MEMO:
        yield holders.Memo(value)
        yield holders.Immutable({"__func__": inspect.getattr_static(value, "__wrapped__", None)})
    elif kind is np.ndarray and value.dtype == object and value.size <= MAX_ITEMS:
        yield holders.Immutable(dict(enumerate(value.flat)), is_container=True)
