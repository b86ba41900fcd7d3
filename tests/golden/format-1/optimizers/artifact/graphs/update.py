"""The `update` graph of a trainexport artifact. It needs torch and safetensors alone.

    state = initial_state()
    outputs, changed = update(state, ...)
    state.update(changed)

`outputs` is keyed by role and then by name, as in outputs["loss"]["loss"]. A fault other than 0 means that an
index was out of range, and that no state has changed. Nothing here checks dtypes or shapes.
"""

from math import ceil, floor, log2, pow, sqrt
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from torch import Tensor

aten = torch.ops.aten


@torch.no_grad()
def update(
    state,
    matrices_0_grad,  # matrices.0: float32[3, 3]
    matrices_1_grad,  # matrices.1: float32[3, 3]
    matrices_2_grad,  # matrices.2: float32[3, 3]
    matrices_3_grad,  # matrices.3: float32[3, 3]
    matrices_4_grad,  # matrices.4: float32[3, 3]
    matrices_5_grad,  # matrices.5: float32[3, 3]
    matrices_6_grad,  # matrices.6: float32[3, 3]
    matrices_7_grad,  # matrices.7: float32[3, 3]
    matrices_8_grad,  # matrices.8: float32[3, 3]
    fault,  # fault: int64[]
    device="cpu",
):
    matrices_0 = state['matrices.0']  # float32[3, 3]
    matrices_1 = state['matrices.1']  # float32[3, 3]
    matrices_2 = state['matrices.2']  # float32[3, 3]
    matrices_3 = state['matrices.3']  # float32[3, 3]
    matrices_4 = state['matrices.4']  # float32[3, 3]
    matrices_5 = state['matrices.5']  # float32[3, 3]
    matrices_6 = state['matrices.6']  # float32[3, 3]
    matrices_7 = state['matrices.7']  # float32[3, 3]
    matrices_8 = state['matrices.8']  # float32[3, 3]
    random_counter = state['random/counter']  # int64[]
    optimizer_updates = state['optimizer/updates']  # int64[]
    optimizer_group0_lr = state['optimizer/group0/lr']  # float64[]
    optimizer_group0_momentum = state['optimizer/group0/momentum']  # float64[]
    optimizer_exp_avg_matrices_0 = state['optimizer/exp_avg/matrices.0']  # float32[3, 3]
    optimizer_exp_avg_sq_matrices_0 = state['optimizer/exp_avg_sq/matrices.0']  # float32[3, 3]
    optimizer_group1_lr = state['optimizer/group1/lr']  # float64[]
    optimizer_sum_matrices_1 = state['optimizer/sum/matrices.1']  # float32[3, 3]
    optimizer_group2_lr = state['optimizer/group2/lr']  # float64[]
    optimizer_square_avg_matrices_2 = state['optimizer/square_avg/matrices.2']  # float32[3, 3]
    optimizer_acc_delta_matrices_2 = state['optimizer/acc_delta/matrices.2']  # float32[3, 3]
    optimizer_group3_lr = state['optimizer/group3/lr']  # float64[]
    optimizer_group3_momentum = state['optimizer/group3/momentum']  # float64[]
    optimizer_exp_avg_matrices_3 = state['optimizer/exp_avg/matrices.3']  # float32[3, 3]
    optimizer_exp_inf_matrices_3 = state['optimizer/exp_inf/matrices.3']  # float32[3, 3]
    optimizer_group4_lr = state['optimizer/group4/lr']  # float64[]
    optimizer_group4_momentum = state['optimizer/group4/momentum']  # float64[]
    optimizer_exp_avg_matrices_4 = state['optimizer/exp_avg/matrices.4']  # float32[3, 3]
    optimizer_exp_avg_sq_matrices_4 = state['optimizer/exp_avg_sq/matrices.4']  # float32[3, 3]
    optimizer_mu_product_matrices_4 = state['optimizer/mu_product/matrices.4']  # float32[]
    optimizer_group5_lr = state['optimizer/group5/lr']  # float64[]
    optimizer_group5_momentum = state['optimizer/group5/momentum']  # float64[]
    optimizer_exp_avg_matrices_5 = state['optimizer/exp_avg/matrices.5']  # float32[3, 3]
    optimizer_exp_avg_sq_matrices_5 = state['optimizer/exp_avg_sq/matrices.5']  # float32[3, 3]
    optimizer_group6_lr = state['optimizer/group6/lr']  # float64[]
    optimizer_group6_momentum = state['optimizer/group6/momentum']  # float64[]
    optimizer_square_avg_matrices_6 = state['optimizer/square_avg/matrices.6']  # float32[3, 3]
    optimizer_group7_lr = state['optimizer/group7/lr']  # float64[]
    optimizer_row_var_matrices_7 = state['optimizer/row_var/matrices.7']  # float32[3, 1]
    optimizer_col_var_matrices_7 = state['optimizer/col_var/matrices.7']  # float32[1, 3]
    optimizer_group8_lr = state['optimizer/group8/lr']  # float64[]
    optimizer_group8_momentum = state['optimizer/group8/momentum']  # float64[]
    optimizer_momentum_buffer_matrices_8 = state['optimizer/momentum_buffer/matrices.8']  # float32[3, 3]

    # update
    eq = aten.eq.Scalar(fault, 0)  # bool[]
    add = aten.add.Tensor(random_counter, 1)  # int64[]
    add_1 = aten.add.Tensor(optimizer_updates, 1)  # int64[]

    # update: matrices
    matrices_adam, matrices_adam_1, matrices_adam_2 = trainexport.adam(param=matrices_0, grad=matrices_0_grad, exp_avg=optimizer_exp_avg_matrices_0, exp_avg_sq=optimizer_exp_avg_sq_matrices_0, max_exp_avg_sq=None, step=add_1, lr=optimizer_group0_lr, momentum=optimizer_group0_momentum, beta2=0.999, eps=1e-08, weight_decay=0.0, decoupled_weight_decay=False, maximize=False)  # float32[3, 3], float32[3, 3], float32[3, 3]
    matrices_adagrad, matrices_adagrad_1 = trainexport.adagrad(param=matrices_1, grad=matrices_1_grad, sum=optimizer_sum_matrices_1, step=add_1, lr=optimizer_group1_lr, lr_decay=0.0, eps=1e-10, weight_decay=0.0, maximize=False)  # float32[3, 3], float32[3, 3]
    matrices_adadelta, matrices_adadelta_1, matrices_adadelta_2 = trainexport.adadelta(param=matrices_2, grad=matrices_2_grad, square_avg=optimizer_square_avg_matrices_2, acc_delta=optimizer_acc_delta_matrices_2, lr=optimizer_group2_lr, rho=0.9, eps=1e-06, weight_decay=0.0, maximize=False)  # float32[3, 3], float32[3, 3], float32[3, 3]
    matrices_adamax, matrices_adamax_1, matrices_adamax_2 = trainexport.adamax(param=matrices_3, grad=matrices_3_grad, exp_avg=optimizer_exp_avg_matrices_3, exp_inf=optimizer_exp_inf_matrices_3, step=add_1, lr=optimizer_group3_lr, momentum=optimizer_group3_momentum, beta2=0.999, eps=1e-08, weight_decay=0.0, maximize=False)  # float32[3, 3], float32[3, 3], float32[3, 3]
    matrices_nadam, matrices_nadam_1, matrices_nadam_2, matrices_nadam_3 = trainexport.nadam(param=matrices_4, grad=matrices_4_grad, exp_avg=optimizer_exp_avg_matrices_4, exp_avg_sq=optimizer_exp_avg_sq_matrices_4, mu_product=optimizer_mu_product_matrices_4, step=add_1, lr=optimizer_group4_lr, momentum=optimizer_group4_momentum, beta2=0.999, eps=1e-08, weight_decay=0.0, momentum_decay=0.004, decoupled_weight_decay=False, maximize=False)  # float32[3, 3], float32[3, 3], float32[3, 3], float32[]
    matrices_radam, matrices_radam_1, matrices_radam_2 = trainexport.radam(param=matrices_5, grad=matrices_5_grad, exp_avg=optimizer_exp_avg_matrices_5, exp_avg_sq=optimizer_exp_avg_sq_matrices_5, step=add_1, lr=optimizer_group5_lr, momentum=optimizer_group5_momentum, beta2=0.999, eps=1e-08, weight_decay=0.0, decoupled_weight_decay=False, maximize=False)  # float32[3, 3], float32[3, 3], float32[3, 3]
    matrices_rmsprop, matrices_rmsprop_1 = trainexport.rmsprop(param=matrices_6, grad=matrices_6_grad, square_avg=optimizer_square_avg_matrices_6, grad_avg=None, momentum_buffer=None, lr=optimizer_group6_lr, momentum=optimizer_group6_momentum, alpha=0.99, eps=1e-08, weight_decay=0.0, maximize=False)  # float32[3, 3], float32[3, 3]
    matrices_adafactor, matrices_adafactor_1, matrices_adafactor_2 = trainexport.adafactor(param=matrices_7, grad=matrices_7_grad, row_var=optimizer_row_var_matrices_7, col_var=optimizer_col_var_matrices_7, variance=None, step=add_1, lr=optimizer_group7_lr, beta2_decay=-0.8, eps1=1.1920928955078125e-07, eps2=0.001, d=1.0, weight_decay=0.0, maximize=False)  # float32[3, 3], float32[3, 1], float32[1, 3]
    matrices_muon, matrices_muon_1 = trainexport.muon(param=matrices_8, grad=matrices_8_grad, momentum_buffer=optimizer_momentum_buffer_matrices_8, lr=optimizer_group8_lr, momentum=optimizer_group8_momentum, lr_ratio=1.0, ns_coefficients=[3.4445, -4.775, 2.0315], ns_steps=5, eps=1e-07, weight_decay=0.1, nesterov=True)  # float32[3, 3], float32[3, 3]

    # update
    random_counter_new = trainexport.commit(when=eq, new=add, old=random_counter)  # int64[]

    # update: matrices
    matrices_0_new = trainexport.commit(when=eq, new=matrices_adam, old=matrices_0)  # float32[3, 3]

    # update
    optimizer_exp_avg_matrices_0_new = trainexport.commit(when=eq, new=matrices_adam_1, old=optimizer_exp_avg_matrices_0)  # float32[3, 3]
    optimizer_exp_avg_sq_matrices_0_new = trainexport.commit(when=eq, new=matrices_adam_2, old=optimizer_exp_avg_sq_matrices_0)  # float32[3, 3]

    # update: matrices
    matrices_1_new = trainexport.commit(when=eq, new=matrices_adagrad, old=matrices_1)  # float32[3, 3]

    # update
    optimizer_sum_matrices_1_new = trainexport.commit(when=eq, new=matrices_adagrad_1, old=optimizer_sum_matrices_1)  # float32[3, 3]

    # update: matrices
    matrices_2_new = trainexport.commit(when=eq, new=matrices_adadelta, old=matrices_2)  # float32[3, 3]

    # update
    optimizer_square_avg_matrices_2_new = trainexport.commit(when=eq, new=matrices_adadelta_1, old=optimizer_square_avg_matrices_2)  # float32[3, 3]
    optimizer_acc_delta_matrices_2_new = trainexport.commit(when=eq, new=matrices_adadelta_2, old=optimizer_acc_delta_matrices_2)  # float32[3, 3]

    # update: matrices
    matrices_3_new = trainexport.commit(when=eq, new=matrices_adamax, old=matrices_3)  # float32[3, 3]

    # update
    optimizer_exp_avg_matrices_3_new = trainexport.commit(when=eq, new=matrices_adamax_1, old=optimizer_exp_avg_matrices_3)  # float32[3, 3]
    optimizer_exp_inf_matrices_3_new = trainexport.commit(when=eq, new=matrices_adamax_2, old=optimizer_exp_inf_matrices_3)  # float32[3, 3]

    # update: matrices
    matrices_4_new = trainexport.commit(when=eq, new=matrices_nadam, old=matrices_4)  # float32[3, 3]

    # update
    optimizer_exp_avg_matrices_4_new = trainexport.commit(when=eq, new=matrices_nadam_1, old=optimizer_exp_avg_matrices_4)  # float32[3, 3]
    optimizer_exp_avg_sq_matrices_4_new = trainexport.commit(when=eq, new=matrices_nadam_2, old=optimizer_exp_avg_sq_matrices_4)  # float32[3, 3]
    optimizer_mu_product_matrices_4_new = trainexport.commit(when=eq, new=matrices_nadam_3, old=optimizer_mu_product_matrices_4)  # float32[]

    # update: matrices
    matrices_5_new = trainexport.commit(when=eq, new=matrices_radam, old=matrices_5)  # float32[3, 3]

    # update
    optimizer_exp_avg_matrices_5_new = trainexport.commit(when=eq, new=matrices_radam_1, old=optimizer_exp_avg_matrices_5)  # float32[3, 3]
    optimizer_exp_avg_sq_matrices_5_new = trainexport.commit(when=eq, new=matrices_radam_2, old=optimizer_exp_avg_sq_matrices_5)  # float32[3, 3]

    # update: matrices
    matrices_6_new = trainexport.commit(when=eq, new=matrices_rmsprop, old=matrices_6)  # float32[3, 3]

    # update
    optimizer_square_avg_matrices_6_new = trainexport.commit(when=eq, new=matrices_rmsprop_1, old=optimizer_square_avg_matrices_6)  # float32[3, 3]

    # update: matrices
    matrices_7_new = trainexport.commit(when=eq, new=matrices_adafactor, old=matrices_7)  # float32[3, 3]

    # update
    optimizer_row_var_matrices_7_new = trainexport.commit(when=eq, new=matrices_adafactor_1, old=optimizer_row_var_matrices_7)  # float32[3, 1]
    optimizer_col_var_matrices_7_new = trainexport.commit(when=eq, new=matrices_adafactor_2, old=optimizer_col_var_matrices_7)  # float32[1, 3]

    # update: matrices
    matrices_8_new = trainexport.commit(when=eq, new=matrices_muon, old=matrices_8)  # float32[3, 3]

    # update
    optimizer_momentum_buffer_matrices_8_new = trainexport.commit(when=eq, new=matrices_muon_1, old=optimizer_momentum_buffer_matrices_8)  # float32[3, 3]
    optimizer_updates_new = trainexport.commit(when=eq, new=add_1, old=optimizer_updates)  # int64[]

    return {
    }, {
        'random/counter': random_counter_new,
        'matrices.0': matrices_0_new,
        'optimizer/exp_avg/matrices.0': optimizer_exp_avg_matrices_0_new,
        'optimizer/exp_avg_sq/matrices.0': optimizer_exp_avg_sq_matrices_0_new,
        'matrices.1': matrices_1_new,
        'optimizer/sum/matrices.1': optimizer_sum_matrices_1_new,
        'matrices.2': matrices_2_new,
        'optimizer/square_avg/matrices.2': optimizer_square_avg_matrices_2_new,
        'optimizer/acc_delta/matrices.2': optimizer_acc_delta_matrices_2_new,
        'matrices.3': matrices_3_new,
        'optimizer/exp_avg/matrices.3': optimizer_exp_avg_matrices_3_new,
        'optimizer/exp_inf/matrices.3': optimizer_exp_inf_matrices_3_new,
        'matrices.4': matrices_4_new,
        'optimizer/exp_avg/matrices.4': optimizer_exp_avg_matrices_4_new,
        'optimizer/exp_avg_sq/matrices.4': optimizer_exp_avg_sq_matrices_4_new,
        'optimizer/mu_product/matrices.4': optimizer_mu_product_matrices_4_new,
        'matrices.5': matrices_5_new,
        'optimizer/exp_avg/matrices.5': optimizer_exp_avg_matrices_5_new,
        'optimizer/exp_avg_sq/matrices.5': optimizer_exp_avg_sq_matrices_5_new,
        'matrices.6': matrices_6_new,
        'optimizer/square_avg/matrices.6': optimizer_square_avg_matrices_6_new,
        'matrices.7': matrices_7_new,
        'optimizer/row_var/matrices.7': optimizer_row_var_matrices_7_new,
        'optimizer/col_var/matrices.7': optimizer_col_var_matrices_7_new,
        'matrices.8': matrices_8_new,
        'optimizer/momentum_buffer/matrices.8': optimizer_momentum_buffer_matrices_8_new,
        'optimizer/updates': optimizer_updates_new,
    }


