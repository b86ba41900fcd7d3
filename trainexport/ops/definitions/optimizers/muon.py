"""Muon, which steps along the orthogonal matrix that is nearest to the average gradient.

It refuses an ``adjust_lr_fn`` that it does not know.

State:
    momentum_buffer: The moving average of the gradient.

Arguments:
    lr_ratio: The factor on the rate, which ``adjust_lr_fn`` gives for the matrix's shape.
    ns_coefficients, ns_steps: The polynomial of the Newton-Schulz iteration, and how often it is applied.
    eps: A floor for the norm that the matrix is first divided by.
    weight_decay: It shrinks the parameter itself, as AdamW's does.
    nesterov: Whether to mix the gradient into the average once more before the iteration.
"""

import math

import torch
from torch import Tensor

from trainexport.errors import BuildError, some
from trainexport.ops.definitions.optimizers.arithmetic import _coefficients
from trainexport.ops.definitions.optimizers.description import GroupOptions, OptimizerDescription


def muon(
    param: Tensor, grad: Tensor, momentum_buffer: Tensor, lr: Tensor, momentum: Tensor,
    lr_ratio: float, ns_coefficients: list[float], ns_steps: int, eps: float, weight_decay: float, nesterov: bool,
) -> list[Tensor]:  # fmt: skip
    """The Newton-Schulz iteration is in bfloat16, as torch's is."""
    kept, size, weight, momentum = _coefficients(param, 1 - lr * weight_decay, lr * lr_ratio, 1 - momentum, momentum)
    grad = grad.contiguous()
    momentum_buffer = momentum_buffer.lerp(grad, weight.to(grad.dtype))
    change = grad.lerp(momentum_buffer, momentum.to(grad.dtype)) if nesterov else momentum_buffer
    tall, (linear, cubic, quintic) = param.shape[0] > param.shape[1], ns_coefficients
    change = change.to(torch.bfloat16).t() if tall else change.to(torch.bfloat16)
    change = change / torch.linalg.vector_norm(change).clamp(min=eps)
    for _ in range(min(ns_steps, 99)):
        gram = change @ change.t()
        change = torch.addmm(change, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), change, beta=linear)
    return [param * kept - (change.t() if tall else change).to(param.dtype) * size, momentum_buffer]


def _derive(options: GroupOptions, param: Tensor) -> dict[str, float]:
    rows, columns = param.shape
    ratios = {"original": math.sqrt(max(1, rows / columns)), "match_rms_adamw": 0.2 * math.sqrt(max(rows, columns))}
    rule = options["adjust_lr_fn"] or "original"
    if rule not in ratios:
        raise BuildError(f"Expected Muon's adjust_lr_fn to be one of {some(ratios)}, and found {rule!r}.")
    return {"lr_ratio": ratios[rule]}


DESCRIPTION = OptimizerDescription(muon, ("Muon",), derive=_derive, counts_steps=False)
