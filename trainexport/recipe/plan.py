"""The whole recipe, read from ``build``'s options and checked before any tracing."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, optim

from trainexport._torch.running import epoch_of
from trainexport.artifact.manifest import Group, Recipe
from trainexport.capture.model import Model, ModelTensor
from trainexport.capture.optimizer_steps import is_stock
from trainexport.errors import BuildError
from trainexport.ir.graph import Graph
from trainexport.recipe import named
from trainexport.recipe.captured import UpdateRoutine
from trainexport.recipe.optimizers import ParameterGroup, read_groups, recorded_options
from trainexport.recipe.options import Options, recorded
from trainexport.recipe.schedules import Schedule, has_schedule, read_schedule, require_steppable


@dataclass(frozen=True)
class CapturedUpdate:
    """The optimizers' and schedulers' own code, and its graph. Its ``guards`` are numbered after ``earlier_guards``."""

    routine: UpdateRoutine
    graph: Graph
    guards: int
    earlier_guards: int


@dataclass(frozen=True)
class UpdatePlan:
    """How gradients become new weights: the optimizers' groups, their schedules and the build's options.

    A stage sums its gradients until it is told to update; a trainer takes their mean over ``accumulate`` batches.

    Attributes:
        schedules: The formula or table of each scheduler. There are none if the update ``is_captured``.
        names: The key of each of the optimizers' tensors, by its id.
        is_captured: Whether the optimizers' and schedulers' own code is captured, as ``update`` then is.
        reached: For a parameter that gets no gradient on some paths, the key of the "gradient" that is 0 there.
    """

    groups: list[ParameterGroup]
    schedules: list[Schedule]
    options: Options
    is_stage: bool = False
    schedulers: list[Any] = field(default_factory=list)
    names: Mapping[int, str] = field(default_factory=dict)
    is_captured: bool = False
    reached: Mapping[str, str] = field(default_factory=dict)
    update: CapturedUpdate | None = None

    @property
    def optimizers(self) -> list[optim.Optimizer]:
        return list({id(group.optimizer): group.optimizer for group in self.groups}.values())

    @property
    def gradient_keys(self) -> list[str]:
        """The keys of all that goes from the backward pass to the update under the role "gradient"."""
        return [*self.trained, *dict.fromkeys(self.reached.values())]

    @property
    def trained(self) -> list[str]:
        return [key for group in self.groups for key in group.parameters]

    @property
    def accumulates(self) -> bool:
        return self.is_stage or self.options["accumulate"] > 1

    def schedule_of(self, group: ParameterGroup) -> Schedule | None:
        return next((each for each in self.schedules if each.scheduler.optimizer is group.optimizer), None)

    def only(self, keys: Collection[str]) -> "UpdatePlan":
        """The plan for these parameters alone. Groups keep their numbers even if they become empty."""
        groups = [replace(g, parameters={k: p for k, p in g.parameters.items() if k in keys}) for g in self.groups]
        return replace(self, groups=groups)

    def recipe(self, loss: str) -> Recipe:
        """The plan as the manifest records it."""
        return Recipe(loss, tuple(map(self._record, self.groups)), **recorded(self.options))

    def _record(self, group: ParameterGroup) -> Group:
        options = recorded_options(group.optimizer, group.options)
        if self.is_captured:
            own = [each for each in self.schedulers if getattr(each, "optimizer", group.optimizer) is group.optimizer]
            return Group(
                group.kind, options, dict.fromkeys(group.parameters, 0), ", ".join(type(each).__name__ for each in own)
            )
        schedule = self.schedule_of(group)
        return Group(
            optimizer=group.kind,
            options=options,
            parameters={key: group.steps_taken(key) for key in group.parameters},
            schedule=schedule.description if schedule else "",
            schedule_epoch=epoch_of(schedule.scheduler) if schedule else 0,
        )


class _ParameterFinder:
    """Finds an optimizer's tensors in the model. A program read from a file has only equal ones, or the reference's."""

    def __init__(self, model: Model, reference: Model | None, *, by_value: bool) -> None:
        self._parameters = {key: held.tensor for key, held in model.held.items() if held.kind == "parameter"}
        self._by_id = {id(tensor): key for key, tensor in self._parameters.items()}
        for held in reference.held.values() if reference else ():
            if (key := model.key_of.get(held.names[0])) in self._parameters:
                self._by_id.setdefault(id(held.tensor), key)
        self._unclaimed = dict(self._parameters) if by_value else {}

    def key_of(self, tensor: Tensor, *, interchangeable: bool) -> str | None:
        """If equal parameters are ``interchangeable``, the tensor is taken for the first of them."""
        if id(tensor) in self._by_id:
            return self._by_id[id(tensor)]
        equal = [
            k for k, t in self._unclaimed.items() if t.dtype == tensor.dtype and torch.equal(t.cpu(), tensor.cpu())
        ]
        if len(equal) > 1 and not interchangeable:
            raise BuildError(
                f"Cannot tell which of the program's equal parameters ({', '.join(equal[:3])}) the optimizer's groups "
                "mean. Pass the optimizer's model as reference=."
            )
        if equal:
            del self._unclaimed[equal[0]]
        return equal[0] if equal else None


def _listed(value: object) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


def _optimizers(
    specs: Sequence[optim.Optimizer | str | Mapping], trainable: Mapping[str, ModelTensor]
) -> list[optim.Optimizer]:
    """The user's own objects, and new ones for those that are given by name."""
    left = {key: held.tensor for key, held in trainable.items()}
    names = {key: held.names for key, held in trainable.items()}
    optimizers = []
    for spec in specs:
        if isinstance(spec, type):
            raise BuildError(f"Expected an optimizer object or a name, and found the class {spec.__name__}.")
        optimizers.append(named.make_optimizer(spec, left, names) if isinstance(spec, str | Mapping) else spec)
    return optimizers


