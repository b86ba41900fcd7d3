"""The doctor's cases: a model, its batches and its recipe, in a small size and in one for a GPU."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainexport._torch.switches import seeded
from trainexport.builder.build import build
from trainexport.doctor import models

Batch = tuple[Tensor, Tensor]
_ADAMW = partial(torch.optim.AdamW, lr=1e-3)


@dataclass(frozen=True)
class Size:
    """A model, and the shape of a batch of its inputs. With ``words`` they are tokens, and each has a label."""

    make: Callable[[], nn.Module]
    shape: tuple[int, ...]
    words: int = 0

    def model(self) -> nn.Module:
        """It has the same weights every time."""
        with seeded(0):
            return self.make()

    def batch(self, number: int) -> Batch:
        with seeded(1 + number):
            if self.words:
                return torch.randint(self.words, self.shape), torch.randint(self.words, self.shape)
            return torch.randn(self.shape), torch.randint(models.CLASSES, self.shape[:1])


@dataclass(frozen=True)
class Case:
    """``tolerance`` is the error that a tensor may have beside eager's, as a share of its norm."""

    small: Size
    large: Size
    make_optimizer: Callable[..., torch.optim.Optimizer] = _ADAMW
    clip: float | None = None
    bfloat16: bool = False
    tolerance: float = 1e-3

    def optimizer(self, parameters: Iterable[Tensor], **options: object) -> torch.optim.Optimizer:
        return self.make_optimizer(parameters, **options)

    def build(self, size: Size, out: Path, rows: int | None = None) -> None:
        """``rows`` shortens the example batch, on which the build's own check runs."""
        model, example = size.model(), [tensor[:rows] for tensor in size.batch(0)]
        options: dict[str, Any] = {"clip_grad_norm": self.clip, "autocast": "bfloat16" if self.bfloat16 else None}
        build(model, out, example, optimizer=self.optimizer(model.parameters()), **options)


def _gpt(attention_dropout: float, dropout: float) -> Case:
    small = Size(partial(models.Gpt, 48, 10, 32, 1, attention_dropout, dropout), (4, 10), words=48)
    return Case(small, Size(partial(models.Gpt, 4096, 256, 256, 3, attention_dropout, dropout), (32, 256), words=4096))


_MLP = Case(Size(partial(models.mlp, 32), (16, 32)), Size(partial(models.mlp, 1024), (1024, 1024)))
CASES = {
    "mlp": _MLP,
    "cnn": Case(Size(partial(models.cnn, 8, 8), (8, 3, 8, 8)), Size(partial(models.cnn, 64, 32), (128, 3, 32, 32))),
    "gpt": _gpt(0.0, 0.0),
    "gpt-dropout": _gpt(0.1, 0.1),
    "lstm": Case(Size(partial(models.lstm, 16), (8, 6, 16)), Size(partial(models.lstm, 256), (128, 32, 256))),
    "nadam": replace(_MLP, make_optimizer=partial(torch.optim.NAdam, lr=1e-3), clip=0.05),
    # Adam would turn bfloat16's rounding of a small gradient into a whole step.
    "bfloat16": replace(
        _gpt(0.0, 0.0), make_optimizer=partial(torch.optim.SGD, lr=0.1, momentum=0.9), bfloat16=True, tolerance=5e-2
    ),
    "attention-dropout": _gpt(0.5, 0.0),  # with no other draws, which would hide a fault in these
}
