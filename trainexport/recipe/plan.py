"""The whole recipe, read from ``build``'s arguments and checked before any tracing."""

import math
import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, optim

from trainexport._torch.running import epoch_of
from trainexport.artifact.manifest import Group, Recipe
from trainexport.capture.model import Model
from trainexport.errors import BuildError
from trainexport.recipe import named
from trainexport.recipe.optimizers import ParameterGroup, read_groups
from trainexport.recipe.schedules import Schedule, read_schedule


@dataclass(frozen=True)
class Settings:
    clip_grad_norm: float | None = None
    clip_grad_value: float | None = None
    accumulate: int = 1
    autocast: Any = None
    skip_nonfinite: bool = False
    total_steps: int | None = None


@dataclass(frozen=True)
class UpdatePlan:
    """A stage sums its gradients until it is told to update; a trainer takes their mean over ``accumulate`` batches."""

    groups: list[ParameterGroup]
    schedules: list[Schedule]
    settings: Settings
    is_stage: bool = False

    @property
    def trained(self) -> list[str]:
        return [key for group in self.groups for key in group.parameters]

    @property
    def accumulates(self) -> bool:
        return self.is_stage or self.settings.accumulate > 1

    def schedule_of(self, group: ParameterGroup) -> Schedule | None:
        return next((each for each in self.schedules if each.scheduler.optimizer is group.optimizer), None)

    def only(self, keys: Collection[str]) -> "UpdatePlan":
        """The plan for these parameters alone. Groups keep their numbers even if they become empty."""
        groups = [replace(g, parameters={k: p for k, p in g.parameters.items() if k in keys}) for g in self.groups]
        return replace(self, groups=groups)

    def recipe(self, loss: str) -> Recipe:
        groups = tuple(
            Group(
                group.kind,
                {
                    name: value
                    for name, value in group.options.items()
                    if isinstance(value, bool | int | float | str | tuple | None)
                },
                {key: group.steps_taken(key) for key in group.parameters},
                schedule.description if (schedule := self.schedule_of(group)) else "",
                epoch_of(schedule.scheduler) if schedule else 0,
            )
            for group in self.groups
        )
        return Recipe(loss, groups, **vars(self.settings))


def _positive(name: str, value: Any, kind: Any) -> Any:
    try:
        number = None if isinstance(value, bool | str) else kind(value)
    except (TypeError, ValueError):
        number = None
    if value is not None and (number is None or not 0 < number < (math.inf if kind is float else 2**31)):
        raise BuildError(
            f"Expected {name} to be a positive {'number' if kind is float else 'integer'}, and found {value!r}."
        )
    return number


def _checked(settings: Settings) -> Settings:
    if settings.autocast not in (None, False, True, "bfloat16", "bf16", torch.bfloat16):
        raise BuildError(
            f"Expected autocast to be 'bfloat16', and found {settings.autocast!r}. float16 would need loss scaling."
        )
    return Settings(
        _positive("clip_grad_norm", settings.clip_grad_norm, float),
        _positive("clip_grad_value", settings.clip_grad_value, float),
        _positive("accumulate", settings.accumulate, operator.index) or 1,
        "bfloat16" if settings.autocast else None,
        bool(settings.skip_nonfinite),
        _positive("total_steps", settings.total_steps, operator.index),
    )


class _Finder:
    """Finds an optimizer's tensors in the model. A program read from a file has only equal ones, or the reference's."""

    def __init__(self, model: Model, reference: Model | None, by_value: bool) -> None:
        self._parameters = {key: held.tensor for key, held in model.held.items() if held.kind == "parameter"}
        self._by_id = {id(tensor): key for key, tensor in self._parameters.items()}
        for held in reference.held.values() if reference else ():
            if (key := model.key_of.get(held.names[0])) in self._parameters:
                self._by_id.setdefault(id(held.tensor), key)
        self._unclaimed = dict(self._parameters) if by_value else {}

    def __call__(self, tensor: Tensor, alone: bool) -> str | None:
        if id(tensor) in self._by_id:
            return self._by_id[id(tensor)]
        equal = [
            k for k, t in self._unclaimed.items() if t.dtype == tensor.dtype and torch.equal(t.cpu(), tensor.cpu())
        ]
        if len(equal) > 1 and not alone:
            raise BuildError(
                f"Cannot tell which of the program's equal parameters ({', '.join(equal[:3])}) the optimizer's groups "
                "mean. Pass the optimizer's model as reference=."
            )
        if equal:
            del self._unclaimed[equal[0]]
        return equal[0] if equal else None


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _optimizers(specs: Sequence[Any], model: Model, finder: _Finder) -> tuple[list[Any], list[ParameterGroup]]:
    trainable = {
        key: held for key, held in model.held.items() if held.kind == "parameter" and held.tensor.requires_grad
    }
    left, names = (
        {key: held.tensor for key, held in trainable.items()},
        {key: held.names for key, held in trainable.items()},
    )
    optimizers = []
    for spec in specs:
        if isinstance(spec, type):
            raise BuildError(f"Expected an optimizer object or a name, and found the class {spec.__name__}.")
        optimizers.append(named.make_optimizer(spec, left, names) if isinstance(spec, str | Mapping) else spec)
    # Equal parameters are interchangeable if one group without any history holds them all.
    first = optimizers[0]
    alone = len(optimizers) == 1 and isinstance(first, optim.Optimizer) and len(first.param_groups) == 1
    alone = alone and not first.state and len(first.param_groups[0]["params"]) >= len(trainable)
    return optimizers, read_groups(optimizers, lambda tensor: finder(tensor, alone))


def make_plan(
    model: Model,
    reference: Model | None,
    is_program: bool,
    optimizer: Any,
    scheduler: Any,
    settings: Settings,
    is_stage: bool,
) -> UpdatePlan:
    settings = _checked(settings)
    if not any(held.kind == "parameter" and held.tensor.requires_grad for held in model.held.values()):
        if is_stage:
            return UpdatePlan([], [], settings, is_stage)
        raise BuildError("There is nothing to train: the model has no parameter with requires_grad=True.")
    if not (specs := _listed(optimizer)):
        raise BuildError(
            "Expected an optimizer: a torch.optim object over the model's parameters, or a name such as 'adamw'."
        )
    finder = _Finder(model, reference, is_program)
    optimizers, groups = _optimizers(specs, model, finder)
    schedulers = []
    for spec in _listed(scheduler):
        if not isinstance(spec, str | Mapping):
            schedulers.append(spec)
        elif all(isinstance(each, str | Mapping) for each in specs):
            schedulers += [named.make_scheduler(spec, each, settings.total_steps) for each in optimizers]
            groups = read_groups(optimizers, lambda tensor: finder(tensor, True))  # it has set their first rates
        else:  # making one would change the user's optimizer
            raise BuildError(
                "A scheduler given by name needs the optimizer by name too. Pass both as objects, or both by name."
            )
    schedules = [read_schedule(each, settings.total_steps) for each in schedulers]
    driven = [id(schedule.scheduler.optimizer) for schedule in schedules]
    if not set(driven) <= set(map(id, optimizers)):
        raise BuildError("The scheduler belongs to another optimizer than the one given. Pass scheduler.optimizer.")
    if len(set(driven)) < len(driven):
        raise BuildError("Two schedulers drive one optimizer. Combine them with ChainedScheduler or SequentialLR.")
    plan = UpdatePlan(groups, schedules, settings, is_stage)
    return plan.only([key for key in plan.trained if model.held[key].tensor.requires_grad])
