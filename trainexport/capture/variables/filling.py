"""Filling a group's objects with real or traced values before a call, and reading them back after it."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from trainexport.artifact.objects import Container, Content, KeptNumber, KeptTensor, Other, Route
from trainexport.capture.variables.group import Form, ObjectGroup
from trainexport.errors import BuildError
from trainexport.objects import placing
from trainexport.objects.tree import Tree, dotted

# Gives the object for a tensor or a number, from its route, its content and what is there now.
Make = Callable[[Route, KeptTensor | KeptNumber, Any], Any]


class UnkeptIsRead(BuildError):
    """A call reads what an earlier one left behind, and what an artifact cannot hold."""


class _Unkept:
    """Stands where such a thing would be. It may be replaced, and any use of it fails."""

    def __init__(self, route: Route) -> None:
        self.unkept_route = route

    def _use(self, *args: object, **kwargs: object) -> NoReturn:
        raise UnkeptIsRead(
            f"{dotted(self.unkept_route)!r} is left by one call and read by a later one, and an artifact cannot "
            "hold it. It keeps tensors of a fixed shape, numbers and plain values, and containers of those."
        )

    def __getattr__(self, name: str) -> NoReturn:
        self._use()

    @classmethod
    def __torch_function__(cls, func: object, types: object, args: tuple = (), kwargs: dict | None = None) -> NoReturn:
        waiting = [*args, *(kwargs or {}).values()]
        while type(found := waiting.pop()) is not cls:
            waiting += found if isinstance(found, list | tuple) else ()
        found._use()

    __bool__ = __eq__ = __len__ = __iter__ = __getitem__ = __call__ = __float__ = __array__ = _use
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _use


def _rekey(group: ObjectGroup, weights: Mapping[str, Tensor]) -> None:
    """An optimizer looks its state up by the parameter, so that must be the one that stands in for it."""
    for table in (group.base.values[route] for route in group.base.entered):
        if isinstance(table, dict) and any(id(key) in group.names for key in table):
            items = list(table.items())
            table.clear()
            table.update((weights[group.names[id(key)]] if id(key) in group.names else key, v) for key, v in items)


def fill(group: ObjectGroup, number: int, weights: Mapping[str, Tensor], make: Make) -> dict[Route, Tensor]:
    """Give the objects, which must stand as at the build, the form of this number. Returns the tensors that it made."""
    placed: dict[Route, Tensor] = {}

    def value(route: Route, content: Content, now: Any) -> object:
        if isinstance(content, Container):
            return placing.empty(group.classes[content.kind], content.limit)
        if isinstance(content, Other):
            return group.objects[content.number] if content.number else _Unkept(route)
        assert isinstance(content, KeptTensor | KeptNumber)
        made = make(route, content, now)
        if isinstance(content, KeptTensor):
            placed[route] = made
        return made

    _rekey(group, weights)
    placing.Placer(group.roots, weights).arrange(group.bindings(number), value)
    return placed


def as_held(group: ObjectGroup, route: Route, tensor: Tensor) -> Tensor:
    """A learning rate is float64 in the state, even where the optimizer holds it as a tensor of another dtype."""
    return tensor.to(group.base.values[route].dtype) if route in group.keys.rates else tensor


def fill_with_copies(
    group: ObjectGroup, weights: Mapping[str, Tensor], state: Mapping[str, Tensor]
) -> dict[Route, Tensor]:
    """For an eager call. A tensor of the build stays the same object, with other memory: a closure may hold it too."""
    state = group.initial_state() | dict(state)

    def make(route: Route, content: KeptTensor | KeptNumber, now: Any) -> object:
        if isinstance(content, KeptNumber):
            return state[content.key].item()
        copy = as_held(group, route, state[content.key]).to("cpu", memory_format=torch.contiguous_format, copy=True)
        if isinstance(now, Tensor) and content.in_place and now.is_leaf:
            now.data = copy
            return now
        if content.attached:
            with torch.enable_grad():
                return copy.requires_grad_().clone()
        return copy

    return fill(group, int(state[group.form_key]), weights, make)


def kept_values(form: Form, tree: Tree) -> dict[str, Any]:
    """The tensors and numbers that the objects hold, by key."""
    return {each.key: tree.values[route] for route, each in form.items() if isinstance(each, KeptNumber | KeptTensor)}
