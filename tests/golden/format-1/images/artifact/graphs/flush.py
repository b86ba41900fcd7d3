"""The `flush` graph of a trainexport artifact. It needs torch and safetensors alone.

    state = initial_state()
    outputs, changed = flush(state, ...)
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
def flush(
    state,
    device="cpu",
):
    conv_weight = state['conv.weight']  # float32[2, 1, 3, 3]
    norm_weight = state['norm.weight']  # float32[2]
    norm_bias = state['norm.bias']  # float32[2]
    head_weight = state['head.weight']  # float32[3, 8]
    head_bias = state['head.bias']  # float32[3]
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
    accumulation_count = state['accumulation/count']  # int64[]
    accumulation_gradient_conv_weight = state['accumulation/gradient/conv.weight']  # float32[2, 1, 3, 3]
    accumulation_gradient_norm_weight = state['accumulation/gradient/norm.weight']  # float32[2]
    accumulation_gradient_norm_bias = state['accumulation/gradient/norm.bias']  # float32[2]
    accumulation_gradient_head_weight = state['accumulation/gradient/head.weight']  # float32[3, 8]
    accumulation_gradient_head_bias = state['accumulation/gradient/head.bias']  # float32[3]

    # update
    updated = aten.gt.Scalar(accumulation_count, 0)  # bool[]
    clamp = aten.clamp.default(accumulation_count, 1)  # int64[]
    full = aten.full.default([2, 1, 3, 3], 0, dtype=torch.float32, device=device)  # float32[2, 1, 3, 3]
    full_1 = aten.full.default([2], 0, dtype=torch.float32, device=device)  # float32[2]
    full_2 = aten.full.default([2], 0, dtype=torch.float32, device=device)  # float32[2]
    full_3 = aten.full.default([3, 8], 0, dtype=torch.float32, device=device)  # float32[3, 8]
    full_4 = aten.full.default([3], 0, dtype=torch.float32, device=device)  # float32[3]
    full_5 = aten.full.default([], 0, dtype=torch.int64, device=device)  # int64[]
    div = aten.div.Tensor(accumulation_gradient_conv_weight, clamp)  # float32[2, 1, 3, 3]
    div_1 = aten.div.Tensor(accumulation_gradient_norm_weight, clamp)  # float32[2]
    div_2 = aten.div.Tensor(accumulation_gradient_norm_bias, clamp)  # float32[2]
    div_3 = aten.div.Tensor(accumulation_gradient_head_weight, clamp)  # float32[3, 8]
    div_4 = aten.div.Tensor(accumulation_gradient_head_bias, clamp)  # float32[3]
    linalg_vector_norm = aten.linalg_vector_norm.default(div)  # float32[]
    linalg_vector_norm_1 = aten.linalg_vector_norm.default(div_1)  # float32[]
    linalg_vector_norm_2 = aten.linalg_vector_norm.default(div_2)  # float32[]
    linalg_vector_norm_3 = aten.linalg_vector_norm.default(div_3)  # float32[]
    linalg_vector_norm_4 = aten.linalg_vector_norm.default(div_4)  # float32[]
    stack = aten.stack.default([linalg_vector_norm, linalg_vector_norm_1, linalg_vector_norm_2, linalg_vector_norm_3, linalg_vector_norm_4])  # float32[5]
    grad_norm = aten.linalg_vector_norm.default(stack)  # float32[]
    add = aten.add.Tensor(grad_norm, 1e-06)  # float32[]
    reciprocal = aten.reciprocal.default(add)  # float32[]
    mul = aten.mul.Tensor(reciprocal, 0.5)  # float32[]
    clamp_1 = aten.clamp.default(mul, max=1.0)  # float32[]
    mul_1 = aten.mul.Tensor(div, clamp_1)  # float32[2, 1, 3, 3]
    mul_2 = aten.mul.Tensor(div_1, clamp_1)  # float32[2]
    mul_3 = aten.mul.Tensor(div_2, clamp_1)  # float32[2]
    mul_4 = aten.mul.Tensor(div_3, clamp_1)  # float32[3, 8]
    mul_5 = aten.mul.Tensor(div_4, clamp_1)  # float32[3]
    add_1 = aten.add.Tensor(optimizer_updates, 1)  # int64[]

    # update: conv
    conv_adam, conv_adam_1, conv_adam_2 = trainexport.adam(param=conv_weight, grad=mul_1, exp_avg=optimizer_exp_avg_conv_weight, exp_avg_sq=optimizer_exp_avg_sq_conv_weight, max_exp_avg_sq=None, step=add_1, lr=optimizer_group0_lr, momentum=optimizer_group0_momentum, beta2=0.999, eps=1e-08, weight_decay=0.01, decoupled_weight_decay=True, maximize=False)  # float32[2, 1, 3, 3], float32[2, 1, 3, 3], float32[2, 1, 3, 3]

    # update: norm
    norm_adam, norm_adam_1, norm_adam_2 = trainexport.adam(param=norm_weight, grad=mul_2, exp_avg=optimizer_exp_avg_norm_weight, exp_avg_sq=optimizer_exp_avg_sq_norm_weight, max_exp_avg_sq=None, step=add_1, lr=optimizer_group0_lr, momentum=optimizer_group0_momentum, beta2=0.999, eps=1e-08, weight_decay=0.01, decoupled_weight_decay=True, maximize=False)  # float32[2], float32[2], float32[2]
    norm_adam_3, norm_adam_4, norm_adam_5 = trainexport.adam(param=norm_bias, grad=mul_3, exp_avg=optimizer_exp_avg_norm_bias, exp_avg_sq=optimizer_exp_avg_sq_norm_bias, max_exp_avg_sq=None, step=add_1, lr=optimizer_group0_lr, momentum=optimizer_group0_momentum, beta2=0.999, eps=1e-08, weight_decay=0.01, decoupled_weight_decay=True, maximize=False)  # float32[2], float32[2], float32[2]

    # update: head
    head_adam, head_adam_1, head_adam_2 = trainexport.adam(param=head_weight, grad=mul_4, exp_avg=optimizer_exp_avg_head_weight, exp_avg_sq=optimizer_exp_avg_sq_head_weight, max_exp_avg_sq=None, step=add_1, lr=optimizer_group0_lr, momentum=optimizer_group0_momentum, beta2=0.999, eps=1e-08, weight_decay=0.01, decoupled_weight_decay=True, maximize=False)  # float32[3, 8], float32[3, 8], float32[3, 8]
    head_adam_3, head_adam_4, head_adam_5 = trainexport.adam(param=head_bias, grad=mul_5, exp_avg=optimizer_exp_avg_head_bias, exp_avg_sq=optimizer_exp_avg_sq_head_bias, max_exp_avg_sq=None, step=add_1, lr=optimizer_group0_lr, momentum=optimizer_group0_momentum, beta2=0.999, eps=1e-08, weight_decay=0.01, decoupled_weight_decay=True, maximize=False)  # float32[3], float32[3], float32[3]

    # update
    to_copy = aten._to_copy.default(add_1, dtype=torch.float64)  # float64[]
    add_2 = aten.add.Tensor(to_copy, 0)  # float64[]
    sub = aten.sub.Tensor(add_2, 1)  # float64[]
    mul_6 = aten.mul.Tensor(add_2, 3.141592653589793)  # float64[]
    div_5 = aten.div.Tensor(mul_6, 5)  # float64[]
    cos = aten.cos.default(div_5)  # float64[]
    add_3 = aten.add.Tensor(cos, 1)  # float64[]
    mul_7 = aten.mul.Tensor(sub, 3.141592653589793)  # float64[]
    div_6 = aten.div.Tensor(mul_7, 5)  # float64[]
    cos_1 = aten.cos.default(div_6)  # float64[]
    add_4 = aten.add.Tensor(cos_1, 1)  # float64[]
    add_5 = aten.add.Tensor(optimizer_group0_lr, 0.004774575140626314)  # float64[]
    sub_1 = aten.sub.Tensor(add_2, 1)  # float64[]
    add_6 = aten.add.Tensor(sub_1, 5)  # float64[]
    remainder = aten.remainder.Scalar(add_6, 10)  # float64[]
    eq = aten.eq.Scalar(remainder, 0)  # bool[]
    div_7 = aten.div.Tensor(add_3, add_4)  # float64[]
    sub_2 = aten.sub.Tensor(optimizer_group0_lr, 0.0)  # float64[]
    mul_8 = aten.mul.Tensor(div_7, sub_2)  # float64[]
    add_7 = aten.add.Tensor(mul_8, 0.0)  # float64[]
    where = aten.where.self(eq, add_5, add_7)  # float64[]
    accumulation_gradient_conv_weight_new = trainexport.commit(when=updated, new=full, old=accumulation_gradient_conv_weight)  # float32[2, 1, 3, 3]
    accumulation_gradient_norm_weight_new = trainexport.commit(when=updated, new=full_1, old=accumulation_gradient_norm_weight)  # float32[2]
    accumulation_gradient_norm_bias_new = trainexport.commit(when=updated, new=full_2, old=accumulation_gradient_norm_bias)  # float32[2]
    accumulation_gradient_head_weight_new = trainexport.commit(when=updated, new=full_3, old=accumulation_gradient_head_weight)  # float32[3, 8]
    accumulation_gradient_head_bias_new = trainexport.commit(when=updated, new=full_4, old=accumulation_gradient_head_bias)  # float32[3]
    accumulation_count_new = trainexport.commit(when=updated, new=full_5, old=accumulation_count)  # int64[]

    # update: conv
    conv_weight_new = trainexport.commit(when=updated, new=conv_adam, old=conv_weight)  # float32[2, 1, 3, 3]

    # update
    optimizer_exp_avg_conv_weight_new = trainexport.commit(when=updated, new=conv_adam_1, old=optimizer_exp_avg_conv_weight)  # float32[2, 1, 3, 3]
    optimizer_exp_avg_sq_conv_weight_new = trainexport.commit(when=updated, new=conv_adam_2, old=optimizer_exp_avg_sq_conv_weight)  # float32[2, 1, 3, 3]

    # update: norm
    norm_weight_new = trainexport.commit(when=updated, new=norm_adam, old=norm_weight)  # float32[2]

    # update
    optimizer_exp_avg_norm_weight_new = trainexport.commit(when=updated, new=norm_adam_1, old=optimizer_exp_avg_norm_weight)  # float32[2]
    optimizer_exp_avg_sq_norm_weight_new = trainexport.commit(when=updated, new=norm_adam_2, old=optimizer_exp_avg_sq_norm_weight)  # float32[2]

    # update: norm
    norm_bias_new = trainexport.commit(when=updated, new=norm_adam_3, old=norm_bias)  # float32[2]

    # update
    optimizer_exp_avg_norm_bias_new = trainexport.commit(when=updated, new=norm_adam_4, old=optimizer_exp_avg_norm_bias)  # float32[2]
    optimizer_exp_avg_sq_norm_bias_new = trainexport.commit(when=updated, new=norm_adam_5, old=optimizer_exp_avg_sq_norm_bias)  # float32[2]

    # update: head
    head_weight_new = trainexport.commit(when=updated, new=head_adam, old=head_weight)  # float32[3, 8]

    # update
    optimizer_exp_avg_head_weight_new = trainexport.commit(when=updated, new=head_adam_1, old=optimizer_exp_avg_head_weight)  # float32[3, 8]
    optimizer_exp_avg_sq_head_weight_new = trainexport.commit(when=updated, new=head_adam_2, old=optimizer_exp_avg_sq_head_weight)  # float32[3, 8]

    # update: head
    head_bias_new = trainexport.commit(when=updated, new=head_adam_3, old=head_bias)  # float32[3]

    # update
    optimizer_exp_avg_head_bias_new = trainexport.commit(when=updated, new=head_adam_4, old=optimizer_exp_avg_head_bias)  # float32[3]
    optimizer_exp_avg_sq_head_bias_new = trainexport.commit(when=updated, new=head_adam_5, old=optimizer_exp_avg_sq_head_bias)  # float32[3]
    optimizer_group0_lr_new = trainexport.commit(when=updated, new=where, old=optimizer_group0_lr)  # float64[]
    optimizer_updates_new = trainexport.commit(when=updated, new=add_1, old=optimizer_updates)  # int64[]

    return {
        'metric': {
            'updated': updated,
            'grad_norm': grad_norm,
        },
    }, {
        'accumulation/gradient/conv.weight': accumulation_gradient_conv_weight_new,
        'accumulation/gradient/norm.weight': accumulation_gradient_norm_weight_new,
        'accumulation/gradient/norm.bias': accumulation_gradient_norm_bias_new,
        'accumulation/gradient/head.weight': accumulation_gradient_head_weight_new,
        'accumulation/gradient/head.bias': accumulation_gradient_head_bias_new,
        'accumulation/count': accumulation_count_new,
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
        'optimizer/group0/lr': optimizer_group0_lr_new,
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
    'accumulation/count': (torch.int64, ()),
    'accumulation/gradient/conv.weight': (torch.float32, (2, 1, 3, 3)),
    'accumulation/gradient/norm.weight': (torch.float32, (2,)),
    'accumulation/gradient/norm.bias': (torch.float32, (2,)),
    'accumulation/gradient/head.weight': (torch.float32, (3, 8)),
    'accumulation/gradient/head.bias': (torch.float32, (3,)),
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
    second = exp_avg_sq = exp_avg_sq * beta2 + grad * grad * (1 - beta2)
    if max_exp_avg_sq is not None:
        second = max_exp_avg_sq = torch.maximum(max_exp_avg_sq, exp_avg_sq)
    if decoupled_weight_decay and weight_decay:
        param = param * kept
    return _present(param - exp_avg * size / (second.sqrt() + floor), exp_avg, exp_avg_sq, max_exp_avg_sq)


def commit(when: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """The next value of a piece of state."""
    return torch.where(when, new, old)


trainexport = SimpleNamespace(adam=adam, commit=commit)
