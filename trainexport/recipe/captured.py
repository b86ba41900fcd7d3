"""The update of optimizers and schedulers that have no operator or formula of ours, as a routine to capture."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainexport.artifact.signature import Tree
from trainexport.capture.encode import Port
from trainexport.capture.layers import LayerTracker
from trainexport.capture.python_state.reachable import Root
from trainexport.capture.routines import Results, Routine

_EXAMPLE_GRADIENT = 1e-2


def takes_count(scheduler: Any) -> bool:
    """Whether its ``step`` must be told how far training has come, as timm's must."""
    declared = inspect.signature(scheduler.step).parameters.values()
    return any(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in declared)


@dataclass(eq=False, kw_only=True)
class UpdateRoutine(Routine):
    """Each optimizer's step on given gradients, and then each scheduler's.

    Attributes:
        objects: The roots of its group: "optimizers", "schedulers", and "updates", which counts its calls.
        stepping: The number of schedulers, from the first, that step with each update. Methods step the others.
        trained: The keys of the parameters that get a gradient.
        reached: For one that gets none on some paths, the key of the "gradient" that is 0 there.
    """

    title: str = "the optimizer"
    objects: dict[str, Any]
    stepping: int
    trained: list[str]
    reached: Mapping[str, str]

    def roots(self) -> list[Root]:
        return [("the optimizer", self.objects)]

    def other_inputs(self) -> dict[Port, Tensor]:
        generator, found = torch.Generator().manual_seed(0), dict[Port, Tensor]()
        for key in self.trained:
            like = self.model.held[key].tensor
            found["gradient", key] = torch.randn(like.shape, dtype=like.dtype, generator=generator) * _EXAMPLE_GRADIENT
        return found | {port: torch.ones(()) for port in self.switches()}

    def switches(self) -> list[Port]:
        return [("gradient", key) for key in dict.fromkeys(self.reached.values())]

    def run(self, given: Mapping[Port, Tensor], layers: LayerTracker) -> tuple[Results, Tree | None]:
        layers.phase = "update"
        parameters: dict[str, Any] = {key: self.model.held[key].current() for key in self.trained}
        for key, parameter in parameters.items():
            if key not in self.reached or given["gradient", self.reached[key]] != 0:
                parameter.grad = given["gradient", key].clone()
        for optimizer in self.objects["optimizers"]:
            optimizer.step()
        for parameter in parameters.values():
            parameter.grad = None
        schedulers = self.objects["schedulers"][: self.stepping]
        if any(map(takes_count, schedulers)):
            self.objects["updates"] += 1
        for scheduler in schedulers:
            if not takes_count(scheduler):
                scheduler.step()
                continue
            scheduler.step(self.objects["updates"])
            if hasattr(scheduler, "step_update"):  # one of timm's heeds only one of the two
                scheduler.step_update(self.objects["updates"])
        return {}, None
