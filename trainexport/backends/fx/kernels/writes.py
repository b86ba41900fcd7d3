"""Writes to state, many tensors at a time.

A kernel here changes nothing yet: it adds its call to a list of writes. ``make_writes`` then makes them all in one
call of C code. Python runs signal handlers only between its own instructions, so Ctrl-C comes before all of them or
after all of them.
"""

import functools
import operator
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from trainexport._torch import running
from trainexport.backends.fx.passes import fused_update
from trainexport.backends.fx.passes.writes import ASSIGN
from trainexport.execution.operators import implements

Writes = list[Callable[[], object]]  # calls of torch's own functions, with no Python in them


def _in_layout(grads: Sequence[Tensor], params: Sequence[Tensor]) -> list[Tensor]:
    """Fused kernels pair elements by their order in memory, so other strides would give a wrong update silently."""
    return [g if g.stride() == p.stride() else torch.empty_like(p).copy_(g) for g, p in zip(grads, params, strict=True)]


@implements(fused_update.FUSED_ADAM)
def fused_adam(
    param: Sequence[Tensor], grad: Sequence[Tensor], exp_avg: Sequence[Tensor], exp_avg_sq: Sequence[Tensor],
    max_exp_avg_sq: Sequence[Tensor] | None, step: Tensor, lr: Tensor, momentum: Tensor,
    beta2: float, eps: float, weight_decay: float, decoupled_weight_decay: bool, maximize: bool, writes: Writes,
) -> None:  # fmt: skip
    steps = [step if step.is_cpu else step.float()] * len(param)
    write = functools.partial(
        running.fused_adamw if decoupled_weight_decay else running.fused_adam,
        param, _in_layout(grad, param), exp_avg, exp_avg_sq, max_exp_avg_sq or (), steps,
        lr=lr.item(), beta1=momentum.item(), beta2=beta2, weight_decay=weight_decay, eps=eps,
        amsgrad=max_exp_avg_sq is not None, maximize=maximize,
    )  # fmt: skip
    writes.append(write)


@implements(fused_update.FUSED_SGD)
def fused_sgd(
    param: Sequence[Tensor], grad: Sequence[Tensor], momentum_buffer: Sequence[Tensor] | None, step: Tensor,
    lr: Tensor, momentum: Tensor, dampening: float, weight_decay: float, nesterov: bool, maximize: bool, writes: Writes,
) -> None:  # fmt: skip
    beta = momentum.item() if momentum_buffer else 0.0
    write = functools.partial(
        running.fused_sgd,
        param, _in_layout(grad, param), momentum_buffer if beta else (), weight_decay=weight_decay, momentum=beta,
        lr=lr.item(), dampening=dampening, nesterov=nesterov, maximize=maximize, is_first_step=step.item() == 1,
    )  # fmt: skip
    writes.append(write)


@implements(ASSIGN)
def assign(targets: Sequence[Tensor], sources: Sequence[Tensor], writes: Writes) -> None:
    writes.append(functools.partial(running.copy_each, targets, sources))


def make_writes(writes: Writes) -> None:
    if running.function_mode_is_on():  # such as the one of set_default_device, which is Python
        with running.no_function_modes():
            make_writes(writes)
    else:
        list(map(operator.call, writes))
