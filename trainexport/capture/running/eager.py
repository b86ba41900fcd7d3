"""Eager calls of a routine: rehearsals that show what it changes, and the calls that its graph is checked against."""

import contextlib
import random
import warnings
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from trainexport._torch import autograd
from trainexport.artifact.objects import KeptTensor, Route
from trainexport.capture import failures, shared_memory
from trainexport.capture.batch import Tensors
from trainexport.capture.encode import Port
from trainexport.capture.layers import LayerTracker
from trainexport.capture.mends import cond
from trainexport.capture.probing import safeguards
from trainexport.capture.python_state.data import GeneratorState
from trainexport.capture.python_state.snapshot import Snapshot
from trainexport.capture.routines import Routine
from trainexport.capture.running.traced import names_now
from trainexport.capture.variables import filling
from trainexport.capture.variables.group import MAX_FORMS, Form, ObjectGroup, real_value
from trainexport.capture.variables.outside import changes_outside
from trainexport.capture.variables.sparse import make_dense
from trainexport.errors import BuildError, some
from trainexport.objects.tree import Tree, dotted

_REHEARSALS = 3
_UNKNOWN_FORM = -1


def _fill(routine: Routine, state: Mapping[str, Tensor]) -> list[dict[Route, Tensor]]:
    weights = {key: held.tensor for key, held in routine.model.held.items()}
    return [filling.fill_with_copies(group, weights, state) for group in routine.groups]


def _require_apart(routine: Routine, group: ObjectGroup, form: Form, tree: Tree) -> None:
    """An artifact holds each tensor apart, so the next call would miss a write that reaches one through another."""
    tensors = {repr(key): held.current() for key, held in routine.model.held.items() if held.kind != "attribute"}
    for route, content in form.items():
        if isinstance(content, KeptTensor) and content.key in group.read:
            tensors[repr(dotted(route))] = tree.values[route]
    kept = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, Tensor)}
    weights = {repr(key) for key, held in routine.model.held.items() if held.tensor.requires_grad}
    shared_memory.require_apart(kept, weights | {name for name, each in kept.items() if autograd.was_written(each)})


def _read(routine: Routine, group: ObjectGroup) -> Tensors:
    make_dense(group.optimizers)
    names = names_now(routine, group)
    tree = group.tree_now(names)
    form = group.form_of(tree, names, any_dtype=True)
    _require_apart(routine, group, form, tree)
    found = {key: torch.zeros((), dtype=dtype).expand(shape) for key, (dtype, shape) in group.keys.kinds.items()}
    for key, value in filling.kept_values(form, tree).items():
        found[key] = (
            value.detach().clone() if isinstance(value, Tensor) else torch.tensor(value, dtype=found[key].dtype)
        )
    return found | {group.form_key: torch.tensor(group.forms.index(form) if form in group.forms else _UNKNOWN_FORM)}


@contextlib.contextmanager
def _watched(routine: Routine, snapshot: Snapshot) -> Iterator[None]:
    """Refuse a draw from Python's generators, and any other change outside the state."""
    generators = [GeneratorState(each) for each in (random, np.random, *(g.generator for g in snapshot.generators))]
    with cond.as_branch():
        yield
    if any(generator.has_changed() for generator in generators):
        raise BuildError(
            f"{routine.title.capitalize()} draws from Python's or NumPy's random generator, or from a torch.Generator "
            "of its own, and a graph would keep one draw for ever. Draw with torch, as in `torch.rand(()) < 0.1`."
        )
    routine.judge_changes(changes_outside(snapshot, routine.owned(), with_values=True))


@contextlib.contextmanager
def holding(routine: Routine, state: Mapping[str, Tensor]) -> Iterator[Tensors]:
    """A context in which the routine's groups hold this state. At its end the dict gets what they hold then.

    The model must be borrowed, and have its own tensors loaded.
    """
    after: Tensors = {}
    if not routine.groups:
        with cond.as_branch(), routine.model.guarded():
            yield after
        return
    with safeguards.untouched(routine) as snapshot:
        _fill(routine, state)
        with _watched(routine, snapshot):
            yield after
        for group in routine.groups:
            after |= {key: tensor for key, tensor in _read(routine, group).items() if key in state}


def _call(routine: Routine, given: Mapping[Port, Tensor], number: int) -> bool:
    """Whether it ran. From the third call on it may fail, as a schedule that has run out does."""
    try:
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            routine.run({port: tensor.clone() for port, tensor in given.items()}, LayerTracker())
    except BuildError:
        raise
    except Exception as error:
        if number >= 2:
            return False
        raise failures.fails_in_eager(routine.title, error, " at its second call" if number else "") from error
    return True


def _containers(trees: list[Tree]) -> dict[int, int]:
    values = [tree.values[route] for tree in trees for route in tree.entered]
    return {id(value): len(value) for value in values if isinstance(value, list | dict)}


def _growing(lengths: list[dict[int, int]]) -> set[int]:
    """The ids of the containers that the last call made longer."""
    return {key for key, length in lengths[-1].items() if lengths[-2].get(key, length) < length}


def rehearse(routine: Routine, weights: Mapping[str, Tensor], *, has_logs: bool = False) -> None:
    """Call the routine a few times, so that most of what changes is known before the first trace.

    If it ``has_logs``, containers that grow at every call are left out of its groups.
    """
    given: dict[Port, Tensor] = {("batch", key): tensor for key, tensor in routine.batch.tensors.items()}
    given |= routine.other_inputs()
    routine.model.load(weights)
    lengths = []
    with safeguards.untouched(routine) as snapshot:
        placed = _fill(routine, {})
        forms = [group.forms[0] for group in routine.groups]
        with _watched(routine, snapshot):
            for number in range(_REHEARSALS if has_logs else MAX_FORMS + 1):
                if not _call(routine, given, number):
                    break
                trees = [_learn(routine, *each) for each in zip(routine.groups, forms, placed, strict=True)]
                forms = [g.form_of(tree, names_now(routine, g)) for g, tree in zip(routine.groups, trees, strict=True)]
                lengths.append(_containers(trees))
                if len(lengths) >= _REHEARSALS and not _growing(lengths):
                    break
    growing = _growing(lengths)
    if growing and not has_logs:
        routes = [tree.first[identity] for tree in trees for identity in growing if identity in tree.first]
        raise BuildError(
            f"{some(map(dotted, routes), 3)} grows at every call, and state must keep its size. Keep a tensor of fixed "
            "shape there. If it is only a log, return the value and keep the log outside."
        )
    for group in routine.groups:
        group.close(growing)
    routine.model.load(weights)


def _learn(routine: Routine, group: ObjectGroup, before: Form, placed: Mapping[Route, Tensor]) -> Tree:
    make_dense(group.optimizers)
    names = names_now(routine, group)
    tree = group.tree_now(names)
    group.learn(before, tree, placed)
    group.part_unequal(group.form_of(tree, names), tree, real_value)
    return tree
