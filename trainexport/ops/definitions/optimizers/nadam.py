"""NAdam, which is Adam with Nesterov momentum that grows over time.

State:
    exp_avg, exp_avg_sq: As Adam's.
    mu_product: The product of all momenta so far. It starts at 1. It is one number for the whole parameter, so the
        update is not elementwise.

Arguments:
    momentum, beta2, eps, decoupled_weight_decay: As Adam's.
    momentum_decay: How fast the momentum in force grows from half of ``momentum`` to all of it.
"""

import torch
from torch import Tensor

from trainexport.ops.definitions.optimizers.arithmetic import _coefficients, _descent, _towards
from trainexport.ops.definitions.optimizers.description import GroupOptions, OptimizerDescription


def nadam(
    param: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, mu_product: Tensor,
    step: Tensor, lr: Tensor, momentum: Tensor,
    beta2: float, eps: float, weight_decay: float, momentum_decay: float, decoupled_weight_decay: bool, maximize: bool,
) -> list[Tensor]:  # fmt: skip
    grad = _descent(param, grad, 0.0 if decoupled_weight_decay else weight_decay, maximize)
    count = step.to(torch.float64)
    now, following = (momentum * (1 - 0.5 * 0.96 ** (at * momentum_decay)) for at in (count, count + 1))
    mu_product = mu_product * now.to(mu_product.dtype)
    product = mu_product.to(torch.float64)
    kept, weight, correction, of_grad, of_average = _coefficients(
        param, 1 - lr * weight_decay, 1 - momentum, 1 - beta2**count,
        lr * (1 - now) / (1 - product), lr * following / (1 - product * following),
    )  # fmt: skip
    exp_avg, exp_avg_sq = _towards(exp_avg, grad, weight), exp_avg_sq * beta2 + grad * (1 - beta2) * grad
    param = param * kept if decoupled_weight_decay and weight_decay else param
    change = (grad * of_grad + exp_avg * of_average) / ((exp_avg_sq / correction).sqrt() + eps)
    return [param - change, exp_avg, exp_avg_sq, mu_product]


def _start(options: GroupOptions, param: Tensor) -> dict[str, Tensor]:
    return {"mu_product": torch.ones(())}


DESCRIPTION = OptimizerDescription(nadam, ("NAdam",), _start, switches=("decoupled_weight_decay",))
