"""A routine's objects during one trace."""

from collections.abc import Mapping, Sequence
from typing import NoReturn

import torch
from torch import Tensor

from trainexport._torch import reading
from trainexport.artifact.objects import KeptNumber, KeptTensor, Route
from trainexport.capture.decisions.decider import Retrace
from trainexport.capture.decisions.terms import Terms
from trainexport.capture.encode import Port
from trainexport.capture.numbers.number import Number, as_tensor
from trainexport.capture.routines import Routine
from trainexport.capture.variables import filling
from trainexport.capture.variables.group import ObjectGroup
from trainexport.errors import BuildError
from trainexport.objects.tree import dotted


class FormsChanged(Retrace):
    """A trace showed that more changes in a group than was known, so every trace that saw the group is out of date."""

    def __init__(self, group: ObjectGroup) -> None:
        self.group = group


def _attached(route: Route, tensor: Tensor) -> Tensor:
    """A tensor that is still part of an earlier call's autograd graph. No gradient may go back there."""

    def refuse(gradient: Tensor) -> NoReturn:
        raise BuildError(
            f"A gradient goes back through {dotted(route)!r} into an earlier call. Keep it with .detach()."
        )

    tensor.requires_grad_().register_hook(refuse)
    return tensor.clone()


class TracedObjects:
    """``forms`` has the form of each of the routine's groups before the call, and ``ends`` will have those after it."""

    def __init__(self, routine: Routine, forms: Sequence[int]) -> None:
        self._routine, self._forms = routine, forms
        self._placed: list[dict[Route, Tensor]] = []
        self.ends = tuple(forms)

    def fill(self, weights: Mapping[str, Tensor], given: Mapping[Port, Tensor]) -> dict[int, Tensor]:
        """Put traced values into the objects. Returns the one that stands for each real tensor, by that one's id."""
        traced: dict[int, Tensor] = {}
        for group, number in zip(self._routine.groups, self._forms, strict=True):

            def make(route: Route, content: KeptTensor | KeptNumber, now: object, group: ObjectGroup = group) -> object:
                if isinstance(content, KeptNumber):
                    return Number(given["state", content.key])
                tensor = given["state", content.key].clone()  # several routes may share the key
                return _attached(route, tensor) if content.attached else filling.as_held(group, route, tensor)

            self._placed.append(placed := filling.fill(group, number, weights, make))
            traced |= {identity: weights[key] for identity, key in group.names.items()}
            for route in placed.keys() - group.rebound:
                if isinstance(real := group.base.values.get(route), Tensor):
                    traced[id(real)] = placed[route]
        return traced

    def read(self, weights: Mapping[str, Tensor], terms: Terms) -> dict[str, Tensor]:
        """What the objects hold after the call, by key. What they no longer hold is zeros."""
        if not self._routine.keeps_changes:
            return {}
        state, ends = dict[str, Tensor](), []
        for group, number, placed in zip(self._routine.groups, self._forms, self._placed, strict=True):
            names = names_now(self._routine, group)
            tree = group.tree_now(names)
            if group.learn(group.forms[number], tree, placed):
                raise FormsChanged(group)
            form = group.form_of(tree, names)
            if group.part_unequal(form, tree, lambda value: terms.of(as_tensor(value))):
                raise FormsChanged(group)
            ends.append(group.number_of(form))
            kinds, kept = group.keys.kinds, filling.kept_values(form, tree)
            gone = [key for key in group.keys_in(number) if key not in kept]
            state |= {key: torch.zeros(kinds[key][1], dtype=kinds[key][0]) for key in gone}
            state |= {key: _in_trace(as_tensor(value)).to(kinds[key][0]) for key, value in kept.items()}
        self.ends = tuple(ends)
        return state


def _in_trace(tensor: Tensor) -> Tensor:
    """A call may put a constant into the state, such as zeros from a closure."""
    if reading.is_being_traced(tensor):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())


def names_now(routine: Routine, group: ObjectGroup) -> dict[int, str]:
    """The key of each tensor that now stands for one of the modules', by id."""
    current = {key: held.current() for key, held in routine.model.held.items()}
    if missing := [key for key, tensor in current.items() if not isinstance(tensor, Tensor)]:
        raise BuildError(f"It removes the tensor {missing[0]!r} from its module. Fill it with zeros instead.")
    # An eager call may have put another tensor in a module's place. The old one is then a tensor like any other.
    kept = {
        identity: key
        for identity, key in group.names.items()
        if reading.is_being_traced(current[key]) or current[key] is routine.model.held[key].tensor
    }
    return kept | {id(tensor): key for key, tensor in current.items()}
