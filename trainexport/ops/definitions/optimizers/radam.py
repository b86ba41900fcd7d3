"""RAdam, which is Adam with a correction for the variance of its first updates.

State:
    exp_avg, exp_avg_sq: As Adam's.

Arguments:
    momentum, beta2, eps, decoupled_weight_decay: As Adam's.
"""

import torch
from torch import Tensor

from trainexport.ops.definitions.optimizers.arithmetic import _coefficients, _descent, _towards
from trainexport.ops.definitions.optimizers.description import OptimizerDescription


def radam(
    param: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: Tensor, lr: Tensor, momentum: Tensor,
    beta2: float, eps: float, weight_decay: float, decoupled_weight_decay: bool, maximize: bool,
) -> list[Tensor]:  # fmt: skip
    """Plain momentum until the variance's estimate is tractable, and rectified Adam from then on."""
    grad = _descent(param, grad, 0.0 if decoupled_weight_decay else weight_decay, maximize)
    count, limit = step.to(torch.float64), 2 / (1 - beta2) - 1
    correction = 1 - beta2**count
    length = limit - 2 * count * beta2**count / correction
    rectifier = (correction * (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)).sqrt()
    size = lr / (1 - momentum**count) * rectifier.masked_fill(length <= 5, 1.0)
    kept, weight, size = _coefficients(param, 1 - lr * weight_decay, 1 - momentum, size)
    exp_avg, exp_avg_sq = _towards(exp_avg, grad, weight), exp_avg_sq * beta2 + grad * (1 - beta2) * grad
    param = param * kept if decoupled_weight_decay and weight_decay else param
    return [param - exp_avg * size / (exp_avg_sq.sqrt() + eps).masked_fill(length <= 5, 1.0), exp_avg, exp_avg_sq]


DESCRIPTION = OptimizerDescription(radam, ("RAdam",), switches=("decoupled_weight_decay",), is_elementwise=True)
