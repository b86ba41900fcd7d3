"""One parameter's update, as a pure function, for each ``torch.optim`` optimizer.

Each takes the parameter, its gradient, the optimizer's tensors for it, and then scalars: ``step`` (int64,
1 for the first update), ``lr`` and ``momentum`` (float64; Adam's first beta is its momentum). It returns
the new parameter, followed by the new value of each optimizer tensor that it was given.

A square is weighted before its second factor, as in torch, so that it overflows no sooner than there.
"""

import torch
from torch import Tensor


def _coefficients(param: Tensor, *scalars: Tensor) -> tuple[Tensor, ...]:
    """float64 scalars in the update's precision. Stacking them keeps a compiler from redoing them per element."""
    dtype = torch.promote_types(param.dtype, torch.float32) if param.dim() else param.dtype
    return torch.stack(scalars).to(dtype).unbind()


def _descent(param: Tensor, grad: Tensor, weight_decay: float, maximize: bool) -> Tensor:
    grad = -grad if maximize else grad
    return grad + weight_decay * param if weight_decay else grad


def _towards(average: Tensor, sample: Tensor, weight: Tensor | float) -> Tensor:
    return average + (sample - average) * weight


def _present(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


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


def adagrad(
    param: Tensor, grad: Tensor, sum: Tensor, step: Tensor, lr: Tensor,
    lr_decay: float, eps: float, weight_decay: float, maximize: bool,
) -> list[Tensor]:  # fmt: skip
    grad = _descent(param, grad, weight_decay, maximize)
    (size,) = _coefficients(param, lr / (1 + (step - 1).to(torch.float64) * lr_decay))
    sum = sum + grad * grad
    return [param - grad * size / (sum.sqrt() + eps), sum]


def adadelta(
    param: Tensor, grad: Tensor, square_avg: Tensor, acc_delta: Tensor, lr: Tensor,
    rho: float, eps: float, weight_decay: float, maximize: bool,
) -> list[Tensor]:  # fmt: skip
    grad = _descent(param, grad, weight_decay, maximize)
    (lr,) = _coefficients(param, lr)
    square_avg = square_avg * rho + grad * (1 - rho) * grad
    delta = (acc_delta + eps).sqrt() / (square_avg + eps).sqrt() * grad
    return [param - delta * lr, square_avg, acc_delta * rho + delta * (1 - rho) * delta]


def adamax(
    param: Tensor, grad: Tensor, exp_avg: Tensor, exp_inf: Tensor, step: Tensor, lr: Tensor, momentum: Tensor,
    beta2: float, eps: float, weight_decay: float, maximize: bool,
) -> list[Tensor]:  # fmt: skip
    grad = _descent(param, grad, weight_decay, maximize)
    weight, size = _coefficients(param, 1 - momentum, lr / (1 - momentum ** step.to(torch.float64)))
    exp_avg, exp_inf = _towards(exp_avg, grad, weight), torch.maximum(exp_inf * beta2, grad.abs() + eps)
    return [param - exp_avg * size / exp_inf, exp_avg, exp_inf]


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
