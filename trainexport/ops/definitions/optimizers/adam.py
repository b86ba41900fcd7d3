"""Adam, and AdamW, which is Adam with decoupled weight decay.

A square is weighted before its second factor, as in torch, so that it overflows no sooner than there.

State:
    exp_avg, exp_avg_sq: The moving averages of the gradient and of its square.
    max_exp_avg_sq: The largest ``exp_avg_sq`` so far. Only with ``amsgrad``.

Arguments:
    momentum, beta2: The two ``betas``, which are the shares of the two averages that an update keeps.
    eps: Added to the divisor.
    decoupled_weight_decay: Whether weight decay shrinks the parameter itself, and stays out of the averages.
"""

import torch
from torch import Tensor

from trainexport.ops.definitions.optimizers.arithmetic import _coefficients, _descent, _present, _towards
from trainexport.ops.definitions.optimizers.description import GroupOptions, OptimizerDescription, zeros_like


def adam(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    max_exp_avg_sq: Tensor | None,
    step: Tensor,
    lr: Tensor,
    momentum: Tensor,
    beta2: float,
    eps: float,
    weight_decay: float,
    decoupled_weight_decay: bool,
    maximize: bool,
) -> list[Tensor]:
    """Adam, and with decoupled weight decay AdamW."""
    grad = _descent(param, grad, 0.0 if decoupled_weight_decay else weight_decay, maximize)
    count = step.to(torch.float64)
    root = (1 - beta2**count).sqrt()
    kept, weight, floor, size = _coefficients(
        param, 1 - lr * weight_decay, 1 - momentum, eps * root, lr * root / (1 - momentum**count)
    )
    exp_avg = _towards(exp_avg, grad, weight)
    second = exp_avg_sq = exp_avg_sq * beta2 + grad * (1 - beta2) * grad
    if max_exp_avg_sq is not None:
        second = max_exp_avg_sq = torch.maximum(max_exp_avg_sq, exp_avg_sq)
    if decoupled_weight_decay and weight_decay:
        param = param * kept
    return _present(param - exp_avg * size / (second.sqrt() + floor), exp_avg, exp_avg_sq, max_exp_avg_sq)


def _start(options: GroupOptions, param: Tensor) -> dict[str, Tensor]:
    return {"max_exp_avg_sq": zeros_like(param)} if options["amsgrad"] else {}


_SWITCHES = ("decoupled_weight_decay", "amsgrad")
DESCRIPTION = OptimizerDescription(adam, ("Adam", "AdamW"), _start, switches=_SWITCHES, is_elementwise=True)