def initial_state(device="cpu"):
    stored = load_file(Path(__file__).parent.parent / "weights.safetensors")
    zeros = {key: torch.zeros(shape, dtype=dtype) for key, (dtype, shape) in ZEROS.items()}
    return {key: tensor.to(device, copy=True) for key, tensor in (stored | zeros).items()}


ZEROS = {
    'random/seed': (torch.int64, ()),
    'random/counter': (torch.int64, ()),
    'optimizer/updates': (torch.int64, ()),
    'optimizer/exp_avg/matrices.0': (torch.float32, (3, 3)),
    'optimizer/exp_avg_sq/matrices.0': (torch.float32, (3, 3)),
    'optimizer/sum/matrices.1': (torch.float32, (3, 3)),
    'optimizer/square_avg/matrices.2': (torch.float32, (3, 3)),
    'optimizer/acc_delta/matrices.2': (torch.float32, (3, 3)),
    'optimizer/exp_avg/matrices.3': (torch.float32, (3, 3)),
    'optimizer/exp_inf/matrices.3': (torch.float32, (3, 3)),
    'optimizer/exp_avg/matrices.4': (torch.float32, (3, 3)),
    'optimizer/exp_avg_sq/matrices.4': (torch.float32, (3, 3)),
    'optimizer/exp_avg/matrices.5': (torch.float32, (3, 3)),
    'optimizer/exp_avg_sq/matrices.5': (torch.float32, (3, 3)),
    'optimizer/group6/momentum': (torch.float64, ()),
    'optimizer/square_avg/matrices.6': (torch.float32, (3, 3)),
    'optimizer/row_var/matrices.7': (torch.float32, (3, 1)),
    'optimizer/col_var/matrices.7': (torch.float32, (1, 3)),
    'optimizer/momentum_buffer/matrices.8': (torch.float32, (3, 3)),
}


