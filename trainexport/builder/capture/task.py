"""One call of the model and its loss. The trace and the eager check both run exactly this."""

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

    def output(self, tensors: Mapping[str, torch.Tensor]) -> Any:
        args, kwargs, _ = self.batch.call(tensors)
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=self.autocast):
            return self.model.module(*args, **kwargs)

    def run(self, tensors: Mapping[str, torch.Tensor]) -> tuple[torch.Tensor | None, Any]:
        """The loss and the model's output."""
        output = self.output(tensors)
        if self.is_stage:
            return None, output
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=self.autocast):
            loss = self.loss(output, self.batch.call(tensors)[2]) if self.loss else losses.own_loss(output)
        return losses.as_scalar(loss, attached=self.loss is not None), output
