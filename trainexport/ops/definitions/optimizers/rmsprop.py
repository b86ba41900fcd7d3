"""RMSprop, which divides each gradient by the root mean square of recent ones.

State:
    square_avg: The moving average of the squared gradient.
    grad_avg: The moving average of the gradient. Only if ``centered``.
    momentum_buffer: The decaying sum of changes. There is none if the momentum is 0 at the build.

Arguments:
    alpha: The share of each average that an update keeps.
    eps: Added to the divisor.
"""

from torch import Tensor

from trainexport.ops.definitions.optimizers.arithmetic import _coefficients, _descent, _present, _towards
from trainexport.ops.definitions.optimizers.description import GroupOptions, OptimizerDescription, zeros_like


def rmsprop(
    param: Tensor, grad: Tensor, square_avg: Tensor, grad_avg: Tensor | None, momentum_buffer: Tensor | None,
    lr: Tensor, momentum: Tensor, alpha: float, eps: float, weight_decay: float, maximize: bool,
) -> list[Tensor]:  # fmt: skip
    """It is centred if it has a ``grad_avg``."""
    grad = _descent(param, grad, weight_decay, maximize)
    lr, momentum = _coefficients(param, lr, momentum)
    variance = square_avg = square_avg * alpha + grad * (1 - alpha) * grad
    if grad_avg is not None:
        grad_avg = _towards(grad_avg, grad, 1 - alpha)
        variance = square_avg - grad_avg * grad_avg
    change = grad / (variance.sqrt() + eps)
    if momentum_buffer is not None:
        change = momentum_buffer = momentum_buffer * momentum + change
    return _present(param - change * lr, square_avg, grad_avg, momentum_buffer)


def _start(options: GroupOptions, param: Tensor) -> dict[str, Tensor]:
    needed = {"grad_avg": options["centered"], "momentum_buffer": options["momentum"] > 0}
    return {slot: zeros_like(param) for slot in needed if needed[slot]}


DESCRIPTION = OptimizerDescription(rmsprop, ("RMSprop",), _start, switches=("centered",), is_elementwise=True)