def _descent(param: Tensor, grad: Tensor, weight_decay: float, maximize: bool) -> Tensor:
    grad = -grad if maximize else grad
    return grad + weight_decay * param if weight_decay else grad


def _coefficients(param: Tensor, *scalars: Tensor) -> tuple[Tensor, ...]:
    """float64 scalars in the update's precision. Stacking them keeps a compiler from redoing them per element."""
    dtype = torch.promote_types(param.dtype, torch.float32) if param.dim() else param.dtype
    return torch.stack(scalars).to(dtype).unbind()


def adadelta(
    param: Tensor, grad: Tensor, square_avg: Tensor, acc_delta: Tensor, lr: Tensor,
    rho: float, eps: float, weight_decay: float, maximize: bool,
) -> list[Tensor]:  # fmt: skip
    grad = _descent(param, grad, weight_decay, maximize)
    (lr,) = _coefficients(param, lr)
    square_avg = square_avg * rho + grad * grad * (1 - rho)
    delta = (acc_delta + eps).sqrt() / (square_avg + eps).sqrt() * grad
    return [param - delta * lr, square_avg, acc_delta * rho + delta * delta * (1 - rho)]


def _towards(average: Tensor, sample: Tensor, weight: Tensor | float) -> Tensor:
    return average + (sample - average) * weight


