"""Writes to state, many tensors at a time.

A kernel here changes nothing yet: it adds its call to a list of writes. ``make_writes`` then makes them all in one
call of C code. Python runs signal handlers only between its own instructions, so Ctrl-C comes before all of them or
after all of them.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trainexport._torch import running
from trainexport.backends.fx.kernels import gpu_constants
from trainexport.backends.fx.passes import fused_update
from trainexport.backends.fx.passes.in_place import OVERWRITE_IF
from trainexport.backends.fx.passes.writes import ASSIGN, ASSIGN_IF
from trainexport.execution.operators import implements, resolve

Writes = list[Callable[[], object]]  # calls of torch's own functions, with no Python in them


def in_layout(grads: Sequence[Tensor], params: Sequence[Tensor]) -> list[Tensor]:
    """Fused kernels pair elements by their order in memory, so other strides would give a wrong update silently."""
    return [g if g.stride() == p.stride() else torch.empty_like(p).copy_(g) for g, p in zip(grads, params, strict=True)]


@implements(fused_update.FUSED_ADAM)
def fused_adam(
    param: Sequence[Tensor], grad: Sequence[Tensor], exp_avg: Sequence[Tensor], exp_avg_sq: Sequence[Tensor],
    max_exp_avg_sq: Sequence[Tensor] | None, step: Tensor, lr: Tensor, momentum: Tensor,
    beta2: float, eps: float, weight_decay: float, decoupled_weight_decay: bool, maximize: bool, writes: Writes,
) -> None:  # fmt: skip
    steps = [step if param[0].is_cpu else gpu_constants.number(int(step), param[0].device)] * len(param)
    write = functools.partial(
        running.fused_adamw if decoupled_weight_decay else running.fused_adam,
        param, in_layout(grad, param), exp_avg, exp_avg_sq, max_exp_avg_sq or (), steps,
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
        param, in_layout(grad, param), momentum_buffer if beta else (), weight_decay=weight_decay, momentum=beta,
        lr=lr.item(), dampening=dampening, nesterov=nesterov, maximize=maximize,
        is_first_step=bool(beta) and step.item() == 1,
    )  # fmt: skip
    writes.append(write)


@implements(fused_update.ON_COPIES)
def fused_on_copies(kernel: str, updated: Sequence[str], **arguments: Any) -> list[Tensor] | Tensor:
    """The results of one of the fused kernels, which leaves its operands as they are."""
    copies = {name: [torch.empty_like(param) for param in arguments["param"]] for name in updated}
    results = [copy for name in updated for copy in copies[name]]
    running.copy_each(results, [tensor for name in updated for tensor in arguments[name]])
    writes: Writes = []
    resolve(kernel).function(**arguments | copies, writes=writes)
    make_writes(writes)
    return results if len(results) > 1 else results[0]


@implements(OVERWRITE_IF)
def overwrite_if(target: Tensor, source: Tensor, condition: Tensor, wanted: bool, writes: Writes) -> None:
    if not condition.is_cpu:
        first, second = (source, target) if wanted else (target, source)
        writes.append(functools.partial(torch.where, condition.clone(), first, second, out=target))
    elif condition.item() == wanted:
        writes.append(functools.partial(target.copy_, source))


@implements(ASSIGN)
def assign(targets: Sequence[Tensor], sources: Sequence[Tensor], writes: Writes) -> None:
    writes.append(functools.partial(running.copy_each, targets, sources))


@implements(ASSIGN_IF)
def assign_if(targets: Sequence[Tensor], sources: Sequence[Tensor], when: Tensor, writes: Writes) -> None:
    pairs = zip(targets, sources, strict=True)
    writes += [functools.partial(torch.where, when, source, target, out=target) for target, source in pairs]


def make_writes(writes: Writes) -> None:
    if running.function_mode_is_on():  # such as the one of set_default_device, which is Python
        with running.no_function_modes():
            make_writes(writes)
    else:
        list(map(operator.call, writes))
