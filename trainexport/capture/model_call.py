"""One call of the model and its loss. The trace and the eager check both run exactly this."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from trainexport.capture import losses
from trainexport.capture.batch import Batch
from trainexport.capture.model import Model
from trainexport.capture.python_state.reachable import Root
from trainexport.capture.python_state.snapshot import Snapshot, restoring


@dataclass(frozen=True)
class ModelCall:
    """``loss`` is None where the model returns its own. A stage has none at all.

    The probe adds to ``scratch`` the tensors outside the model that a call writes to, and that no later call depends
    on, such as a loss's running total. A trace writes to copies of them.
    """

    model: Model
    batch: Batch
    loss: losses.LossFunction | None = None
    autocast: bool = False
    is_stage: bool = False
    scratch: list[torch.Tensor] = field(default_factory=list)

    def _precision(self) -> contextlib.AbstractContextManager[object]:
        """Not a disabled autocast: that would keep the model's own regions from dropping their cached casts."""
        return torch.autocast("cpu", dtype=torch.bfloat16) if self.autocast else contextlib.nullcontext()

    def roots(self) -> list[Root]:
        """Where the Python-side state of a call starts. A layer that the loss shares with the model is the model's."""
        return [*self.model.roots(), ("the loss", self.loss)]

    def snapshot(self) -> Snapshot:
        return Snapshot(self.roots(), self.model.tensors())

    def restoring(self) -> contextlib.AbstractContextManager[Snapshot]:
        """Undo the changes that calls make to the Python side of the model and the loss.

        The values and gradients of the model's ``held`` tensors stay: ``Model.load`` sets those.
        """
        return restoring(self.roots(), self.model.tensors())

    def output(self, tensors: Mapping[str, torch.Tensor]) -> object:
        """What the model returns when these tensors stand in the place of the example's."""
        torch.clear_autocast_cache()
        args, kwargs, _ = self.batch.call(tensors)
        with self._precision():
            return self.model.module(*args, **kwargs)

    def run(self, tensors: Mapping[str, torch.Tensor]) -> tuple[torch.Tensor | None, object]:
        """The loss and the model's output."""
        output = self.output(tensors)
        return self.loss_of(output, tensors), output

    def loss_of(self, output: object, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor | None:
        if self.is_stage:
            return None
        with self._precision():
            loss = self.loss(output, self.batch.call(tensors)[2]) if self.loss is not None else losses.own_loss(output)
        return losses.as_scalar(loss, attached=self.loss is not None)
