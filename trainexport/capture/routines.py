"""What a build captures: a piece of the user's code with its example, which runs the same way traced and eagerly."""

import contextlib
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainexport._torch import autograd, fakes, reading
from trainexport.artifact.manifest import input_gradient
from trainexport.artifact.signature import Tree, fields_of
from trainexport.capture import failures
from trainexport.capture.batch import Batch, Tensors, describe
from trainexport.capture.decisions.terms import is_single
from trainexport.capture.dimensions import Limit
from trainexport.capture.encode import Port
from trainexport.capture.layers import LayerTracker
from trainexport.capture.model import Model
from trainexport.capture.model_call import ModelCall
from trainexport.capture.numbers.number import scalar
from trainexport.capture.python_state.reachable import Root
from trainexport.capture.python_state.snapshot import Snapshot, restoring
from trainexport.capture.shapes import Axes
from trainexport.capture.variables.group import ObjectGroup
from trainexport.errors import BuildError, some

Results = dict[Port, object]


@dataclass(eq=False, kw_only=True)
class Routine(ABC):
    """One entry point's code.

    Attributes:
        title: What a message calls it.
        model: The modules whose tensors it may read and change.
        batch: Its example arguments.
        axes: Their dynamic axes.
        flexible: Whether we chose those axes ourselves, so that they may turn static if the code needs that.
        groups: The other objects that it may read and change.
        keeps_changes: Whether what it does to those objects counts. It does not in eval mode.
        static_warning: Why some of its axes turned static, if they did.
        limits: What its traces assumed of the axes that stayed dynamic.
    """

    title: str
    model: Model
    batch: Batch
    axes: Axes
    flexible: bool = False
    groups: Sequence[ObjectGroup] = ()
    keeps_changes: bool = True
    static_warning: str = ""
    limits: Sequence[Limit] = ()

    @property
    def static_note(self) -> str:
        """The warning, as an artifact may keep it."""
        return failures.without_paths(self.static_warning)

    @abstractmethod
    def roots(self) -> list[Root]:
        """Where all that its code can reach in Python starts."""

    @abstractmethod
    def run(self, given: Mapping[Port, Tensor], layers: LayerTracker) -> tuple[Results, Tree | None]:
        """Its results and the structure of its outputs, from its batch and its ``other_inputs``."""

    def other_inputs(self) -> dict[Port, Tensor]:
        """A tensor like each input that it takes beside the state and the batch."""
        return {}

    def switches(self) -> list[Port]:
        """Those of the other inputs that are 1 or 0, and choose a path."""
        return []

    def stand_in_for(self) -> Sequence[Tensor]:
        """Tensors outside the state that it may write to, as nothing depends on them later."""
        return ()

    def judge_changes(self, changed: Mapping[str, bool]) -> None:
        """Refuse these changes outside the state. Each says whether it is only a container that has grown."""
        if hooks := [name for name in changed if name.endswith("hooks") or "hooks." in name]:
            raise BuildError(
                f"{self.title.capitalize()} adds or removes a hook ({some(hooks, 3)}) and leaves it so, which an "
                "artifact cannot do. Register it before the build, and let it look at a flag or a mask in the state."
            )
        if changed:
            raise BuildError(
                f"{self.title.capitalize()} changes {some(changed, 3)}, which is not under `state`, so an artifact "
                "would keep its first value for ever. Put it under state, in a dict or an object if it is a number. "
                "If it is only a log, return the value and keep the log outside."
            )

    def restoring(self) -> contextlib.AbstractContextManager[Snapshot]:
        """Undo what calls change in Python. The values and gradients of the model's own tensors stay."""
        kept: list[Root] = [("the state", group.roots) for group in self.groups]
        return restoring([*self.roots(), *kept], self.model.tensors())

    def owned(self) -> set[int]:
        """The ids of the objects that it may change."""
        found = {id(table) for held in self.model.held.values() for table, _ in held.places}
        for group in self.groups:
            found |= {id(group.roots), *group.base.owned()}
        return found


