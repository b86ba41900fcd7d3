"""Bringing Python objects into one of their forms, with given tensors and numbers in them."""

import ast
import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from trainexport.artifact.objects import Alias, Binding, Container, Content, Plain, Route, Weight
from trainexport.objects import tree

NOTHING: Any = object()  # what is at a route that leads nowhere
Make = Callable[[Route, Content, Any], Any]  # gives the value for a route, from its content and what is there now


def kind_of(value: object) -> Container:
    kind = type(value)
    limit = value.maxlen if isinstance(value, collections.deque) else None
    return Container(f"{kind.__module__}.{kind.__qualname__}", limit)


_CONTAINERS: list[type] = [dict, list, tuple, collections.OrderedDict, collections.deque, torch.Size]
BUILT_IN = {kind_of(kind()).kind: kind for kind in _CONTAINERS}


def plain_value(content: Plain) -> object:
    """The value that a literal stands for."""
    return float(content.literal) if content.literal in ("inf", "-inf", "nan") else ast.literal_eval(content.literal)


def empty(kind: Any, limit: int | None) -> object:
    """A container or object with nothing in it. No code of its class is run."""
    if issubclass(kind, tuple):
        return _tuple_like(kind, [])
    return kind(maxlen=limit) if kind is collections.deque else kind.__new__(kind)


def _tuple_like(kind: type, items: list[Any]) -> tuple[object, ...]:
    return torch.Size(items) if kind is torch.Size else tuple.__new__(kind, items)


class Placer:
    """Reads and writes at routes. ``weights`` are the tensors that stand for the modules' own, by key."""

    def __init__(self, roots: Mapping[str, object], weights: Mapping[str, Tensor]) -> None:
        self._roots, self._weights = roots, weights

    def get(self, route: Route) -> Any:
        value: Any = self._roots
        for step in route:
            if issubclass(type(value), dict):
                value = dict.get(value, tree.key_of(step, self._weights), NOTHING)
            elif issubclass(type(value), list | tuple | collections.deque):
                value = value[step] if isinstance(step, int) and step < len(value) else NOTHING
            elif value is not NOTHING:
                value = self._attribute(value, str(step))
        return value

    def _attribute(self, owner: Any, name: str) -> object:
        if isinstance(owner, Tensor) and name in ("grad", "requires_grad"):
            found = getattr(owner, name) if owner.is_leaf else None
            return NOTHING if found is None or found is False else found
        if name in tree.slots_of(type(owner)):
            return getattr(owner, name, NOTHING)
        return tree.table_of(owner, name).get(name, NOTHING) if type(owner).__dictoffset__ else NOTHING

    def put(self, route: Route, value: Any) -> None:
        """``NOTHING`` removes what is there. A tuple around it is made anew."""
        owner, step = self.get(route[:-1]), route[-1]
        if issubclass(type(owner), tuple):
            items = list(owner)
            _put_item(items, int(step), value)
            self.put(route[:-1], _tuple_like(type(owner), items))
        elif issubclass(type(owner), list | collections.deque):
            _put_item(owner, int(step), value)
        elif issubclass(type(owner), dict):
            _put_entry(owner, tree.key_of(step, self._weights), value)
        elif isinstance(owner, Tensor) and step == "requires_grad":
            owner.requires_grad_(value is True)
        elif isinstance(owner, Tensor) and step == "grad":
            owner.grad = None if value is NOTHING else value
        elif slot := tree.slots_of(type(owner)).get(str(step)):
            slot.__delete__(owner) if value is NOTHING else slot.__set__(owner, value)
        else:
            _put_entry(tree.table_of(owner, step), step, value)

    def arrange(self, bindings: Iterable[Binding], make: Make) -> None:
        """Remove what must go, last first, and then put all else in its place, each container before its parts."""
        ordered = sorted(bindings, key=lambda binding: _order(binding[0]))
        for route, content in reversed(ordered):
            if content is None and self.get(route) is not NOTHING:
                self.put(route, NOTHING)
        aliases = [(route, content) for route, content in ordered if isinstance(content, Alias)]
        for route, content in ordered:
            if content is not None and self.get(route[:-1]) is not NOTHING:
                now = self.get(route)
                if (value := self._value(route, content, now, make)) is not now and value is not NOTHING:
                    self.put(route, value)
        for route, alias in aliases:
            if (value := self.get(alias.route)) is not NOTHING and self.get(route[:-1]) is not NOTHING:
                self.put(route, value)

    def _value(self, route: Route, content: Content, now: Any, make: Make) -> Any:
        if isinstance(content, Weight):
            return self._weights[content.key]
        if isinstance(content, Plain):
            return plain_value(content)
        if isinstance(content, Alias):
            return None if now is NOTHING else now  # it holds the place in a list, until its object is there
        if isinstance(content, Container) and now is not NOTHING and kind_of(now) == content:
            return now
        return make(route, content, now)


def _order(route: Route) -> tuple[int, int]:
    """Shallow routes first, and a list's items in order. The sort is stable, so a dict keeps its order too."""
    return len(route), route[-1] if isinstance(route[-1], int) else -1


def _put_item(items: Any, position: int, value: object) -> None:
    if value is NOTHING:
        del items[position]
    elif position < len(items):
        items[position] = value
    else:
        items.append(value)


def _put_entry(table: dict[Any, Any], key: object, value: object) -> None:
    base: Any = collections.OrderedDict if isinstance(table, collections.OrderedDict) else dict
    if value is NOTHING:
        base.__delitem__(table, key)
    else:
        base.__setitem__(table, key, value)
