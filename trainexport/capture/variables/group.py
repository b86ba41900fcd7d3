"""A group of the user's objects, and the forms that it takes from call to call.

A form says what is at each route: a tensor or a changing number, by its key in the state, or else a fixed value. An
optimizer that makes its tensors at its first step has two forms, as has a hidden state that starts as None.
"""

import enum
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from trainexport._torch import fakes, reading
from trainexport.artifact.manifest import python_state
from trainexport.artifact.objects import (
    Alias,
    Binding,
    Container,
    Content,
    Forms,
    KeptNumber,
    KeptTensor,
    Other,
    Plain,
    Route,
    Weight,
)
from trainexport.artifact.tensors import STORABLE
from trainexport.capture.numbers.number import UNKNOWN_TEXT, Number
from trainexport.capture.python_state.data import is_plain
from trainexport.capture.variables.keys import Keys, optimizers_in
from trainexport.errors import BuildError, some
from trainexport.execution.operators import dtype_name
from trainexport.objects import placing
from trainexport.objects.tree import Names, Tree, dotted, is_optimizer

Form = dict[Route, Content]
MAX_FORMS = 16
_LASTING = (enum.Enum, torch.dtype, torch.device, type, types.BuiltinFunctionType)  # the same object in every call
_AUTOGRADS = ("grad", "requires_grad")


def _is_number(value: object) -> bool:
    kind = type(value)
    numbers = int | float | Number | torch.SymInt | torch.SymFloat | np.integer | np.floating
    return issubclass(kind, numbers) and not issubclass(kind, bool | enum.Enum)


def _dtype_of(number: object) -> torch.dtype:
    return torch.float64 if isinstance(number, float | np.floating | torch.SymFloat) else torch.int64


def _literal(value: Any) -> Plain:
    return Plain(repr(value.item() if isinstance(value, np.generic) else value))


def _can_keep(tensor: Tensor) -> bool:
    has_values = reading.is_being_traced(tensor) or is_plain(tensor)
    return has_values and dtype_name(tensor.dtype) in STORABLE and _fixed_shape(tensor) is not None


def _fixed_shape(tensor: Tensor) -> tuple[int, ...] | None:
    sizes: list[Any] = [n if type(n) is int else fakes.expression_of(n) for n in tensor.shape]  # type: ignore[arg-type]
    return None if any(getattr(size, "free_symbols", None) for size in sizes) else tuple(map(int, sizes))


