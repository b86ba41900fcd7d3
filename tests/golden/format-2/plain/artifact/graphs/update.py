"""The `update` graph of a trainexport artifact. It needs torch and safetensors alone.

    state = initial_state()
    outputs, changed = update(state, ...)
    state.update(changed)

`outputs` is keyed by role and then by name, as in outputs["loss"]["loss"]. A fault other than 0 means that an
index was out of range, and that no state has changed. Nothing here checks dtypes or shapes.
"""

from __future__ import annotations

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
    conv_weight_grad,  # conv.weight: float32[2, 1, 3, 3]
    norm_weight_grad,  # norm.weight: float32[2]
    norm_bias_grad,  # norm.bias: float32[2]
    head_weight_grad,  # head.weight: float32[3, 8]
    head_bias_grad,  # head.bias: float32[3]
    norm_running_mean_pending,  # norm.running_mean: float32[2]
    norm_running_var_pending,  # norm.running_var: float32[2]
    norm_num_batches_tracked_pending,  # norm.num_batches_tracked: int64[]
    fault,  # fault: int64[]
    device="cpu",
):
    conv_weight = state['conv.weight']  # float32[2, 1, 3, 3]
    norm_weight = state['norm.weight']  # float32[2]
    norm_bias = state['norm.bias']  # float32[2]
    head_weight = state['head.weight']  # float32[3, 8]
    head_bias = state['head.bias']  # float32[3]
    norm_running_mean = state['norm.running_mean']  # float32[2]
    norm_running_var = state['norm.running_var']  # float32[2]
    norm_num_batches_tracked = state['norm.num_batches_tracked']  # int64[]
    random_counter = state['random/counter']  # int64[]
    optimizer_updates = state['optimizer/updates']  # int64[]
    optimizer_group0_lr = state['optimizer/group0/lr']  # float64[]
    optimizer_group0_momentum = state['optimizer/group0/momentum']  # float64[]
    optimizer_exp_avg_conv_weight = state['optimizer/exp_avg/conv.weight']  # float32[2, 1, 3, 3]
    optimizer_exp_avg_sq_conv_weight = state['optimizer/exp_avg_sq/conv.weight']  # float32[2, 1, 3, 3]
    optimizer_exp_avg_norm_weight = state['optimizer/exp_avg/norm.weight']  # float32[2]
    optimizer_exp_avg_sq_norm_weight = state['optimizer/exp_avg_sq/norm.weight']  # float32[2]
    optimizer_exp_avg_norm_bias = state['optimizer/exp_avg/norm.bias']  # float32[2]
    optimizer_exp_avg_sq_norm_bias = state['optimizer/exp_avg_sq/norm.bias']  # float32[2]
    optimizer_exp_avg_head_weight = state['optimizer/exp_avg/head.weight']  # float32[3, 8]
    optimizer_exp_avg_sq_head_weight = state['optimizer/exp_avg_sq/head.weight']  # float32[3, 8]
    optimizer_exp_avg_head_bias = state['optimizer/exp_avg/head.bias']  # float32[3]
    optimizer_exp_avg_sq_head_bias = state['optimizer/exp_avg_sq/head.bias']  # float32[3]

    # update
    eq = aten.eq.Scalar(fault, 0)  # bool[]
    full = aten.full.default([], 1, dtype=torch.int64, device=device)  # int64[]
    add = aten.add.Tensor(random_counter, full)  # int64[]
    full_1 = aten.full.default([], 1, dtype=torch.int64, device=device)  # int64[]
    add_1 = aten.add.Tensor(optimizer_updates, full_1)  # int64[]

    # update: conv
    conv_adam, conv_adam_1, conv_adam_2 = trainexport.adam(param=conv_weight, grad=conv_weight_grad, exp_avg=optimizer_exp_avg_conv_weight, exp_avg_sq=optimizer_exp_avg_sq_conv_weight, max_exp_avg_sq=None, step=add_1, lr=optimizer_group0_lr, momentum=optimizer_group0_momentum, beta2=0.999, eps=1e-08, weight_decay=0.01, decoupled_weight_decay=True, maximize=False)  # float32[2, 1, 3, 3], float32[2, 1, 3, 3], float32[2, 1, 3, 3]

    # update: norm
    norm_adam, norm_adam_1, norm_adam_2 = trainexport.adam(param=norm_weight, grad=norm_weight_grad, exp_avg=optimizer_exp_avg_norm_weight, exp_avg_sq=optimizer_exp_avg_sq_norm_weight, max_exp_avg_sq=None, step=add_1, lr=optimizer_group0_lr, momentum=optimizer_group0_momentum, beta2=0.999, eps=1e-08, weight_decay=0.01, decoupled_weight_decay=True, maximize=False)  # float32[2], float32[2], float32[2]
    norm_adam_3, norm_adam_4, norm_adam_5 = trainexport.adam(param=norm_bias, grad=norm_bias_grad, exp_avg=optimizer_exp_avg_norm_bias, exp_avg_sq=optimizer_exp_avg_sq_norm_bias, max_exp_avg_sq=None, step=add_1, lr=optimizer_group0_lr, momentum=optimizer_group0_momentum, beta2=0.999, eps=1e-08, weight_decay=0.01, decoupled_weight_decay=True, maximize=False)  # float32[2], float32[2], float32[2]

    # update: head
    head_adam, head_adam_1, head_adam_2 = trainexport.adam(param=head_weight, grad=head_weight_grad, exp_avg=optimizer_exp_avg_head_weight, exp_avg_sq=optimizer_exp_avg_sq_head_weight, max_exp_avg_sq=None, step=add_1, lr=optimizer_group0_lr, momentum=optimizer_group0_momentum, beta2=0.999, eps=1e-08, weight_decay=0.01, decoupled_weight_decay=True, maximize=False)  # float32[3, 8], float32[3, 8], float32[3, 8]
    head_adam_3, head_adam_4, head_adam_5 = trainexport.adam(param=head_bias, grad=head_bias_grad, exp_avg=optimizer_exp_avg_head_bias, exp_avg_sq=optimizer_exp_avg_sq_head_bias, max_exp_avg_sq=None, step=add_1, lr=optimizer_group0_lr, momentum=optimizer_group0_momentum, beta2=0.999, eps=1e-08, weight_decay=0.01, decoupled_weight_decay=True, maximize=False)  # float32[3], float32[3], float32[3]

    # update
    random_counter_new = trainexport.commit(when=eq, new=add, old=random_counter)  # int64[]
    norm_running_mean_new = trainexport.commit(when=eq, new=norm_running_mean_pending, old=norm_running_mean)  # float32[2]
    norm_running_var_new = trainexport.commit(when=eq, new=norm_running_var_pending, old=norm_running_var)  # float32[2]
    norm_num_batches_tracked_new = trainexport.commit(when=eq, new=norm_num_batches_tracked_pending, old=norm_num_batches_tracked)  # int64[]

    # update: conv
    conv_weight_new = trainexport.commit(when=eq, new=conv_adam, old=conv_weight)  # float32[2, 1, 3, 3]

    # update
    optimizer_exp_avg_conv_weight_new = trainexport.commit(when=eq, new=conv_adam_1, old=optimizer_exp_avg_conv_weight)  # float32[2, 1, 3, 3]
    optimizer_exp_avg_sq_conv_weight_new = trainexport.commit(when=eq, new=conv_adam_2, old=optimizer_exp_avg_sq_conv_weight)  # float32[2, 1, 3, 3]

    # update: norm
    norm_weight_new = trainexport.commit(when=eq, new=norm_adam, old=norm_weight)  # float32[2]

    # update
    optimizer_exp_avg_norm_weight_new = trainexport.commit(when=eq, new=norm_adam_1, old=optimizer_exp_avg_norm_weight)  # float32[2]
    optimizer_exp_avg_sq_norm_weight_new = trainexport.commit(when=eq, new=norm_adam_2, old=optimizer_exp_avg_sq_norm_weight)  # float32[2]

    # update: norm
    norm_bias_new = trainexport.commit(when=eq, new=norm_adam_3, old=norm_bias)  # float32[2]

    # update
    optimizer_exp_avg_norm_bias_new = trainexport.commit(when=eq, new=norm_adam_4, old=optimizer_exp_avg_norm_bias)  # float32[2]
    optimizer_exp_avg_sq_norm_bias_new = trainexport.commit(when=eq, new=norm_adam_5, old=optimizer_exp_avg_sq_norm_bias)  # float32[2]

    # update: head
    head_weight_new = trainexport.commit(when=eq, new=head_adam, old=head_weight)  # float32[3, 8]

    # update
    optimizer_exp_avg_head_weight_new = trainexport.commit(when=eq, new=head_adam_1, old=optimizer_exp_avg_head_weight)  # float32[3, 8]
    optimizer_exp_avg_sq_head_weight_new = trainexport.commit(when=eq, new=head_adam_2, old=optimizer_exp_avg_sq_head_weight)  # float32[3, 8]

    # update: head
    head_bias_new = trainexport.commit(when=eq, new=head_adam_3, old=head_bias)  # float32[3]

    # update
    optimizer_exp_avg_head_bias_new = trainexport.commit(when=eq, new=head_adam_4, old=optimizer_exp_avg_head_bias)  # float32[3]
    optimizer_exp_avg_sq_head_bias_new = trainexport.commit(when=eq, new=head_adam_5, old=optimizer_exp_avg_sq_head_bias)  # float32[3]
    optimizer_updates_new = trainexport.commit(when=eq, new=add_1, old=optimizer_updates)  # int64[]

    return {
    }, {
        'random/counter': random_counter_new,
        'norm.running_mean': norm_running_mean_new,
        'norm.running_var': norm_running_var_new,
        'norm.num_batches_tracked': norm_num_batches_tracked_new,
        'conv.weight': conv_weight_new,
        'optimizer/exp_avg/conv.weight': optimizer_exp_avg_conv_weight_new,
        'optimizer/exp_avg_sq/conv.weight': optimizer_exp_avg_sq_conv_weight_new,
        'norm.weight': norm_weight_new,
        'optimizer/exp_avg/norm.weight': optimizer_exp_avg_norm_weight_new,
        'optimizer/exp_avg_sq/norm.weight': optimizer_exp_avg_sq_norm_weight_new,
        'norm.bias': norm_bias_new,
        'optimizer/exp_avg/norm.bias': optimizer_exp_avg_norm_bias_new,
        'optimizer/exp_avg_sq/norm.bias': optimizer_exp_avg_sq_norm_bias_new,
        'head.weight': head_weight_new,
        'optimizer/exp_avg/head.weight': optimizer_exp_avg_head_weight_new,
        'optimizer/exp_avg_sq/head.weight': optimizer_exp_avg_sq_head_weight_new,
        'head.bias': head_bias_new,
        'optimizer/exp_avg/head.bias': optimizer_exp_avg_head_bias_new,
        'optimizer/exp_avg_sq/head.bias': optimizer_exp_avg_sq_head_bias_new,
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
    'optimizer/exp_avg/conv.weight': (torch.float32, (2, 1, 3, 3)),
    'optimizer/exp_avg_sq/conv.weight': (torch.float32, (2, 1, 3, 3)),
    'optimizer/exp_avg/norm.weight': (torch.float32, (2,)),
    'optimizer/exp_avg_sq/norm.weight': (torch.float32, (2,)),
    'optimizer/exp_avg/norm.bias': (torch.float32, (2,)),
    'optimizer/exp_avg_sq/norm.bias': (torch.float32, (2,)),
    'optimizer/exp_avg/head.weight': (torch.float32, (3, 8)),
    'optimizer/exp_avg_sq/head.weight': (torch.float32, (3, 8)),
    'optimizer/exp_avg/head.bias': (torch.float32, (3,)),
    'optimizer/exp_avg_sq/head.bias': (torch.float32, (3,)),
}


def _descent(param: Tensor, grad: Tensor, weight_decay: float, maximize: bool) -> Tensor:
    grad = -grad if maximize else grad
    return grad + weight_decay * param if weight_decay else grad


def _coefficients(param: Tensor, *scalars: Tensor) -> tuple[Tensor, ...]:
    """float64 scalars in the update's precision. Stacking them keeps a compiler from redoing them per element."""
    dtype = torch.promote_types(param.dtype, torch.float32) if param.dim() else param.dtype
    return torch.stack(scalars).to(dtype).unbind()


def _towards(average: Tensor, sample: Tensor, weight: Tensor | float) -> Tensor:
    return average + (sample - average) * weight


def _present(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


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


def commit(when: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """The next value of a piece of state."""
    return torch.where(when, new, old)


trainexport = SimpleNamespace(adam=adam, commit=commit)
