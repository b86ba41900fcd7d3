"""Adagrad, which divides each element's step by the root of the sum of its squared gradients.

State:
    sum: That sum. It starts at the option ``initial_accumulator_value``.

Arguments:
    lr_decay: The rate is divided by 1 plus this much for each earlier update.
    eps: Added to the divisor.
"""

import torch
from torch import Tensor

from trainexport.ops.definitions.optimizers.arithmetic import _coefficients, _descent
from trainexport.ops.definitions.optimizers.description import GroupOptions, OptimizerDescription


def adagrad(
    param: Tensor, grad: Tensor, sum: Tensor, step: Tensor, lr: Tensor,
    lr_decay: float, eps: float, weight_decay: float, maximize: bool,
) -> list[Tensor]:  # fmt: skip
    grad = _descent(param, grad, weight_decay, maximize)
    (size,) = _coefficients(param, lr / (1 + (step - 1).to(torch.float64) * lr_decay))
    sum = sum + grad * grad
    return [param - grad * size / (sum.sqrt() + eps), sum]


def _start(options: GroupOptions, param: Tensor) -> dict[str, Tensor]:
    start = options.get("initial_accumulator_value", 0)
    return {"sum": torch.full(param.shape, complex(start, start) if param.is_complex() else start, dtype=param.dtype)}


DESCRIPTION = OptimizerDescription(adagrad, ("Adagrad",), _start, is_elementwise=True)
