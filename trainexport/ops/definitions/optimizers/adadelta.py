"""Adadelta, which scales each gradient by the size of recent changes over that of recent gradients.

State:
    square_avg, acc_delta: The moving averages of the squared gradient and of the squared change.

Arguments:
    rho: The share of each average that an update keeps.
    eps: Added under both roots.
"""

from torch import Tensor

from trainexport.ops.definitions.optimizers.arithmetic import _coefficients, _descent
from trainexport.ops.definitions.optimizers.description import OptimizerDescription


def adadelta(
    param: Tensor, grad: Tensor, square_avg: Tensor, acc_delta: Tensor, lr: Tensor,
    rho: float, eps: float, weight_decay: float, maximize: bool,
) -> list[Tensor]:  # fmt: skip
    grad = _descent(param, grad, weight_decay, maximize)
    (lr,) = _coefficients(param, lr)
    square_avg = square_avg * rho + grad * (1 - rho) * grad
    delta = (acc_delta + eps).sqrt() / (square_avg + eps).sqrt() * grad
    return [param - delta * lr, square_avg, acc_delta * rho + delta * (1 - rho) * delta]


DESCRIPTION = OptimizerDescription(adadelta, ("Adadelta",), is_elementwise=True)
