"""Adafactor, which keeps a matrix's squared gradients as one average for each row and each column.

State:
    row_var, col_var: Those moving averages, for a parameter with two axes or more.
    variance: The moving average of the squared gradient, for any other.

Arguments:
    beta2_decay: An update's weight in the averages is its number raised to this power.
    eps1: The first of ``eps``, a floor for the divisor. By default it is the dtype's epsilon.
    eps2: The second of ``eps``, a floor for the parameter's root mean square, which scales the rate.
    d: The root mean square to which a change is clipped.
    weight_decay: It shrinks the parameter itself, as AdamW's does.
"""

import torch
from torch import Tensor

from trainexport.ops.definitions.optimizers.arithmetic import _coefficients, _present, _towards
from trainexport.ops.definitions.optimizers.description import GroupOptions, OptimizerDescription, zeros_like


def adafactor(
    param: Tensor, grad: Tensor, row_var: Tensor | None, col_var: Tensor | None, variance: Tensor | None,
    step: Tensor, lr: Tensor,
    beta2_decay: float, eps1: float, eps2: float, d: float, weight_decay: float, maximize: bool,
) -> list[Tensor]:  # fmt: skip
    """A matrix has a ``row_var`` and a ``col_var``; a vector has a ``variance``."""
    grad, count = -grad if maximize else grad, step.to(torch.float64)
    kept, weight, rate = _coefficients(param, 1 - lr * weight_decay, count**beta2_decay, torch.minimum(lr, count**-0.5))
    squares = estimate = grad * grad
    if row_var is not None and col_var is not None:
        row_var = _towards(row_var, squares.mean(-1, keepdim=True), weight)
        col_var = _towards(col_var, squares.mean(-2, keepdim=True), weight)
        estimate = row_var * col_var / row_var.mean(-2, keepdim=True).clamp(min=eps1)
    elif variance is not None:
        estimate = variance = _towards(variance, squares, weight)
    change = grad * estimate.clamp(min=eps1 * eps1).rsqrt()
    size = (param * param).mean().sqrt().clamp(min=eps2) * rate / ((change * change).mean().sqrt() / d).clamp(min=1.0)
    return _present(param * kept - change * size, row_var, col_var, variance)


def _start(options: GroupOptions, param: Tensor) -> dict[str, Tensor]:
    if param.dim() < 2:
        return {"variance": zeros_like(param)}
    return {"row_var": zeros_like(param[..., :1]), "col_var": zeros_like(param[..., :1, :])}


def _derive(options: GroupOptions, param: Tensor) -> dict[str, float]:
    eps1, eps2 = options["eps"]
    return {"eps1": torch.finfo(param.dtype).eps if eps1 is None else eps1, "eps2": eps2}


DESCRIPTION = OptimizerDescription(adafactor, ("Adafactor",), _start, _derive)
