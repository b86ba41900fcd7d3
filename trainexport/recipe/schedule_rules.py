"""torch's learning-rate schedulers as functions on scalar tensors.

Like torch's own, a rule gives the next rate from the current one, so a rate set at run time carries on
as it would in eager. Each takes the scheduler's epoch after it has stepped, in float64.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import lr_scheduler

from trainexport._torch.optim import anneals_by_cosine, phases

Rates = tuple[Tensor, Tensor]  # a group's learning rate and momentum
Rule = Callable[[Any, int, Tensor, Tensor], Tensor]  # each takes a scheduler of its own class


def _step(scheduler: lr_scheduler.StepLR, group: int, epoch: Tensor, lr: Tensor) -> Tensor:
    return torch.where(epoch % scheduler.step_size == 0, lr * scheduler.gamma, lr)


def _multi_step(scheduler: lr_scheduler.MultiStepLR, group: int, epoch: Tensor, lr: Tensor) -> Tensor:
    for milestone, times in scheduler.milestones.items():
        lr = torch.where(epoch == milestone, lr * scheduler.gamma**times, lr)
    return lr


def _constant(scheduler: lr_scheduler.ConstantLR, group: int, epoch: Tensor, lr: Tensor) -> Tensor:
    return torch.where(epoch == scheduler.total_iters, lr * (1.0 / scheduler.factor), lr)


def _linear(scheduler: lr_scheduler.LinearLR, group: int, epoch: Tensor, lr: Tensor) -> Tensor:
    rise = scheduler.end_factor - scheduler.start_factor
    grown = lr * (1 + rise / (scheduler.total_iters * scheduler.start_factor + (epoch - 1) * rise))
    return torch.where(epoch <= scheduler.total_iters, grown, lr)


def _polynomial(scheduler: lr_scheduler.PolynomialLR, group: int, epoch: Tensor, lr: Tensor) -> Tensor:
    left = scheduler.total_iters - epoch
    return torch.where(left >= 0, lr * (left / (left + 1)) ** scheduler.power, lr)


def _cosine(scheduler: lr_scheduler.CosineAnnealingLR, group: int, epoch: Tensor, lr: Tensor) -> Tensor:
    period, floor = scheduler.T_max, scheduler.eta_min
    now, before = (1 + (math.pi * at / period).cos() for at in (epoch, epoch - 1))
    rebound = lr + (float(scheduler.base_lrs[group]) - floor) * (1 - math.cos(math.pi / period)) / 2
    return torch.where((epoch - 1 + period) % (2 * period) == 0, rebound, now / before * (lr - floor) + floor)


def one_cycle(scheduler: lr_scheduler.OneCycleLR, group: int, epoch: Tensor, quantity: str) -> Tensor:
    """The ``lr`` or the ``momentum``. Past the end, where torch raises, it stays at its last value."""
    epoch = epoch.clamp(max=scheduler.total_steps)
    found, begins = epoch, 0.0
    for number, (ends, first, last) in enumerate(phases(scheduler, group, quantity)):
        done = (epoch - begins) / (ends - begins)
        if anneals_by_cosine(scheduler):
            done = (1 - (math.pi * done).cos()) / 2
        value = first + (last - first) * done
        found = torch.where(epoch > begins, value, found) if number else value
        begins = ends
    return found


RULES: dict[type, Rule] = {
    lr_scheduler.StepLR: _step,
    lr_scheduler.MultiStepLR: _multi_step,
    lr_scheduler.ConstantLR: _constant,
    lr_scheduler.LinearLR: _linear,
    lr_scheduler.ExponentialLR: lambda scheduler, group, epoch, lr: lr * scheduler.gamma,
    lr_scheduler.PolynomialLR: _polynomial,
    lr_scheduler.CosineAnnealingLR: _cosine,
    lr_scheduler.OneCycleLR: lambda scheduler, group, epoch, lr: one_cycle(scheduler, group, epoch, "lr"),
}
