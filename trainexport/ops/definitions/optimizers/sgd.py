"""Stochastic gradient descent, with or without momentum.

State:
    momentum_buffer: The decaying sum of gradients. There is none if the momentum is 0 at the build.

Arguments:
    dampening: The share of each gradient but the first that is kept out of the buffer.
    nesterov: Whether to step along the gradient plus the decayed buffer, and not along the buffer.
"""

import torch
from torch import Tensor

from trainexport.ops.definitions.optimizers.arithmetic import _coefficients, _descent, _present
from trainexport.ops.definitions.optimizers.description import GroupOptions, OptimizerDescription, zeros_like


def sgd(
    param: Tensor,
    grad: Tensor,
    momentum_buffer: Tensor | None,
    step: Tensor,
    lr: Tensor,
    momentum: Tensor,
    dampening: float,
    weight_decay: float,
    nesterov: bool,
    maximize: bool,
) -> list[Tensor]:
    """SGD. The buffer starts as zeros, and takes the first gradient undampened."""
    grad = _descent(param, grad, weight_decay, maximize)
    lr, momentum, share = _coefficients(param, lr, momentum, 1 - dampening * (step > 1).to(torch.float64))
    if momentum_buffer is not None:
        momentum_buffer = momentum_buffer * momentum + (grad * share if dampening else grad)
        grad = grad + momentum_buffer * momentum if nesterov else momentum_buffer
    return _present(param - grad * lr, momentum_buffer)


def _start(options: GroupOptions, param: Tensor) -> dict[str, Tensor]:
    return {"momentum_buffer": zeros_like(param)} if options["momentum"] else {}


DESCRIPTION = OptimizerDescription(sgd, ("SGD",), _start, counts_steps=False, is_elementwise=True)
