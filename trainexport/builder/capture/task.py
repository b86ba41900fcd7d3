"""One call of the model and its loss. The trace and the eager check both run exactly this."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from trainexport.builder.capture import losses
from trainexport.builder.capture.batch import Batch
from trainexport.builder.capture.model import Model


@dataclass(frozen=True)
class Task:
    """``loss`` is None where the model returns its own. A stage has none at all."""

    model: Model
    batch: Batch
    loss: losses.LossFunction | None = None
    autocast: bool = False
    is_stage: bool = False

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        """Not a disabled autocast: that would keep the model's own regions from dropping their cached casts."""
        return torch.autocast("cpu", dtype=torch.bfloat16) if self.autocast else contextlib.nullcontext()

    def restoring(self) -> contextlib.AbstractContextManager[None]:
        """Undo the changes that calls make to the Python side of the model and the loss."""
        return self.model.restoring()

    def output(self, tensors: Mapping[str, torch.Tensor]) -> Any:
        torch.clear_autocast_cache()
        args, kwargs, _ = self.batch.call(tensors)
        with self._precision():
            return self.model.module(*args, **kwargs)

    def run(self, tensors: Mapping[str, torch.Tensor]) -> tuple[torch.Tensor | None, Any]:
        """The loss and the model's output."""
        output = self.output(tensors)
        if self.is_stage:
            return None, output
        with self._precision():
            loss = self.loss(output, self.batch.call(tensors)[2]) if self.loss else losses.own_loss(output)
        return losses.as_scalar(loss, attached=self.loss is not None), output