def _one_fresh_group(optimizers: Sequence[optim.Optimizer], count: int) -> bool:
    """Whether one group without any history holds all ``count`` parameters, so that equal ones are interchangeable."""
    first = optimizers[0]
    if len(optimizers) > 1 or not isinstance(first, optim.Optimizer) or first.state:
        return False
    return len(first.param_groups) == 1 and len(first.param_groups[0]["params"]) >= count


def make_plan(
    model: Model, reference: Model | None, options: Options, *, is_program: bool, is_stage: bool
) -> UpdatePlan:
    """The plan for the trainable parameters that the options' optimizers hold."""
    trainable = {
        key: held for key, held in model.held.items() if held.kind == "parameter" and held.tensor.requires_grad
    }
    if not trainable:
        if is_stage:
            return UpdatePlan([], [], options, is_stage)
        raise BuildError("There is nothing to train: the model has no parameter with requires_grad=True.")
    if not (specs := _listed(options["optimizer"])):
        raise BuildError(
            "Expected an optimizer: a torch.optim object over the model's parameters, or a name such as 'adamw'."
        )
    finder = _ParameterFinder(model, reference, by_value=is_program)
    optimizers = _optimizers(specs, trainable)
    groups = read_groups(
        optimizers, partial(finder.key_of, interchangeable=_one_fresh_group(optimizers, len(trainable)))
    )
    schedulers = []
    for spec in _listed(options["scheduler"]):
        if not isinstance(spec, str | Mapping):
            schedulers.append(spec)
        elif all(isinstance(each, str | Mapping) for each in specs):
            schedulers += [named.make_scheduler(spec, each, options["total_steps"]) for each in optimizers]
            groups = read_groups(optimizers, partial(finder.key_of, interchangeable=True))  # with their first rates
        else:  # making one would change the user's optimizer
            raise BuildError(
                "A scheduler given by name needs the optimizer by name too. Pass both as objects, or both by name."
            )
    for scheduler in schedulers:
        require_steppable(scheduler)
    driven = [id(each.optimizer) for each in schedulers if hasattr(each, "optimizer")]
    if not set(driven) <= set(map(id, optimizers)):
        raise BuildError("The scheduler belongs to another optimizer than the one given. Pass scheduler.optimizer.")
    foreign = [each for each in optimizers if not is_stock(each)] + [
        each for each in schedulers if not has_schedule(each)
    ]
    if foreign and is_stage:
        raise BuildError(
            f"A stage takes only torch's own optimizers and schedulers, unchanged, and not {type(foreign[0]).__name__}."
        )
    if len(set(driven)) < len(driven) and not foreign:
        raise BuildError("Two schedulers drive one optimizer. Combine them with ChainedScheduler or SequentialLR.")
    schedules = [] if foreign else [read_schedule(each, options["total_steps"]) for each in schedulers]
    names = {id(tensor): key for group in groups for key, tensor in group.parameters.items()}
    return UpdatePlan(groups, schedules, options, is_stage, schedulers, names, bool(foreign)).only(trainable)