def _present(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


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


def adagrad(
    param: Tensor, grad: Tensor, sum: Tensor, step: Tensor, lr: Tensor,
    lr_decay: float, eps: float, weight_decay: float, maximize: bool,
) -> list[Tensor]:  # fmt: skip
    grad = _descent(param, grad, weight_decay, maximize)
    (size,) = _coefficients(param, lr / (1 + (step - 1).to(torch.float64) * lr_decay))
    sum = sum + grad * grad
    return [param - grad * size / (sum.sqrt() + eps), sum]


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
    second = exp_avg_sq = exp_avg_sq * beta2 + grad * grad * (1 - beta2)
    if max_exp_avg_sq is not None:
        second = max_exp_avg_sq = torch.maximum(max_exp_avg_sq, exp_avg_sq)
    if decoupled_weight_decay and weight_decay:
        param = param * kept
    return _present(param - exp_avg * size / (second.sqrt() + floor), exp_avg, exp_avg_sq, max_exp_avg_sq)


def adamax(
    param: Tensor, grad: Tensor, exp_avg: Tensor, exp_inf: Tensor, step: Tensor, lr: Tensor, momentum: Tensor,
    beta2: float, eps: float, weight_decay: float, maximize: bool,
) -> list[Tensor]:  # fmt: skip
    grad = _descent(param, grad, weight_decay, maximize)
    weight, size = _coefficients(param, 1 - momentum, lr / (1 - momentum ** step.to(torch.float64)))
    exp_avg, exp_inf = _towards(exp_avg, grad, weight), torch.maximum(exp_inf * beta2, grad.abs() + eps)
    return [param - exp_avg * size / exp_inf, exp_avg, exp_inf]


def commit(when: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """The next value of a piece of state."""
    return torch.where(when, new, old)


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
    exp_avg, exp_avg_sq = _towards(exp_avg, grad, weight), exp_avg_sq * beta2 + grad * grad * (1 - beta2)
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
    exp_avg, exp_avg_sq = _towards(exp_avg, grad, weight), exp_avg_sq * beta2 + grad * grad * (1 - beta2)
    param = param * kept if decoupled_weight_decay and weight_decay else param
    return [param - exp_avg * size / (exp_avg_sq.sqrt() + eps).masked_fill(length <= 5, 1.0), exp_avg, exp_avg_sq]


def rmsprop(
    param: Tensor, grad: Tensor, square_avg: Tensor, grad_avg: Tensor | None, momentum_buffer: Tensor | None,
    lr: Tensor, momentum: Tensor, alpha: float, eps: float, weight_decay: float, maximize: bool,
) -> list[Tensor]:  # fmt: skip
    """It is centred if it has a ``grad_avg``."""
    grad = _descent(param, grad, weight_decay, maximize)
    lr, momentum = _coefficients(param, lr, momentum)
    variance = square_avg = square_avg * alpha + grad * grad * (1 - alpha)
    if grad_avg is not None:
        grad_avg = _towards(grad_avg, grad, 1 - alpha)
        variance = square_avg - grad_avg * grad_avg
    change = grad / (variance.sqrt() + eps)
    if momentum_buffer is not None:
        change = momentum_buffer = momentum_buffer * momentum + change
    return _present(param - change * lr, square_avg, grad_avg, momentum_buffer)


trainexport = SimpleNamespace(adadelta=adadelta, adafactor=adafactor, adagrad=adagrad, adam=adam, adamax=adamax, commit=commit, muon=muon, nadam=nadam, radam=radam, rmsprop=rmsprop)
