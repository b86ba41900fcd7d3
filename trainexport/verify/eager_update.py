"""The loop that a recipe stands for, on copies of the user's own optimizers and schedulers."""

import contextlib
import copy
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn, optim

from trainexport.artifact.manifest import ACCUMULATED, COUNTER, UPDATES, accumulator_state, group_state, slot_state
from trainexport.capture.batch import Tensors
from trainexport.ops.definitions.optimizers.description import rates_of, set_rate
from trainexport.recipe.plan import CapturedUpdate, UpdatePlan
from trainexport.verify.routine_side import has_draws, run_routine
from trainexport.verify.sides import Port


class _Loop:
    """The user's objects, copied and brought to ``state``.

    Before the first update they keep their own tensors, so that the artifact's starting state is checked too.
    """

    def __init__(self, plan: UpdatePlan, state: Tensors) -> None:
        self._plan = plan
        self._parameters = {key: nn.Parameter(state[key].clone()) for key in plan.trained}
        self._copy_objects()
        updates = int(state[UPDATES])
        for _ in range(updates):
            self._step_schedulers()
        self._follows_schedule = True
        for number, group in enumerate(plan.groups):
            optimizer = self._optimizers[id(group.optimizer)]
            self._set_rates(optimizer.param_groups[group.position], number, state)
            for key, original in group.parameters.items():
                own = self._parameters[key]
                known: dict[str, object]
                if updates:
                    known = {name: state[slot_state(key, name)].clone() for name in group.slot_names(key)}
                    known["step"] = torch.tensor(float(group.steps_taken(key) + updates))
                else:
                    held = group.optimizer.state.get(original, {})
                    known = {name: _copied(value, original, own) for name, value in held.items()}
                optimizer.state[own] = known

    def _copy_objects(self) -> None:
        """The copies start with no state, and hold an empty tensor in place of each parameter that does not train."""
        originals = {id(group.optimizer): group.optimizer for group in self._plan.groups}
        copies: dict[int, object] = {}
        for optimizer in originals.values():
            held = (parameter for group in optimizer.param_groups for parameter in group["params"])
            copies |= {id(parameter): nn.Parameter(torch.empty(0)) for parameter in held}
            copies[id(optimizer.state)] = defaultdict(dict)
        for group in self._plan.groups:
            copies |= {id(parameter): self._parameters[key] for key, parameter in group.parameters.items()}
        self._optimizers: dict[int, optim.Optimizer] = {n: copy.deepcopy(each, copies) for n, each in originals.items()}
        self._schedulers = [copy.deepcopy(schedule.scheduler, copies) for schedule in self._plan.schedules]
        for options in (options for optimizer in self._optimizers.values() for options in optimizer.param_groups):
            options |= {name: False for name in ("fused", "capturable", "foreach", "differentiable") if name in options}

    def _set_rates(self, options: dict[str, Any], number: int, state: Tensors) -> None:
        """The check may have set other rates than the schedule's. How a table goes on from those is not eager's way."""
        for name, own in rates_of(options).items():
            wanted = float(state[group_state(number, name)])
            if not math.isclose(own, wanted, rel_tol=1e-6):
                self._follows_schedule = False
                set_rate(options, name, wanted)

    def _step_schedulers(self) -> None:
        for scheduler in self._schedulers:
            with contextlib.suppress(ArithmeticError, LookupError, ValueError):  # it has run out, and holds
                scheduler.step()

    def update(self, gradients: Tensors) -> dict[Port, Tensor]:
        results = _clip(self._plan, self._parameters, gradients)
        for optimizer in self._optimizers.values():
            optimizer.step()
        self._step_schedulers()
        return results | {("state", key): tensor for key, tensor in self._state().items()}

    def _state(self) -> Tensors:
        found = {key: parameter.detach() for key, parameter in self._parameters.items()}
        for number, group in enumerate(self._plan.groups):
            optimizer = self._optimizers[id(group.optimizer)]
            if self._follows_schedule:
                for name, rate in rates_of(optimizer.param_groups[group.position]).items():
                    found[group_state(number, name)] = torch.tensor(rate, dtype=torch.float64)
            for key in group.parameters:
                known = optimizer.state.get(self._parameters[key], {})
                found |= {slot_state(key, name): t for name, t in known.items() if name != "step" and t is not None}
        return found


def _clip(plan: UpdatePlan, parameters: Mapping[str, Tensor], gradients: Tensors) -> dict[Port, Tensor]:
    """Give the parameters their gradients, clipped. Returns the metrics."""
    for key, parameter in parameters.items():
        parameter.grad = torch.empty_like(parameter).copy_(gradients[key])
    if (limit := plan.options["clip_grad_value"]) and parameters:
        nn.utils.clip_grad_value_(list(parameters.values()), limit)
    if (limit := plan.options["clip_grad_norm"]) and parameters:
        return {("metric", "grad_norm"): nn.utils.clip_grad_norm_(list(parameters.values()), limit)}
    return {}


def _captured_update(
    plan: UpdatePlan, update: CapturedUpdate, state: Tensors, gradients: Tensors
) -> dict[Port, Tensor]:
    parameters = {key: nn.Parameter(state[key]) for key in plan.trained}
    metrics = _clip(plan, parameters, gradients)
    clipped = gradients | {key: parameter.grad for key, parameter in parameters.items()}
    given: dict[Port, Any] = {("gradient", key): tensor for key, tensor in clipped.items()}
    return metrics | run_routine(update.routine, state, given, has_draws(update.graph))


def _copied(value: object, parameter: Tensor, own: Tensor) -> object:
    """An optimizer's value for a parameter, on the CPU and in the precision of that parameter's ``own`` copy."""
    if not isinstance(value, Tensor):
        return value
    return value.detach().to("cpu", own.dtype if value.dtype == parameter.dtype else value.dtype, copy=True)


def eager_update(plan: UpdatePlan, entry: str, state: Tensors, given: Mapping[Port, Tensor]) -> dict[Port, Tensor]:
    """What the entry point "update" or "flush" must give. A stage's "update" only adds to its sums."""
    written = {key: tensor for (role, key), tensor in given.items() if role == "pending"}
    gradients = {key: given["gradient", key] for key in plan.gradient_keys if entry == "update"}
    is_due = True
    if entry == "update":
        written[COUNTER] = state[COUNTER] + 1
    if plan.accumulates:
        sums, count = {key: state[accumulator_state(key)] for key in plan.gradient_keys}, int(state[ACCUMULATED])
        if entry == "update":
            sums, count = {key: total + gradients[key] for key, total in sums.items()}, count + 1
            is_due = count >= plan.options["accumulate"] and not plan.is_stage
        else:
            is_due = count > 0
        if is_due:
            gradients = sums if plan.is_stage else {key: total / count for key, total in sums.items()}
            sums, count = {key: torch.zeros_like(total) for key, total in sums.items()}, 0
        written |= {accumulator_state(key): total for key, total in sums.items()} | {ACCUMULATED: torch.tensor(count)}
    if not is_due:
        return {("state", key): tensor for key, tensor in (state | written).items()}
    if plan.update:
        updated = _captured_update(plan, plan.update, state | written | {COUNTER: state[COUNTER]}, gradients)
    else:
        updated = _Loop(plan, state | written).update(gradients)
    written[UPDATES] = state[UPDATES] + 1
    return {("state", key): tensor for key, tensor in written.items()} | updated
