"""The `flush` graph of a trainexport artifact. It needs torch and safetensors alone.

    state = initial_state()
    outputs, changed = flush(state, ...)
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
def flush(
    state,
    device="cpu",
):
    conv_weight = state['conv.weight']  # float32[2, 1, 3, 3]
    norm_weight = state['norm.weight']  # float32[2]
    norm_bias = state['norm.bias']  # float32[2]
    head_weight = state['head.weight']  # float32[3, 8]
    head_bias = state['head.bias']  # float32[3]
    python_schedulers_0_last_epoch = state['python/schedulers.0.last_epoch']  # int64[]
    python_schedulers_0_step_count = state['python/schedulers.0._step_count']  # int64[]
    python_schedulers_0_last_lr_0 = state['python/schedulers.0._last_lr.0']  # float64[]
    optimizer_group0_lr = state['optimizer/group0/lr']  # float64[]
    optimizer_step_conv_weight = state['optimizer/step/conv.weight']  # float32[]
    optimizer_eta_conv_weight = state['optimizer/eta/conv.weight']  # float32[]
    optimizer_mu_conv_weight = state['optimizer/mu/conv.weight']  # float32[]
    optimizer_ax_conv_weight = state['optimizer/ax/conv.weight']  # float32[2, 1, 3, 3]
    optimizer_ax_norm_weight = state['optimizer/ax/norm.weight']  # float32[2]
    optimizer_ax_norm_bias = state['optimizer/ax/norm.bias']  # float32[2]
    optimizer_ax_head_weight = state['optimizer/ax/head.weight']  # float32[3, 8]
    optimizer_ax_head_bias = state['optimizer/ax/head.bias']  # float32[3]
    python_update_form = state['python/update/form']  # int64[]
    optimizer_updates = state['optimizer/updates']  # int64[]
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
    full_6 = aten.full.default([], 1, dtype=torch.int64, device=device)  # int64[]
    add = aten.add.Tensor(optimizer_updates, full_6)  # int64[]
    to_copy = aten._to_copy.default(optimizer_group0_lr, dtype=torch.float32)  # float32[]
    mul = aten.mul.Tensor(optimizer_eta_conv_weight, 0.0001)  # float32[]
    eq = aten.eq.Scalar(python_update_form, 0)  # bool[]
    where = aten.where.self(eq, to_copy, optimizer_eta_conv_weight)  # float32[]
    logical_not = aten.logical_not.default(eq)  # bool[]
    rsub = aten.rsub.Scalar(mul, 1)  # float32[]

    # update: conv
    conv_mul = aten.mul.Tensor(conv_weight, rsub)  # float32[2, 1, 3, 3]

    # update
    neg = aten.neg.default(optimizer_eta_conv_weight)  # float32[]
    to_copy_1 = aten._to_copy.default(neg, dtype=torch.float64)  # float64[]
    to_copy_2 = aten._to_copy.default(to_copy_1, dtype=torch.float32)  # float32[]
    addcmul = aten.addcmul.default(conv_mul, div, to_copy_2)  # float32[2, 1, 3, 3]
    to_copy_3 = aten._to_copy.default(optimizer_mu_conv_weight, dtype=torch.float64)  # float64[]
    mul_1 = aten.mul.Tensor(to_copy, 0.0001)  # float32[]
    mul_2 = aten.mul.Tensor(where, 0.0001)  # float32[]
    rsub_1 = aten.rsub.Scalar(mul_1, 1)  # float32[]
    rsub_2 = aten.rsub.Scalar(mul_2, 1)  # float32[]
    sub = aten.sub.Tensor(addcmul, optimizer_ax_conv_weight)  # float32[2, 1, 3, 3]

    # update: conv
    conv_mul_1 = aten.mul.Tensor(conv_weight, rsub_1)  # float32[2, 1, 3, 3]
    conv_mul_2 = aten.mul.Tensor(conv_weight, rsub_2)  # float32[2, 1, 3, 3]

    # update
    mul_3 = aten.mul.Tensor(sub, optimizer_mu_conv_weight)  # float32[2, 1, 3, 3]
    neg_1 = aten.neg.default(to_copy)  # float32[]
    neg_2 = aten.neg.default(where)  # float32[]
    add_1 = aten.add.Tensor(optimizer_ax_conv_weight, mul_3)  # float32[2, 1, 3, 3]
    to_copy_4 = aten._to_copy.default(neg_1, dtype=torch.float64)  # float64[]
    to_copy_5 = aten._to_copy.default(neg_2, dtype=torch.float64)  # float64[]
    to_copy_6 = aten._to_copy.default(to_copy_4, dtype=torch.float32)  # float32[]
    to_copy_7 = aten._to_copy.default(to_copy_5, dtype=torch.float32)  # float32[]

    # update: norm
    norm_mul = aten.mul.Tensor(norm_weight, rsub)  # float32[2]

    # update
    addcmul_1 = aten.addcmul.default(conv_mul_1, div, to_copy_6)  # float32[2, 1, 3, 3]
    addcmul_2 = aten.addcmul.default(conv_mul_2, div, to_copy_7)  # float32[2, 1, 3, 3]
    addcmul_3 = aten.addcmul.default(norm_mul, div_1, to_copy_2)  # float32[2]
    sub_1 = aten.sub.Tensor(addcmul_3, optimizer_ax_norm_weight)  # float32[2]

    # update: norm
    norm_mul_1 = aten.mul.Tensor(norm_weight, rsub_1)  # float32[2]
    norm_mul_2 = aten.mul.Tensor(norm_weight, rsub_2)  # float32[2]

    # update
    mul_4 = aten.mul.Tensor(sub_1, optimizer_mu_conv_weight)  # float32[2]
    add_2 = aten.add.Tensor(optimizer_ax_norm_weight, mul_4)  # float32[2]

    # update: norm
    norm_mul_3 = aten.mul.Tensor(norm_bias, rsub)  # float32[2]

    # update
    addcmul_4 = aten.addcmul.default(norm_mul_1, div_1, to_copy_6)  # float32[2]
    addcmul_5 = aten.addcmul.default(norm_mul_2, div_1, to_copy_7)  # float32[2]
    addcmul_6 = aten.addcmul.default(norm_mul_3, div_2, to_copy_2)  # float32[2]
    sub_2 = aten.sub.Tensor(addcmul_6, optimizer_ax_norm_bias)  # float32[2]

    # update: norm
    norm_mul_4 = aten.mul.Tensor(norm_bias, rsub_1)  # float32[2]
    norm_mul_5 = aten.mul.Tensor(norm_bias, rsub_2)  # float32[2]

    # update
    mul_5 = aten.mul.Tensor(sub_2, optimizer_mu_conv_weight)  # float32[2]

    # update: head
    head_mul = aten.mul.Tensor(head_weight, rsub)  # float32[3, 8]

    # update
    add_3 = aten.add.Tensor(optimizer_ax_norm_bias, mul_5)  # float32[2]
    addcmul_7 = aten.addcmul.default(norm_mul_4, div_2, to_copy_6)  # float32[2]
    addcmul_8 = aten.addcmul.default(norm_mul_5, div_2, to_copy_7)  # float32[2]
    addcmul_9 = aten.addcmul.default(head_mul, div_3, to_copy_2)  # float32[3, 8]
    add_4 = aten.add.Tensor(optimizer_step_conv_weight, 1)  # float32[]
    sub_3 = aten.sub.Tensor(addcmul_9, optimizer_ax_head_weight)  # float32[3, 8]

    # update: head
    head_mul_1 = aten.mul.Tensor(head_weight, rsub_1)  # float32[3, 8]
    head_mul_2 = aten.mul.Tensor(head_weight, rsub_2)  # float32[3, 8]

    # update
    mul_6 = aten.mul.Tensor(sub_3, optimizer_mu_conv_weight)  # float32[3, 8]

    # update: head
    head_mul_3 = aten.mul.Tensor(head_bias, rsub)  # float32[3]

    # update
    add_5 = aten.add.Tensor(optimizer_ax_head_weight, mul_6)  # float32[3, 8]
    addcmul_10 = aten.addcmul.default(head_mul_1, div_3, to_copy_6)  # float32[3, 8]
    addcmul_11 = aten.addcmul.default(head_mul_2, div_3, to_copy_7)  # float32[3, 8]
    addcmul_12 = aten.addcmul.default(head_mul_3, div_4, to_copy_2)  # float32[3]
    sub_4 = aten.sub.Tensor(addcmul_12, optimizer_ax_head_bias)  # float32[3]

    # update: head
    head_mul_4 = aten.mul.Tensor(head_bias, rsub_1)  # float32[3]
    head_mul_5 = aten.mul.Tensor(head_bias, rsub_2)  # float32[3]

    # update
    mul_7 = aten.mul.Tensor(sub_4, optimizer_mu_conv_weight)  # float32[3]
    add_6 = aten.add.Tensor(optimizer_ax_head_bias, mul_7)  # float32[3]
    addcmul_13 = aten.addcmul.default(head_mul_4, div_4, to_copy_6)  # float32[3]
    addcmul_14 = aten.addcmul.default(head_mul_5, div_4, to_copy_7)  # float32[3]
    sub_5 = aten.sub.Tensor(add_4, 1000000.0)  # float32[]
    full_7 = aten.full.default([], 0.0001, dtype=torch.float64, device=device)  # float64[]
    gt = aten.gt.Scalar(sub_5, 1)  # bool[]
    mul_8 = aten.mul.Tensor(full_7, optimizer_group0_lr)  # float64[]
    to_copy_8 = aten._to_copy.default(mul_8, dtype=torch.float32)  # float32[]
    mul_9 = aten.mul.Tensor(add_4, to_copy_8)  # float32[]
    add_7 = aten.add.Tensor(mul_9, 1)  # float32[]
    pow_1 = aten.pow.Tensor_Scalar(add_7, 0.75)  # float32[]
    reciprocal = aten.reciprocal.default(pow_1)  # float32[]
    mul_10 = aten.mul.Tensor(reciprocal, to_copy)  # float32[]
    full_8 = aten.full.default([], 0, dtype=torch.int64, device=device)  # int64[]
    full_9 = aten.full.default([], 1, dtype=torch.float32, device=device)  # float32[]
    where_1 = aten.where.self(gt, sub_5, full_9)  # float32[]
    reciprocal_1 = aten.reciprocal.default(where_1)  # float32[]
    mul_11 = aten.mul.Tensor(reciprocal_1, 1)  # float32[]
    full_10 = aten.full.default([], 2, dtype=torch.int64, device=device)  # int64[]
    ne = aten.ne.Scalar(full_10, 0)  # bool[]
    logical_or = aten.logical_or.default(eq, ne)  # bool[]
    logical_not_1 = aten.logical_not.default(ne)  # bool[]
    masked_fill = aten.masked_fill.Scalar(full_10, logical_not_1, 1)  # int64[]
    full_11 = aten.full.default([], 1, dtype=torch.int64, device=device)  # int64[]
    to_copy_9 = aten._to_copy.default(full_11, dtype=torch.float64)  # float64[]
    ne_1 = aten.ne.Tensor(to_copy_3, to_copy_9)  # bool[]
    eq_1 = aten.eq.Tensor(python_schedulers_0_step_count, full_11)  # bool[]
    logical_not_2 = aten.logical_not.default(eq_1)  # bool[]
    where_2 = aten.where.self(ne_1, add_1, addcmul)  # float32[2, 1, 3, 3]
    where_3 = aten.where.self(ne_1, add_2, addcmul_3)  # float32[2]
    where_4 = aten.where.self(ne_1, add_3, addcmul_6)  # float32[2]
    where_5 = aten.where.self(ne_1, add_5, addcmul_9)  # float32[3, 8]
    where_6 = aten.where.self(ne_1, add_6, addcmul_12)  # float32[3]
    logical_or_1 = aten.logical_or.default(eq, logical_not_2)  # bool[]
    where_7 = aten.where.self(eq, addcmul_1, where_2)  # float32[2, 1, 3, 3]
    where_8 = aten.where.self(eq, addcmul_4, where_3)  # float32[2]
    where_9 = aten.where.self(eq, addcmul_7, where_4)  # float32[2]
    where_10 = aten.where.self(eq, addcmul_10, where_5)  # float32[3, 8]
    where_11 = aten.where.self(eq, addcmul_13, where_6)  # float32[3]
    add_8 = aten.add.Tensor(python_schedulers_0_step_count, full_11)  # int64[]
    full_12 = aten.full.default([], 0.1, dtype=torch.float64, device=device)  # float64[]
    add_9 = aten.add.Tensor(python_schedulers_0_last_epoch, full_11)  # int64[]
    eq_2 = aten.eq.Tensor(add_9, full_8)  # bool[]
    remainder = aten.remainder.Tensor(add_9, masked_fill)  # int64[]
    ne_2 = aten.ne.Tensor(remainder, full_8)  # bool[]
    logical_not_3 = aten.logical_not.default(eq_2)  # bool[]
    logical_not_4 = aten.logical_not.default(ne_2)  # bool[]
    logical_or_2 = aten.logical_or.default(eq, logical_not_3)  # bool[]
    logical_and = aten.logical_and.default(logical_not, logical_not_4)  # bool[]
    mul_12 = aten.mul.Tensor(optimizer_group0_lr, full_12)  # float64[]
    where_12 = aten.where.self(ne_2, optimizer_group0_lr, mul_12)  # float64[]
    where_13 = aten.where.self(eq, optimizer_group0_lr, where_12)  # float64[]
    where_14 = aten.where.self(logical_and, mul_12, optimizer_group0_lr)  # float64[]
    bitwise_not = aten.bitwise_not.default(logical_or)  # bool[]
    to_copy_10 = aten._to_copy.default(bitwise_not, dtype=torch.int64)  # int64[]
    mul_13 = aten.mul.Tensor(to_copy_10, 3)  # int64[]
    bitwise_not_1 = aten.bitwise_not.default(logical_or_2)  # bool[]
    masked_fill_1 = aten.masked_fill.Scalar(mul_13, bitwise_not_1, 2)  # int64[]
    bitwise_not_2 = aten.bitwise_not.default(logical_or_1)  # bool[]
    masked_fill_2 = aten.masked_fill.Scalar(masked_fill_1, bitwise_not_2, 1)  # int64[]
    add_10 = aten.add.Tensor(masked_fill_2, 1)  # int64[]
    ne_3 = aten.ne.Scalar(masked_fill_2, 0)  # bool[]
    bitwise_and = aten.bitwise_and.Tensor(updated, ne_3)  # bool[]
    fault = aten.mul.Tensor(add_10, bitwise_and)  # int64[]
    eq_3 = aten.eq.Scalar(fault, 0)  # bool[]
    bitwise_and_1 = aten.bitwise_and.Tensor(updated, eq_3)  # bool[]
    accumulation_gradient_conv_weight_new = trainexport.commit(when=bitwise_and_1, new=full, old=accumulation_gradient_conv_weight)  # float32[2, 1, 3, 3]
    accumulation_gradient_norm_weight_new = trainexport.commit(when=bitwise_and_1, new=full_1, old=accumulation_gradient_norm_weight)  # float32[2]
    accumulation_gradient_norm_bias_new = trainexport.commit(when=bitwise_and_1, new=full_2, old=accumulation_gradient_norm_bias)  # float32[2]
    accumulation_gradient_head_weight_new = trainexport.commit(when=bitwise_and_1, new=full_3, old=accumulation_gradient_head_weight)  # float32[3, 8]
    accumulation_gradient_head_bias_new = trainexport.commit(when=bitwise_and_1, new=full_4, old=accumulation_gradient_head_bias)  # float32[3]
    accumulation_count_new = trainexport.commit(when=bitwise_and_1, new=full_5, old=accumulation_count)  # int64[]

    # update: conv
    conv_weight_new = trainexport.commit(when=bitwise_and_1, new=addcmul_2, old=conv_weight)  # float32[2, 1, 3, 3]

    # update: norm
    norm_weight_new = trainexport.commit(when=bitwise_and_1, new=addcmul_5, old=norm_weight)  # float32[2]
    norm_bias_new = trainexport.commit(when=bitwise_and_1, new=addcmul_8, old=norm_bias)  # float32[2]

    # update: head
    head_weight_new = trainexport.commit(when=bitwise_and_1, new=addcmul_11, old=head_weight)  # float32[3, 8]
    head_bias_new = trainexport.commit(when=bitwise_and_1, new=addcmul_14, old=head_bias)  # float32[3]

    # update
    python_schedulers_0_last_epoch_new = trainexport.commit(when=bitwise_and_1, new=add_9, old=python_schedulers_0_last_epoch)  # int64[]
    python_schedulers_0_step_count_new = trainexport.commit(when=bitwise_and_1, new=add_8, old=python_schedulers_0_step_count)  # int64[]
    python_schedulers_0_last_lr_0_new = trainexport.commit(when=bitwise_and_1, new=where_13, old=python_schedulers_0_last_lr_0)  # float64[]
    optimizer_step_conv_weight_new = trainexport.commit(when=bitwise_and_1, new=add_4, old=optimizer_step_conv_weight)  # float32[]
    optimizer_eta_conv_weight_new = trainexport.commit(when=bitwise_and_1, new=mul_10, old=optimizer_eta_conv_weight)  # float32[]
    optimizer_mu_conv_weight_new = trainexport.commit(when=bitwise_and_1, new=mul_11, old=optimizer_mu_conv_weight)  # float32[]
    optimizer_ax_conv_weight_new = trainexport.commit(when=bitwise_and_1, new=where_7, old=optimizer_ax_conv_weight)  # float32[2, 1, 3, 3]
    optimizer_ax_norm_weight_new = trainexport.commit(when=bitwise_and_1, new=where_8, old=optimizer_ax_norm_weight)  # float32[2]
    optimizer_ax_norm_bias_new = trainexport.commit(when=bitwise_and_1, new=where_9, old=optimizer_ax_norm_bias)  # float32[2]
    optimizer_ax_head_weight_new = trainexport.commit(when=bitwise_and_1, new=where_10, old=optimizer_ax_head_weight)  # float32[3, 8]
    optimizer_ax_head_bias_new = trainexport.commit(when=bitwise_and_1, new=where_11, old=optimizer_ax_head_bias)  # float32[3]
    python_update_form_new = trainexport.commit(when=bitwise_and_1, new=full_11, old=python_update_form)  # int64[]
    optimizer_group0_lr_new = trainexport.commit(when=bitwise_and_1, new=where_14, old=optimizer_group0_lr)  # float64[]
    optimizer_updates_new = trainexport.commit(when=bitwise_and_1, new=add, old=optimizer_updates)  # int64[]

    return {
        'metric': {
            'updated': updated,
        },
        'fault': {
            'fault': fault,
        },
    }, {
        'accumulation/gradient/conv.weight': accumulation_gradient_conv_weight_new,
        'accumulation/gradient/norm.weight': accumulation_gradient_norm_weight_new,
        'accumulation/gradient/norm.bias': accumulation_gradient_norm_bias_new,
        'accumulation/gradient/head.weight': accumulation_gradient_head_weight_new,
        'accumulation/gradient/head.bias': accumulation_gradient_head_bias_new,
        'accumulation/count': accumulation_count_new,
        'conv.weight': conv_weight_new,
        'norm.weight': norm_weight_new,
        'norm.bias': norm_bias_new,
        'head.weight': head_weight_new,
        'head.bias': head_bias_new,
        'python/schedulers.0.last_epoch': python_schedulers_0_last_epoch_new,
        'python/schedulers.0._step_count': python_schedulers_0_step_count_new,
        'python/schedulers.0._last_lr.0': python_schedulers_0_last_lr_0_new,
        'optimizer/step/conv.weight': optimizer_step_conv_weight_new,
        'optimizer/eta/conv.weight': optimizer_eta_conv_weight_new,
        'optimizer/mu/conv.weight': optimizer_mu_conv_weight_new,
        'optimizer/ax/conv.weight': optimizer_ax_conv_weight_new,
        'optimizer/ax/norm.weight': optimizer_ax_norm_weight_new,
        'optimizer/ax/norm.bias': optimizer_ax_norm_bias_new,
        'optimizer/ax/head.weight': optimizer_ax_head_weight_new,
        'optimizer/ax/head.bias': optimizer_ax_head_bias_new,
        'python/update/form': python_update_form_new,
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
    'python/schedulers.0.last_epoch': (torch.int64, ()),
    'optimizer/step/conv.weight': (torch.float32, ()),
    'optimizer/eta/conv.weight': (torch.float32, ()),
    'optimizer/mu/conv.weight': (torch.float32, ()),
    'optimizer/ax/conv.weight': (torch.float32, (2, 1, 3, 3)),
    'optimizer/ax/norm.weight': (torch.float32, (2,)),
    'optimizer/ax/norm.bias': (torch.float32, (2,)),
    'optimizer/ax/head.weight': (torch.float32, (3, 8)),
    'optimizer/ax/head.bias': (torch.float32, (3,)),
    'python/update/form': (torch.int64, ()),
    'optimizer/updates': (torch.int64, ()),
    'accumulation/count': (torch.int64, ()),
    'accumulation/gradient/conv.weight': (torch.float32, (2, 1, 3, 3)),
    'accumulation/gradient/norm.weight': (torch.float32, (2,)),
    'accumulation/gradient/norm.bias': (torch.float32, (2,)),
    'accumulation/gradient/head.weight': (torch.float32, (3, 8)),
    'accumulation/gradient/head.bias': (torch.float32, (3,)),
}


def commit(when: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """The next value of a piece of state."""
    return torch.where(when, new, old)


trainexport = SimpleNamespace(commit=commit)
