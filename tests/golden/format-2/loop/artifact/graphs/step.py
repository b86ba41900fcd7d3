"""The `step` graph of a trainexport artifact. It needs torch and safetensors alone.

    state = initial_state()
    outputs, changed = step(state, ...)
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
def step(
    state,
    x,  # x: float32[batch, 3]
    y,  # y: float32[batch, 3]
    device="cpu",
):
    optimizer_updates = state['optimizer/updates']  # int64[]
    random_counter = state['random/counter']  # int64[]
    model_weight = state['model.weight']  # float32[3, 3]
    model_bias = state['model.bias']  # float32[3]
    average_module_weight = state['average.module.weight']  # float32[3, 3]
    average_module_bias = state['average.module.bias']  # float32[3]
    average_n_averaged = state['average.n_averaged']  # int64[]
    python_count = state['python/count']  # int64[]
    optimizer_group0_lr = state['optimizer/group0/lr']  # float64[]
    optimizer_step_model_weight = state['optimizer/step/model.weight']  # float32[]
    optimizer_exp_avg_model_weight = state['optimizer/exp_avg/model.weight']  # float32[3, 3]
    optimizer_exp_avg_sq_model_weight = state['optimizer/exp_avg_sq/model.weight']  # float32[3, 3]
    optimizer_exp_avg_model_bias = state['optimizer/exp_avg/model.bias']  # float32[3]
    optimizer_exp_avg_sq_model_bias = state['optimizer/exp_avg_sq/model.bias']  # float32[3]
    python_state_form = state['python/state/form']  # int64[]
    batch = x.shape[0]

    # forward: model
    model_t = aten.t.default(model_weight)  # float32[3, 3]

    # forward
    eq = aten.eq.Scalar(python_state_form, 0)  # bool[]
    logical_not = aten.logical_not.default(eq)  # bool[]

    # forward: model
    model_addmm = aten.addmm.default(model_bias, x, model_t)  # float32[batch, 3]

    # forward
    full = aten.full.default([], 1.0, dtype=torch.float32, device=device)  # float32[]
    expand = aten.expand.default(full, [batch, 3])  # float32[batch, 3]
    eq_1 = aten.eq.Tensor(model_addmm, model_addmm)  # bool[batch, 3]
    all = aten.all.default(eq_1)  # bool[]
    logical_or = aten.logical_or.default(eq, all)  # bool[]
    gt = aten.gt.Scalar(expand, 0.0)  # bool[batch, 3]
    where = aten.where.self(eq, eq_1, gt)  # bool[batch, 3]
    all_1 = aten.all.default(where)  # bool[]
    all_2 = aten.all.default(gt)  # bool[]
    logical_or_1 = aten.logical_or.default(logical_not, all_2)  # bool[]
    eq_2 = aten.eq.Tensor(y, y)  # bool[batch, 3]
    all_3 = aten.all.default(eq_2)  # bool[]
    pow_1 = aten.pow.Tensor_Scalar(expand, 2)  # float32[batch, 3]
    log = aten.log.default(expand)  # float32[batch, 3]
    sub = aten.sub.Tensor(y, model_addmm)  # float32[batch, 3]
    pow_2 = aten.pow.Tensor_Scalar(sub, 2)  # float32[batch, 3]
    neg = aten.neg.default(pow_2)  # float32[batch, 3]
    mul = aten.mul.Tensor(pow_1, 2)  # float32[batch, 3]
    div = aten.div.Tensor(neg, mul)  # float32[batch, 3]
    sub_1 = aten.sub.Tensor(div, log)  # float32[batch, 3]
    sub_2 = aten.sub.Tensor(sub_1, 0.9189385332046727)  # float32[batch, 3]
    mean = aten.mean.default(sub_2)  # float32[]
    loss = aten.neg.default(mean)  # float32[]
    full_1 = aten.full.default([], 1, dtype=torch.float32, device=device)  # float32[]

    # backward
    backward_neg = aten.neg.default(full_1)  # float32[]
    backward_expand = aten.expand.default(backward_neg, [batch, 3])  # float32[batch, 3]
    backward_div = aten.div.Scalar(backward_expand, 3 * batch)  # float32[batch, 3]
    backward_div_1 = aten.div.Tensor(backward_div, mul)  # float32[batch, 3]
    backward_neg_1 = aten.neg.default(backward_div_1)  # float32[batch, 3]
    backward_pow = aten.pow.Tensor_Scalar(sub, 1.0)  # float32[batch, 3]
    backward_mul = aten.mul.Scalar(backward_pow, 2.0)  # float32[batch, 3]
    backward_mul_1 = aten.mul.Tensor(backward_neg_1, backward_mul)  # float32[batch, 3]
    backward_neg_2 = aten.neg.default(backward_mul_1)  # float32[batch, 3]

    # backward: model
    model_backward_t = aten.t.default(backward_neg_2)  # float32[3, batch]
    model_backward_mm = aten.mm.default(model_backward_t, x)  # float32[3, 3]
    model_backward_sum = aten.sum.dim_IntList(backward_neg_2, [0], True)  # float32[1, 3]
    model_backward_reshape = aten.reshape.default(model_backward_sum, [3])  # float32[3]

    # update
    full_2 = aten.full.default([], 0.9, dtype=torch.float64, device=device)  # float64[]
    add = aten.add.Tensor(optimizer_step_model_weight, 1)  # float32[]
    to_copy = aten._to_copy.default(add, dtype=torch.int64)  # int64[]
    adam, adam_1, adam_2 = trainexport.adam(param=model_weight, grad=model_backward_mm, exp_avg=optimizer_exp_avg_model_weight, exp_avg_sq=optimizer_exp_avg_sq_model_weight, max_exp_avg_sq=None, step=to_copy, lr=optimizer_group0_lr, momentum=full_2, beta2=0.999, eps=1e-08, weight_decay=0.0, decoupled_weight_decay=False, maximize=False)  # float32[3, 3], float32[3, 3], float32[3, 3]

    # forward
    full_3 = aten.full.default([], 1, dtype=torch.int64, device=device)  # int64[]
    add_1 = aten.add.Tensor(python_count, full_3)  # int64[]
    eq_3 = aten.eq.Scalar(average_n_averaged, 0)  # bool[]
    logical_not_1 = aten.logical_not.default(eq_3)  # bool[]

    # update
    adam_3, adam_4, adam_5 = trainexport.adam(param=model_bias, grad=model_backward_reshape, exp_avg=optimizer_exp_avg_model_bias, exp_avg_sq=optimizer_exp_avg_sq_model_bias, max_exp_avg_sq=None, step=to_copy, lr=optimizer_group0_lr, momentum=full_2, beta2=0.999, eps=1e-08, weight_decay=0.0, decoupled_weight_decay=False, maximize=False)  # float32[3], float32[3], float32[3]

    # forward
    gt_1 = aten.gt.Scalar(average_n_averaged, 0)  # bool[]
    logical_not_2 = aten.logical_not.default(gt_1)  # bool[]
    logical_and = aten.logical_and.default(eq_3, logical_not_2)  # bool[]
    logical_and_1 = aten.logical_and.default(logical_not_1, gt_1)  # bool[]
    logical_or_2 = aten.logical_or.default(logical_and, logical_and_1)  # bool[]
    logical_and_2 = aten.logical_and.default(eq, logical_and_1)  # bool[]
    logical_and_3 = aten.logical_and.default(logical_not, logical_or_2)  # bool[]
    logical_or_3 = aten.logical_or.default(logical_and_2, logical_and_3)  # bool[]
    logical_and_4 = aten.logical_and.default(eq, logical_and)  # bool[]
    sub_3 = aten.sub.Tensor(adam, average_module_weight)  # float32[3, 3]
    add_2 = aten.add.Tensor(average_n_averaged, 1)  # int64[]
    full_4 = aten.full.default([], 2, dtype=torch.int64, device=device)  # int64[]
    div_1 = aten.div.Tensor(sub_3, add_2)  # float32[3, 3]
    ne = aten.ne.Scalar(full_4, 0)  # bool[]
    logical_or_4 = aten.logical_or.default(eq, ne)  # bool[]
    add_3 = aten.add.Tensor(average_module_weight, div_1)  # float32[3, 3]

    # update
    where_1 = aten.where.self(eq_3, adam, add_3)  # float32[3, 3]

    # forward
    sub_4 = aten.sub.Tensor(adam_3, average_module_bias)  # float32[3]
    logical_not_3 = aten.logical_not.default(ne)  # bool[]
    masked_fill = aten.masked_fill.Scalar(full_4, logical_not_3, 1)  # int64[]
    div_2 = aten.div.Tensor(sub_4, add_2)  # float32[3]
    remainder = aten.remainder.Tensor(add_1, masked_fill)  # int64[]
    add_4 = aten.add.Tensor(average_module_bias, div_2)  # float32[3]

    # update
    where_2 = aten.where.self(eq_3, adam_3, add_4)  # float32[3]

    # forward
    ne_1 = aten.ne.Scalar(remainder, 0)  # bool[]
    logical_not_4 = aten.logical_not.default(ne_1)  # bool[]
    logical_and_5 = aten.logical_and.default(logical_not, logical_not_4)  # bool[]
    logical_or_5 = aten.logical_or.default(logical_and_4, logical_and_5)  # bool[]
    logical_or_6 = aten.logical_or.default(logical_or_5, logical_or_3)  # bool[]
    logical_or_7 = aten.logical_or.default(eq, ne_1)  # bool[]
    fault = trainexport.first_fault(passed=[all_1, logical_or_1, all_3, logical_or_6, logical_or, logical_or_4])  # int64[]

    # update
    eq_4 = aten.eq.Scalar(fault, 0)  # bool[]
    full_5 = aten.full.default([], 1, dtype=torch.int64, device=device)  # int64[]
    add_5 = aten.add.Tensor(random_counter, full_5)  # int64[]
    random_counter_new = trainexport.commit(when=eq_4, new=add_5, old=random_counter)  # int64[]
    model_weight_new = trainexport.commit(when=eq_4, new=adam, old=model_weight)  # float32[3, 3]
    model_bias_new = trainexport.commit(when=eq_4, new=adam_3, old=model_bias)  # float32[3]
    logical_and_6 = aten.logical_and.default(eq_4, logical_or_7)  # bool[]
    average_module_weight_new = trainexport.commit(when=logical_and_6, new=where_1, old=average_module_weight)  # float32[3, 3]
    average_module_bias_new = trainexport.commit(when=logical_and_6, new=where_2, old=average_module_bias)  # float32[3]
    average_n_averaged_new = trainexport.commit(when=logical_and_6, new=add_2, old=average_n_averaged)  # int64[]
    python_count_new = trainexport.commit(when=eq_4, new=add_1, old=python_count)  # int64[]
    optimizer_step_model_weight_new = trainexport.commit(when=eq_4, new=add, old=optimizer_step_model_weight)  # float32[]
    optimizer_exp_avg_model_weight_new = trainexport.commit(when=eq_4, new=adam_1, old=optimizer_exp_avg_model_weight)  # float32[3, 3]
    optimizer_exp_avg_sq_model_weight_new = trainexport.commit(when=eq_4, new=adam_2, old=optimizer_exp_avg_sq_model_weight)  # float32[3, 3]
    optimizer_exp_avg_model_bias_new = trainexport.commit(when=eq_4, new=adam_4, old=optimizer_exp_avg_model_bias)  # float32[3]
    optimizer_exp_avg_sq_model_bias_new = trainexport.commit(when=eq_4, new=adam_5, old=optimizer_exp_avg_sq_model_bias)  # float32[3]
    python_state_form_new = trainexport.commit(when=eq_4, new=full_3, old=python_state_form)  # int64[]
    full_6 = aten.full.default([], 1, dtype=torch.int64, device=device)  # int64[]
    add_6 = aten.add.Tensor(optimizer_updates, full_6)  # int64[]
    optimizer_updates_new = trainexport.commit(when=eq_4, new=add_6, old=optimizer_updates)  # int64[]

    return {
        'loss': {
            'loss': loss,
        },
        'output': {
            'output': loss,
        },
        'fault': {
            'fault': fault,
        },
    }, {
        'random/counter': random_counter_new,
        'model.weight': model_weight_new,
        'model.bias': model_bias_new,
        'average.module.weight': average_module_weight_new,
        'average.module.bias': average_module_bias_new,
        'average.n_averaged': average_n_averaged_new,
        'python/count': python_count_new,
        'optimizer/step/model.weight': optimizer_step_model_weight_new,
        'optimizer/exp_avg/model.weight': optimizer_exp_avg_model_weight_new,
        'optimizer/exp_avg_sq/model.weight': optimizer_exp_avg_sq_model_weight_new,
        'optimizer/exp_avg/model.bias': optimizer_exp_avg_model_bias_new,
        'optimizer/exp_avg_sq/model.bias': optimizer_exp_avg_sq_model_bias_new,
        'python/state/form': python_state_form_new,
        'optimizer/updates': optimizer_updates_new,
    }


def initial_state(device="cpu"):
    stored = load_file(Path(__file__).parent.parent / "weights.safetensors")
    zeros = {key: torch.zeros(shape, dtype=dtype) for key, (dtype, shape) in ZEROS.items()}
    return {key: tensor.to(device, copy=True) for key, tensor in (stored | zeros).items()}


ZEROS = {
    'random/seed': (torch.int64, ()),
    'random/counter': (torch.int64, ()),
    'python/count': (torch.int64, ()),
    'optimizer/step/model.weight': (torch.float32, ()),
    'optimizer/exp_avg/model.weight': (torch.float32, (3, 3)),
    'optimizer/exp_avg_sq/model.weight': (torch.float32, (3, 3)),
    'optimizer/exp_avg/model.bias': (torch.float32, (3,)),
    'optimizer/exp_avg_sq/model.bias': (torch.float32, (3,)),
    'python/state/form': (torch.int64, ()),
    'optimizer/updates': (torch.int64, ()),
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


def first_fault(passed: list[Tensor]) -> Tensor:
    """The number of the first guard that did not pass, counting from 1, or 0 if all did."""
    fault = (~passed[-1]).to(torch.int64) * len(passed)
    for number in range(len(passed) - 1, 0, -1):
        fault = fault.masked_fill(~passed[number - 1], number)
    return fault


trainexport = SimpleNamespace(adam=adam, commit=commit, first_fault=first_fault)