@dataclass(eq=False, kw_only=True)
class ModelRoutine(Routine):
    """A model and its loss, and then the backward pass.

    Attributes:
        trained: The parameters whose gradients it gives. None for a forward pass alone.
        differentiable: The inputs whose gradients it gives.
        tangents: The outputs whose gradients arrive from outside.
        objection: What the probe said of the state that the model carries, if it carries any.
        harmless: The names of what it may change outside its groups, once it has been rehearsed.
    """

    title: str = "the model"
    call: ModelCall
    trained: Collection[str] | None
    differentiable: Collection[str] = ()
    tangents: Collection[str] = ()
    objection: BuildError | None = None
    harmless: set[str] | None = None

    def roots(self) -> list[Root]:
        return self.call.roots()

    def stand_in_for(self) -> Sequence[Tensor]:
        return self.call.scratch

    def judge_changes(self, changed: Mapping[str, bool]) -> None:
        """Without an objection, the probe has shown the example's own changes to be harmless. They come first."""
        altered = {name for name, has_only_grown in changed.items() if not has_only_grown}
        if self.objection and altered:
            raise self.objection
        if self.harmless is None or not self.keeps_changes:
            self.harmless = altered
        if unknown := sorted(altered - self.harmless):
            raise BuildError(
                f"On one side of a branch the model changes {some(unknown, 3)}, which is not one of its own "
                "attributes, so an artifact would keep its first value for ever. Keep that in the model."
            )

    def run(self, given: Mapping[Port, Tensor], layers: LayerTracker) -> tuple[Results, Tree | None]:
        weights = {key: held.current() for key, held in self.model.held.items()}
        batch = {key: given["batch", key].requires_grad_(key in self.differentiable) for key in self.batch.tensors}
        loss, output = self.call.run({key: tensor.clone() for key, tensor in batch.items()})
        layers.move()
        outputs: Tensors = {}
        tree = describe(output, "output", outputs, strict=False)
        roots = [(tensor, given["tangent", key]) for key, tensor in outputs.items() if ("tangent", key) in given]
        layers.phase = "backward"
        if loss is not None and loss.requires_grad and self.trained is not None:
            roots.append((loss, torch.ones_like(loss)))
        if roots:
            with layers.in_backward([root for root, _ in roots]):
                autograd.run_backward(*zip(*roots, strict=True))
        found: Results = {("loss", "loss"): loss, **{("output", key): tensor for key, tensor in outputs.items()}}
        found |= {("gradient", key): getattr(weights[key], "grad", None) for key in self.trained or ()}
        return found | {("gradient", input_gradient(key)): batch[key].grad for key in self.differentiable}, tree


def _as_tensors(value: Any, where: str) -> object:
    """What a function returned, with each number as a tensor, since it may differ from call to call."""
    if isinstance(value, bool | np.bool_ | torch.SymBool):
        return torch.full((), bool(value) if isinstance(value, np.bool_) else value, dtype=torch.bool)  # type: ignore[arg-type]
    if isinstance(value, numbers.Real | int | float | fakes.Symbolic):
        return scalar(value)
    if isinstance(value, list | tuple):
        return [_as_tensors(item, f"{where}[{position}]") for position, item in enumerate(value)]
    if (fields := fields_of(value)) is not None:
        return {str(name): _as_tensors(field, f"{where}[{name!r}]") for name, field in fields.items()}
    if value is None or isinstance(value, Tensor):
        return value
    if isinstance(value, str | np.ndarray):
        raise BuildError(f"{where} is a {type(value).__name__}. Return tensors and numbers, and convert them outside.")
    return None


@dataclass(eq=False, kw_only=True)
class FunctionRoutine(Routine):
    """The user's own step, or a method."""

    function: Callable[..., object]

    def roots(self) -> list[Root]:
        return [(self.title, self.function), *self.model.roots()]

    def run(self, given: Mapping[Port, Tensor], layers: LayerTracker) -> tuple[Results, Tree | None]:
        torch.clear_autocast_cache()
        args, kwargs, _ = self.batch.call({key: given["batch", key].clone() for key in self.batch.tensors})
        with layers.following_backward(), reading.caching_casts():
            returned = _as_tensors(self.function(*args, **kwargs), f"What {self.title} returns")
        outputs: Tensors = {}
        tree = describe(returned, "output", outputs, strict=False)
        loss = returned.get("loss") if isinstance(returned, dict) else returned
        found: Results = {("output", key): tensor for key, tensor in outputs.items()}
        if isinstance(loss, Tensor) and loss.is_floating_point() and is_single(loss):
            found["loss", "loss"] = loss.reshape(())
        return found, tree
