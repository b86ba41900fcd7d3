"""The eager side of the check: the user's own model, and copies of their own optimizers and schedulers."""

import contextlib
import copy
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainexport.artifact.manifest import COUNTER, SEED, group_state, slot_state
from trainexport.builder.capture.batch import Tensors, describe
from trainexport.builder.capture.encode import Port
from trainexport.builder.capture.randomness import ExplicitRandomness
from trainexport.builder.capture.task import Task
from trainexport.builder.custom_ops import ops
from trainexport.builder.recipe.optimizers import momentum_of
from trainexport.builder.recipe.plan import Plan


@dataclass
class Oracle:
    """``keys`` maps the artifact's state to the model's tensors. ``trained`` is None for a forward pass alone."""

    task: Task
    keys: Mapping[str, str]
    trained: Collection[str] | None
    draws: bool
    differentiable: Collection[str] = ()

    def observe(self, state: Mapping[str, Tensor], given: Mapping[Port, Tensor]) -> dict[Port, Tensor]:
        """The loss, outputs, gradients and state after one call from this state. The model must be borrowed."""
        model = self.task.model
        keys = {key: own for key, own in self.keys.items() if key in state}
        model.load({own: state[key] for key, own in keys.items()})
        leaves = {
            k: t.clone().requires_grad_(k in self.differentiable) for (role, k), t in given.items() if role == "batch"
        }
        outputs: Tensors = {}
        draws = (
            ExplicitRandomness(ops.random_key(state[SEED], state[COUNTER])) if self.draws else contextlib.nullcontext()
        )
        with torch.enable_grad(), draws:
            loss, output = self.task.run({key: tensor.clone() for key, tensor in leaves.items()})
            describe(output, "output", outputs, strict=False)
            roots = [
                (t, given["tangent", k]) for k, t in outputs.items() if ("tangent", k) in given and t.requires_grad
            ]
            if loss is not None and loss.requires_grad and self.trained is not None:
                roots.append((loss, torch.ones_like(loss)))
            if roots:
                torch.autograd.backward([root for root, _ in roots], [tangent for _, tangent in roots])
        found: dict[Port, Any] = {("loss", "loss"): loss, **{("output", key): t for key, t in outputs.items()}}
        if self.trained is not None:
            found |= {("gradient", key): model.held[self.keys[key]].tensor.grad for key in self.trained}
            found |= {("gradient", f"input/{key}"): leaves[key].grad for key in self.differentiable}
            found |= {("pending", key): model.held[own].current() for key, own in keys.items()}
        return {port: tensor.detach() for port, tensor in found.items() if isinstance(tensor, Tensor)}


class EagerUpdate:
    """The loop that the recipe stands for, on gradients that it is handed."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._count = plan, 0
        self._sums: Tensors = {}
        self.parameters = {
            k: nn.Parameter(p.detach().to("cpu", copy=True)) for g in plan.groups for k, p in g.parameters.items()
        }
        optimizers = list({id(group.optimizer): group.optimizer for group in plan.groups}.values())
        memo: dict[int, Any] = {
            id(p): nn.Parameter(torch.empty(0)) for o in optimizers for g in o.param_groups for p in g["params"]
        }
        memo |= {id(p): self.parameters[key] for group in plan.groups for key, p in group.parameters.items()}
        for tensor in (
            t for o in optimizers for known in o.state.values() for t in known.values() if isinstance(t, Tensor)
        ):
            memo[id(tensor)] = tensor.detach().to("cpu", copy=True)
        self._optimizers = {id(optimizer): copy.deepcopy(optimizer, memo) for optimizer in optimizers}
        self._schedulers = [copy.deepcopy(schedule.scheduler, memo) for schedule in plan.schedules]
        for group in (group for optimizer in self._optimizers.values() for group in optimizer.param_groups):
            group.update(
                {option: False for option in ("fused", "capturable", "foreach", "differentiable") if option in group}
            )

    def add(self, grads: Mapping[str, Tensor]) -> bool:
        """Take one batch's gradients. Returns whether an update is due."""
        self._sums = {key: self._sums[key] + grads[key] if self._count else grads[key] for key in self.parameters}
        self._count += 1
        return self._count >= self._plan.settings.accumulate

    def apply(self, weights: Mapping[str, Tensor]) -> Tensors:
        """Update these weights, and return them with the optimizers' state, under the artifact's keys."""
        settings, parameters = self._plan.settings, list(self.parameters.values())
        for key, parameter in self.parameters.items():
            parameter.data.copy_(weights[key])
            parameter.grad = torch.empty_like(parameter).copy_(self._sums[key]).div_(self._count)
        self._sums, self._count = {}, 0
        if settings.clip_grad_value and parameters:
            nn.utils.clip_grad_value_(parameters, settings.clip_grad_value)
        if settings.clip_grad_norm and parameters:
            nn.utils.clip_grad_norm_(parameters, settings.clip_grad_norm)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a copied scheduler cannot see its optimizer step
            for optimizer in self._optimizers.values():
                optimizer.step()
                optimizer.zero_grad()
            for scheduler in self._schedulers:
                with contextlib.suppress(ArithmeticError, LookupError, ValueError):  # it has run out, and holds
                    scheduler.step()
        return self._state()

    def _state(self) -> Tensors:
        found = {key: parameter.detach() for key, parameter in self.parameters.items()}
        for number, group in enumerate(self._plan.groups):
            optimizer = self._optimizers[id(group.optimizer)]
            options = optimizer.param_groups[group.position]
            rates = {"lr": float(options["lr"]), "momentum": momentum_of(options)}
            found |= {
                group_state(number, n): torch.tensor(v, dtype=torch.float64) for n, v in rates.items() if v is not None
            }
            for key in group.parameters:
                known = optimizer.state.get(self.parameters[key], {})
                found |= {slot_state(key, name): t for name, t in known.items() if name != "step" and t is not None}
        return found
