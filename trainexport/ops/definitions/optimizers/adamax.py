"""Adamax, which is Adam with a decaying maximum in place of the root mean square.

State:
    exp_avg: The moving average of the gradient.
    exp_inf: The decaying maximum of the gradient's magnitude.

Arguments:
    momentum, beta2: The two ``betas``, which are the shares of those two that an update keeps.
    eps: Added to the magnitude, so that the divisor is never 0.
"""

import torch
from torch import Tensor

from trainexport.ops.definitions.optimizers.arithmetic import _coefficients, _descent, _towards
from trainexport.ops.definitions.optimizers.description import OptimizerDescription


def adamax(
    param: Tensor, grad: Tensor, exp_avg: Tensor, exp_inf: Tensor, step: Tensor, lr: Tensor, momentum: Tensor,
    beta2: float, eps: float, weight_decay: float, maximize: bool,
) -> list[Tensor]:  # fmt: skip
    grad = _descent(param, grad, weight_decay, maximize)
    weight, size = _coefficients(param, 1 - momentum, lr / (1 - momentum ** step.to(torch.float64)))
    exp_avg, exp_inf = _towards(exp_avg, grad, weight), torch.maximum(exp_inf * beta2, grad.abs() + eps)
    return [param - exp_avg * size / exp_inf, exp_avg, exp_inf]


DESCRIPTION = OptimizerDescription(adamax, ("Adamax",), is_elementwise=True)