class ObjectGroup:
    """The objects ``roots``, as they stand when this is made, and what has been learnt of how calls change them.

    Attributes:
        names: The key of each of the modules' tensors, by id.
        closed: The ids of objects that are not this group's business.
        has_gradients: Whether the tensors' ``grad`` and ``requires_grad`` are part of its forms.
        is_models: Whether it is what a model keeps for itself, apart from any optimizer.
        numbers: The routes at which a number changes, with its dtype in the state.
        unkept: The routes at which a call leaves something that an artifact cannot hold.
        rebound: The routes at which a call puts another tensor, so that a closure's is no longer the state's.
        read: The keys whose values some graph needs, once that is known.
        forms: Those that are known. The first is that of the build.
        initial: The values at the build of all that the first form has, by key.
    """

    def __init__(
        self,
        name: str,
        roots: Mapping[str, object],
        names: Names,
        closed: Collection[int] = (),
        has_gradients: bool = True,
    ) -> None:
        self.roots, self.names, self.closed, self.has_gradients = roots, names, set(closed), has_gradients
        self.is_models = name == "model"
        self.form_key = python_state(f"{name}/form")
        self.base = Tree.of(roots, names, closed)
        self.optimizers = optimizers_in(self.base)
        self.objects: list[object] = [None]  # by the number of an ``Other``
        self.classes: dict[str, type] = {}  # by the kind of a ``Container``
        self._other_numbers: dict[int, int] = {}
        self._at_build = {id(value) for value in self.base.values.values()}
        self._data = {route: each.detach() for route, each in self.base.values.items() if isinstance(each, Tensor)}
        self.keys = Keys(self.base)
        rates = [route for route in self.keys.rates if _is_number(self.base.values.get(route))]
        self.numbers: dict[Route, torch.dtype] = dict.fromkeys(rates, torch.float64)
        self.unkept: set[Route] = set()
        self.rebound: set[Route] = set()
        self.read: set[str] = set()
        self.start_again()

    def close(self, identities: Collection[int]) -> None:
        """Leave the objects with these ids out of all forms, and start again."""
        self.closed.update(identities)
        shut = {route for route in self.base.entered if id(self.base.values[route]) in self.closed}
        self.base.entered -= shut
        self.base.first = {identity: route for identity, route in self.base.first.items() if route not in shut}
        self.start_again()

    def start_again(self) -> None:
        """Forget all forms but the first, after something was learnt that changes how forms are written."""
        self.keys.forget()
        while self.part_unequal(self.form_of(self.base, self.names), self.base, real_value):
            self.keys.forget()
        self.forms = [self.form_of(self.base, self.names)]
        self.initial = {}
        for route, content in self.forms[0].items():
            if isinstance(content, KeptNumber | KeptTensor):
                value = self._data.get(route, self.base.values[route])
                self.initial[content.key] = torch.as_tensor(value, dtype=self.keys.kinds[content.key][0])

    def initial_state(self) -> dict[str, Tensor]:
        """A value for every key. What the present form lacks is always zeros."""
        zeros = {key: torch.zeros((), dtype=dtype).expand(shape) for key, (dtype, shape) in self.keys.kinds.items()}
        return zeros | self.initial | {self.form_key: torch.tensor(0)}

    def tree_now(self, names: Names) -> Tree:
        return Tree.of(self.roots, names, self.closed)

    def form_of(self, tree: Tree, names: Names, any_dtype: bool = False) -> Form:
        form: Form = {}
        for route, value in tree.values.items():
            owner = form.get(route[:-1]) if len(route) > 1 else Container("")
            is_autograds = route[-1] in _AUTOGRADS and isinstance(owner, Weight | KeptTensor)
            if isinstance(owner, Container | Weight | KeptTensor) and (self.has_gradients or not is_autograds):
                form[route] = self._content(tree, route, value, names, any_dtype)
        return form

    def _content(self, tree: Tree, route: Route, value: Any, names: Names, any_dtype: bool) -> Content:
        kind = type(value)
        if id(value) in names:
            return Weight(names[id(value)])
        if value is None or kind in (bool, np.bool_):
            return _literal(value)
        if _is_number(value):
            if route not in self.numbers:
                return _literal(value)
            return KeptNumber(self.keys.key(route, (self.numbers[route], ()), is_number=True))
        if tree.first.get(id(value), route) != route:
            return Alias(tree.first[id(value)])
        if route in tree.entered and not issubclass(kind, Tensor) and not self._is_new_component(value):
            self.classes[placing.kind_of(value).kind] = kind
            return placing.kind_of(value)
        if route in self.unkept and (id(value) not in self._at_build or issubclass(kind, Tensor | str)):
            return Other()
        if kind is str:
            return _literal(value)
        if issubclass(kind, Tensor) and _can_keep(value):
            key = self.keys.key(route, (value.dtype, _fixed_shape(value) or ()), is_number=False, any_dtype=any_dtype)
            in_place = route in self._data and route not in self.rebound
            return KeptTensor(key, value.requires_grad and not value.is_leaf, in_place)
        if id(value) not in self._other_numbers:
            self._other_numbers[id(value)] = len(self.objects)
            self.objects.append(value)
        return Other(self._other_numbers[id(value)])

    def _is_new_component(self, value: object) -> bool:
        """A module or an optimizer that a call makes is more than the parts that a form has."""
        return id(value) not in self._at_build and (issubclass(type(value), torch.nn.Module) or is_optimizer(value))

    def _is_lost(self, tree: Tree, route: Route, value: Any) -> bool:
        """Whether a call has left something here that is not the same after every call, and cannot be state."""
        kind = type(value)
        if kind is str:
            return UNKNOWN_TEXT in value
        if issubclass(kind, Tensor):
            return id(value) not in self._at_build and not _can_keep(value)
        if self._is_new_component(value):
            return True
        is_held = value is None or kind in (bool, np.bool_) or _is_number(value) or id(value) in tree.first
        return not (is_held or route in tree.entered or id(value) in self._at_build or issubclass(kind, _LASTING))

    def learn(self, before: Form, tree: Tree, placed: Mapping[Route, Tensor]) -> bool:
        """Note what a call has changed, given the tensors ``placed`` before it. True if the forms are outdated."""
        numbers, unkept, rebound = dict(self.numbers), set(self.unkept), set(self.rebound)
        for route, value in tree.values.items():
            if _is_number(value):
                self._learn_number(route, before.get(route), value)
            elif self._is_lost(tree, route, value):
                self.unkept.add(route)
        self.rebound.update(
            route for route, tensor in placed.items() if route in self._data and tree.values.get(route) is not tensor
        )
        news = {route for route, _ in self.numbers.items() - numbers.items()}
        news |= (self.unkept - unkept) | (self.rebound - rebound)
        return any(route in form for route in news for form in self.forms)

    def _learn_number(self, route: Route, before: Content | None, value: object) -> None:
        earlier = placing.plain_value(before) if isinstance(before, Plain) else None
        is_unknown = type(value) in (Number, torch.SymInt, torch.SymFloat)
        if route in self.numbers or is_unknown or (_is_number(earlier) and before != _literal(value)):
            seen = [each for each in (value, earlier, self.base.values.get(route)) if _is_number(each)]
            dtypes = {self.numbers.get(route), *map(_dtype_of, seen)}
            self.numbers[route] = torch.float64 if torch.float64 in dtypes else torch.int64

    def part_unequal(self, form: Form, tree: Tree, identity: Callable[[Any], Hashable]) -> bool:
        """Give keys of their own to scalars that share one, and whose ``identity`` differs. True if there were any."""
        routes: dict[str, list[Route]] = defaultdict(list)
        for route, content in form.items():
            if isinstance(content, KeptNumber | KeptTensor):
                routes[content.key].append(route)
        parted = False
        for sharing in (each for each in routes.values() if len(each) > 1):
            equal: dict[Hashable, list[Route]] = defaultdict(list)
            for route in sharing:
                equal[identity(tree.values[route])].append(route)
            for others in list(equal.values())[1:]:
                self.keys.set_apart(others)
                parted = True
        return parted

    def number_of(self, form: Form) -> int:
        """A form's position among the known ones, which it joins if it is new."""
        if form not in self.forms:
            if len(self.forms) == MAX_FORMS:
                differing = [route for route in form | self.forms[-1] if form.get(route) != self.forms[-1].get(route)]
                raise BuildError(
                    f"The state takes more than {MAX_FORMS} forms: {some(map(dotted, differing), 3)} keeps changing "
                    "its length, shape or kind. Keep a tensor of fixed shape there, and do any logging outside."
                )
            self.forms.append(form)
        return self.forms.index(form)

    def keys_in(self, number: int) -> list[str]:
        contents = self.forms[number].values()
        return list(dict.fromkeys(each.key for each in contents if isinstance(each, KeptNumber | KeptTensor)))

    def gradient_keys(self) -> set[str]:
        """The keys that hold a tensor's ``grad``."""
        pairs = [(route, content, form) for form in self.forms for route, content in form.items()]
        return {
            content.key
            for route, content, form in pairs
            if isinstance(content, KeptTensor) and route[-1] == "grad" and isinstance(form.get(route[:-1]), Weight)
        }

    def restarting_keys(self) -> set[str]:
        """What a reset of the optimizer puts back: all but the floating-point tensors that are the user's own.

        A loop's counters start again too. Otherwise a call could find a state that no path was traced for.
        """
        if self.is_models:
            return set()
        tensors = {route: each.key for route, each in self.forms[0].items() if isinstance(each, KeptTensor)}
        weights = {key for route, key in tensors.items() if self._is_weight(route)}
        return {self.form_key, *self.keys.kinds} - weights

    def _is_weight(self, route: Route) -> bool:
        tensor, owners = self.base.values[route], [self.base.values[route[:end]] for end in range(1, len(route))]
        is_optimizers = any(is_optimizer(each) or isinstance(each, LRScheduler) for each in owners)
        is_counter = not (tensor.is_floating_point() or tensor.is_complex())
        return not is_counter and route[-1] != "grad" and not is_optimizers

    def _varying(self) -> list[Route]:
        routes = dict.fromkeys(route for form in self.forms for route in form)
        return [route for route in routes if any(form.get(route) != self.forms[0].get(route) for form in self.forms)]

    def bindings(self, number: int) -> list[Binding]:
        """What must be put into the objects, as they stood at the build, to give them this form."""
        form, found = self.forms[number], dict[Route, Content | None]()
        within_tensors: set[Route] = set()
        for route, content in form.items():
            if route[:-1] in within_tensors or isinstance(content, Weight | KeptTensor):
                within_tensors.add(route)
            if route in within_tensors or isinstance(content, KeptNumber | Alias) or content == Other():
                found[route] = content
        return list((found | {route: form.get(route) for route in self._varying()}).items())

    def record(self) -> Forms:
        """The forms as the manifest holds them."""
        varying = dict.fromkeys(self._varying())
        kept = [pair for pair in self.forms[0].items() if isinstance(pair[1], KeptNumber | KeptTensor)]
        common = tuple(pair for pair in kept if pair[0] not in varying)
        return Forms(self.form_key, common, tuple(tuple((r, form.get(r)) for r in varying) for form in self.forms))


def real_value(value: Any) -> Hashable:
    """What tells two real scalars apart."""
    return repr(value.item() if isinstance(value, Tensor | np.generic) else value)
