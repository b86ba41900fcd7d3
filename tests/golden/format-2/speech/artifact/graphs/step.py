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
    x,  # x: float32[4, 5, 3]
    y,  # y: int64[4, 2]
    device="cpu",
):
    experts = state['experts']  # float32[2, 8, 4]
    lstm_weight_ih_l0 = state['lstm.weight_ih_l0']  # float32[16, 3]
    lstm_weight_hh_l0 = state['lstm.weight_hh_l0']  # float32[16, 4]
    lstm_bias_ih_l0 = state['lstm.bias_ih_l0']  # float32[16]
    lstm_bias_hh_l0 = state['lstm.bias_hh_l0']  # float32[16]
    lstm_weight_ih_l0_reverse = state['lstm.weight_ih_l0_reverse']  # float32[16, 3]
    lstm_weight_hh_l0_reverse = state['lstm.weight_hh_l0_reverse']  # float32[16, 4]
    lstm_bias_ih_l0_reverse = state['lstm.bias_ih_l0_reverse']  # float32[16]
    lstm_bias_hh_l0_reverse = state['lstm.bias_hh_l0_reverse']  # float32[16]
    constant_0 = state['constant/0']  # int32[2]
    constant_1 = state['constant/1']  # int64[4]
    constant_2 = state['constant/2']  # int64[4]
    random_counter = state['random/counter']  # int64[]
    optimizer_updates = state['optimizer/updates']  # int64[]
    optimizer_group0_lr = state['optimizer/group0/lr']  # float64[]
    optimizer_group0_momentum = state['optimizer/group0/momentum']  # float64[]

    # forward
    transpose = aten.transpose.int(x, 0, 1)  # float32[5, 4, 3]

    # forward: lstm
    lstm_full = aten.full.default([2, 4, 4], 0, dtype=torch.float32, device=device)  # float32[2, 4, 4]
    lstm_full_1 = aten.full.default([2, 4, 4], 0, dtype=torch.float32, device=device)  # float32[2, 4, 4]
    lstm_select = aten.select.int(lstm_full, 0, 0)  # float32[4, 4]
    lstm_select_1 = aten.select.int(lstm_full_1, 0, 0)  # float32[4, 4]
    lstm_select_2 = aten.select.int(lstm_full, 0, 1)  # float32[4, 4]
    lstm_select_3 = aten.select.int(lstm_full_1, 0, 1)  # float32[4, 4]
    lstm_recurrent, lstm_recurrent_1, lstm_recurrent_2, lstm_recurrent_3, lstm_recurrent_4, lstm_recurrent_5 = trainexport.recurrent(input=transpose, state=[lstm_select, lstm_select_1], weights=[lstm_weight_ih_l0, lstm_weight_hh_l0, lstm_bias_ih_l0, lstm_bias_hh_l0], lengths=None, kind='lstm', reverse=False)  # float32[5, 4, 4], float32[4, 4], float32[4, 4], float32[5, 4, 16], float32[5, 4, 4], float32[5, 4, 4]
    lstm_recurrent_6, lstm_recurrent_7, lstm_recurrent_8, lstm_recurrent_9, lstm_recurrent_10, lstm_recurrent_11 = trainexport.recurrent(input=transpose, state=[lstm_select_2, lstm_select_3], weights=[lstm_weight_ih_l0_reverse, lstm_weight_hh_l0_reverse, lstm_bias_ih_l0_reverse, lstm_bias_hh_l0_reverse], lengths=None, kind='lstm', reverse=True)  # float32[5, 4, 4], float32[4, 4], float32[4, 4], float32[5, 4, 16], float32[5, 4, 4], float32[5, 4, 4]
    lstm_cat = aten.cat.default([lstm_recurrent, lstm_recurrent_6], 2)  # float32[5, 4, 8]

    # forward
    reshape = aten.reshape.default(lstm_cat, [20, 8])  # float32[20, 8]
    to_copy = aten._to_copy.default(constant_0, dtype=torch.int64)  # int64[2]
    select = aten.select.int(to_copy, 0, 0)  # int64[]
    ge = aten.ge.Scalar(select, 0)  # bool[]
    slice = aten.slice.Tensor(to_copy, 0, 1, 9223372036854775807)  # int64[1]
    slice_1 = aten.slice.Tensor(to_copy, 0, 0, -1)  # int64[1]
    ge_1 = aten.ge.Tensor(slice, slice_1)  # bool[1]
    all = aten.all.default(ge_1)  # bool[]
    bitwise_and = aten.bitwise_and.Tensor(ge, all)  # bool[]
    select_1 = aten.select.int(to_copy, 0, -1)  # int64[]
    le = aten.le.Scalar(select_1, 20)  # bool[]
    bitwise_and_1 = aten.bitwise_and.Tensor(bitwise_and, le)  # bool[]
    all_1 = aten.all.default(bitwise_and_1)  # bool[]
    mul = aten.mul.Tensor(to_copy, bitwise_and_1)  # int64[2]
    grouped_product = trainexport.grouped_product(ends=mul, rows=reshape, matrices=experts)  # float32[20, 4]
    reshape_1 = aten.reshape.default(grouped_product, [5, 4, 4])  # float32[5, 4, 4]
    log_softmax = aten._log_softmax.default(reshape_1, 2, False)  # float32[5, 4, 4]
    ge_2 = aten.ge.Scalar(constant_1, 0)  # bool[4]
    le_1 = aten.le.Scalar(constant_1, 5)  # bool[4]
    bitwise_and_2 = aten.bitwise_and.Tensor(ge_2, le_1)  # bool[4]
    all_2 = aten.all.default(bitwise_and_2)  # bool[]
    ge_3 = aten.ge.Scalar(constant_2, 0)  # bool[4]
    le_2 = aten.le.Scalar(constant_2, 2)  # bool[4]
    bitwise_and_3 = aten.bitwise_and.Tensor(ge_3, le_2)  # bool[4]
    all_3 = aten.all.default(bitwise_and_3)  # bool[]
    arange = aten.arange.default(2, dtype=torch.int64, device=device)  # int64[2]
    unsqueeze = aten.unsqueeze.default(constant_2, 1)  # int64[4, 1]
    lt = aten.lt.Tensor(arange, unsqueeze)  # bool[4, 2]
    full = aten.full.default([], 0, dtype=torch.int64, device=device)  # int64[]
    where = aten.where.self(lt, y, full)  # int64[4, 2]
    ge_4 = aten.ge.Scalar(where, 0)  # bool[4, 2]
    lt_1 = aten.lt.Scalar(where, 4)  # bool[4, 2]
    bitwise_and_4 = aten.bitwise_and.Tensor(ge_4, lt_1)  # bool[4, 2]
    all_4 = aten.all.default(bitwise_and_4)  # bool[]
    clamp = aten.clamp.default(where, 0, 3)  # int64[4, 2]
    clamp_1 = aten.clamp.default(constant_1, 0, 5)  # int64[4]
    clamp_2 = aten.clamp.default(constant_2, 0, 2)  # int64[4]
    ctc_loss, ctc_loss_1 = trainexport.ctc_loss(log_probs=log_softmax, targets=clamp, input_lengths=clamp_1, target_lengths=clamp_2, blank=0)  # float32[4], float32[4, 5, 5]
    clamp_3 = aten.clamp.default(constant_2, 1)  # int64[4]
    div = aten.div.Tensor(ctc_loss, clamp_3)  # float32[4]
    loss = aten.mean.default(div)  # float32[]

    # backward
    backward_full = aten.full.default([], 1, dtype=torch.float32, device=device)  # float32[]
    backward_expand = aten.expand.default(backward_full, [4])  # float32[4]
    backward_div = aten.div.Scalar(backward_expand, 4)  # float32[4]
    backward_div_1 = aten.div.Tensor(backward_div, clamp_3)  # float32[4]
    ctc_loss_backward = trainexport.ctc_loss_backward(grad=backward_div_1, log_probs=log_softmax, targets=clamp, input_lengths=clamp_1, target_lengths=clamp_2, losses=ctc_loss, table=ctc_loss_1, blank=0, zero_infinity=False)  # float32[5, 4, 4]
    log_softmax_backward_data = aten._log_softmax_backward_data.default(ctc_loss_backward, log_softmax, 2, torch.float32)  # float32[5, 4, 4]
    backward_reshape = aten.reshape.default(log_softmax_backward_data, [20, 4])  # float32[20, 4]
    backward_transpose = aten.transpose.int(reshape, -2, -1)  # float32[8, 20]
    backward_to_copy = aten._to_copy.default(constant_0, dtype=torch.int64)  # int64[2]
    backward_select = aten.select.int(backward_to_copy, 0, 0)  # int64[]
    backward_ge = aten.ge.Scalar(backward_select, 0)  # bool[]
    backward_slice = aten.slice.Tensor(backward_to_copy, 0, 1, 9223372036854775807)  # int64[1]
    backward_slice_1 = aten.slice.Tensor(backward_to_copy, 0, 0, -1)  # int64[1]
    backward_ge_1 = aten.ge.Tensor(backward_slice, backward_slice_1)  # bool[1]
    backward_all = aten.all.default(backward_ge_1)  # bool[]
    backward_bitwise_and = aten.bitwise_and.Tensor(backward_ge, backward_all)  # bool[]
    backward_select_1 = aten.select.int(backward_to_copy, 0, -1)  # int64[]
    backward_le = aten.le.Scalar(backward_select_1, 20)  # bool[]
    backward_bitwise_and_1 = aten.bitwise_and.Tensor(backward_bitwise_and, backward_le)  # bool[]
    backward_all_1 = aten.all.default(backward_bitwise_and_1)  # bool[]
    backward_mul = aten.mul.Tensor(backward_to_copy, backward_bitwise_and_1)  # int64[2]
    backward_t = aten.t.default(backward_transpose)  # float32[20, 8]
    experts_grad = trainexport.grouped_outer_product(ends=backward_mul, left=backward_t, right=backward_reshape)  # float32[2, 8, 4]
    backward_transpose_1 = aten.transpose.int(experts, -2, -1)  # float32[2, 4, 8]
    backward_to_copy_1 = aten._to_copy.default(constant_0, dtype=torch.int64)  # int64[2]
    backward_select_2 = aten.select.int(backward_to_copy_1, 0, 0)  # int64[]
    backward_ge_2 = aten.ge.Scalar(backward_select_2, 0)  # bool[]
    backward_slice_2 = aten.slice.Tensor(backward_to_copy_1, 0, 1, 9223372036854775807)  # int64[1]
    backward_slice_3 = aten.slice.Tensor(backward_to_copy_1, 0, 0, -1)  # int64[1]
    backward_ge_3 = aten.ge.Tensor(backward_slice_2, backward_slice_3)  # bool[1]
    backward_all_2 = aten.all.default(backward_ge_3)  # bool[]
    backward_bitwise_and_2 = aten.bitwise_and.Tensor(backward_ge_2, backward_all_2)  # bool[]
    backward_select_3 = aten.select.int(backward_to_copy_1, 0, -1)  # int64[]
    backward_le_1 = aten.le.Scalar(backward_select_3, 20)  # bool[]
    backward_bitwise_and_3 = aten.bitwise_and.Tensor(backward_bitwise_and_2, backward_le_1)  # bool[]
    backward_all_3 = aten.all.default(backward_bitwise_and_3)  # bool[]
    backward_mul_1 = aten.mul.Tensor(backward_to_copy_1, backward_bitwise_and_3)  # int64[2]
    backward_grouped_product = trainexport.grouped_product(ends=backward_mul_1, rows=backward_reshape, matrices=backward_transpose_1)  # float32[20, 8]
    backward_reshape_1 = aten.reshape.default(backward_grouped_product, [5, 4, 8])  # float32[5, 4, 8]

    # backward: lstm
    lstm_backward_slice = aten.slice.Tensor(backward_reshape_1, 2, 0, 4)  # float32[5, 4, 4]
    lstm_backward_slice_1 = aten.slice.Tensor(backward_reshape_1, 2, 4, 8)  # float32[5, 4, 4]
    lstm_backward_full = aten.full.default([4, 4], 0, dtype=torch.float32, device=device)  # float32[4, 4]
    lstm_backward_full_1 = aten.full.default([4, 4], 0, dtype=torch.float32, device=device)  # float32[4, 4]
    lstm_weight_ih_l0_reverse_grad, lstm_weight_hh_l0_reverse_grad, lstm_bias_ih_l0_reverse_grad, lstm_bias_hh_l0_reverse_grad = trainexport.recurrent_backward(grads=[lstm_backward_slice_1, lstm_backward_full, lstm_backward_full_1], input=transpose, state=[lstm_select_2, lstm_select_3], weights=[lstm_weight_ih_l0_reverse, lstm_weight_hh_l0_reverse, lstm_bias_ih_l0_reverse, lstm_bias_hh_l0_reverse], results=[lstm_recurrent_6, lstm_recurrent_7, lstm_recurrent_8, lstm_recurrent_9, lstm_recurrent_10, lstm_recurrent_11], lengths=None, kind='lstm', reverse=True, wanted=[False, False, False, True, True, True, True])  # float32[16, 3], float32[16, 4], float32[16], float32[16]
    lstm_backward_full_2 = aten.full.default([4, 4], 0, dtype=torch.float32, device=device)  # float32[4, 4]
    lstm_backward_full_3 = aten.full.default([4, 4], 0, dtype=torch.float32, device=device)  # float32[4, 4]
    lstm_weight_ih_l0_grad, lstm_weight_hh_l0_grad, lstm_bias_ih_l0_grad, lstm_bias_hh_l0_grad = trainexport.recurrent_backward(grads=[lstm_backward_slice, lstm_backward_full_2, lstm_backward_full_3], input=transpose, state=[lstm_select, lstm_select_1], weights=[lstm_weight_ih_l0, lstm_weight_hh_l0, lstm_bias_ih_l0, lstm_bias_hh_l0], results=[lstm_recurrent, lstm_recurrent_1, lstm_recurrent_2, lstm_recurrent_3, lstm_recurrent_4, lstm_recurrent_5], lengths=None, kind='lstm', reverse=False, wanted=[False, False, False, True, True, True, True])  # float32[16, 3], float32[16, 4], float32[16], float32[16]

    # backward
    fault = trainexport.first_fault(passed=[all_1, all_2, all_3, all_4, backward_all_1, backward_all_3])  # int64[]

    # update
    eq = aten.eq.Scalar(fault, 0)  # bool[]
    full_2 = aten.full.default([], 1, dtype=torch.int64, device=device)  # int64[]
    add = aten.add.Tensor(random_counter, full_2)  # int64[]
    full_1 = aten.full.default([], 1, dtype=torch.int64, device=device)  # int64[]
    add_1 = aten.add.Tensor(optimizer_updates, full_1)  # int64[]
    (sgd,) = trainexport.sgd(param=experts, grad=experts_grad, momentum_buffer=None, step=add_1, lr=optimizer_group0_lr, momentum=optimizer_group0_momentum, dampening=0.0, weight_decay=0.0, nesterov=False, maximize=False)  # float32[2, 8, 4]

    # update: lstm
    (lstm_sgd,) = trainexport.sgd(param=lstm_weight_ih_l0, grad=lstm_weight_ih_l0_grad, momentum_buffer=None, step=add_1, lr=optimizer_group0_lr, momentum=optimizer_group0_momentum, dampening=0.0, weight_decay=0.0, nesterov=False, maximize=False)  # float32[16, 3]
    (lstm_sgd_1,) = trainexport.sgd(param=lstm_weight_hh_l0, grad=lstm_weight_hh_l0_grad, momentum_buffer=None, step=add_1, lr=optimizer_group0_lr, momentum=optimizer_group0_momentum, dampening=0.0, weight_decay=0.0, nesterov=False, maximize=False)  # float32[16, 4]
    (lstm_sgd_2,) = trainexport.sgd(param=lstm_bias_ih_l0, grad=lstm_bias_ih_l0_grad, momentum_buffer=None, step=add_1, lr=optimizer_group0_lr, momentum=optimizer_group0_momentum, dampening=0.0, weight_decay=0.0, nesterov=False, maximize=False)  # float32[16]
    (lstm_sgd_3,) = trainexport.sgd(param=lstm_bias_hh_l0, grad=lstm_bias_hh_l0_grad, momentum_buffer=None, step=add_1, lr=optimizer_group0_lr, momentum=optimizer_group0_momentum, dampening=0.0, weight_decay=0.0, nesterov=False, maximize=False)  # float32[16]
    (lstm_sgd_4,) = trainexport.sgd(param=lstm_weight_ih_l0_reverse, grad=lstm_weight_ih_l0_reverse_grad, momentum_buffer=None, step=add_1, lr=optimizer_group0_lr, momentum=optimizer_group0_momentum, dampening=0.0, weight_decay=0.0, nesterov=False, maximize=False)  # float32[16, 3]
    (lstm_sgd_5,) = trainexport.sgd(param=lstm_weight_hh_l0_reverse, grad=lstm_weight_hh_l0_reverse_grad, momentum_buffer=None, step=add_1, lr=optimizer_group0_lr, momentum=optimizer_group0_momentum, dampening=0.0, weight_decay=0.0, nesterov=False, maximize=False)  # float32[16, 4]
    (lstm_sgd_6,) = trainexport.sgd(param=lstm_bias_ih_l0_reverse, grad=lstm_bias_ih_l0_reverse_grad, momentum_buffer=None, step=add_1, lr=optimizer_group0_lr, momentum=optimizer_group0_momentum, dampening=0.0, weight_decay=0.0, nesterov=False, maximize=False)  # float32[16]
    (lstm_sgd_7,) = trainexport.sgd(param=lstm_bias_hh_l0_reverse, grad=lstm_bias_hh_l0_reverse_grad, momentum_buffer=None, step=add_1, lr=optimizer_group0_lr, momentum=optimizer_group0_momentum, dampening=0.0, weight_decay=0.0, nesterov=False, maximize=False)  # float32[16]

    # update
    random_counter_new = trainexport.commit(when=eq, new=add, old=random_counter)  # int64[]
    experts_new = trainexport.commit(when=eq, new=sgd, old=experts)  # float32[2, 8, 4]

    # update: lstm
    lstm_weight_ih_l0_new = trainexport.commit(when=eq, new=lstm_sgd, old=lstm_weight_ih_l0)  # float32[16, 3]
    lstm_weight_hh_l0_new = trainexport.commit(when=eq, new=lstm_sgd_1, old=lstm_weight_hh_l0)  # float32[16, 4]
    lstm_bias_ih_l0_new = trainexport.commit(when=eq, new=lstm_sgd_2, old=lstm_bias_ih_l0)  # float32[16]
    lstm_bias_hh_l0_new = trainexport.commit(when=eq, new=lstm_sgd_3, old=lstm_bias_hh_l0)  # float32[16]
    lstm_weight_ih_l0_reverse_new = trainexport.commit(when=eq, new=lstm_sgd_4, old=lstm_weight_ih_l0_reverse)  # float32[16, 3]
    lstm_weight_hh_l0_reverse_new = trainexport.commit(when=eq, new=lstm_sgd_5, old=lstm_weight_hh_l0_reverse)  # float32[16, 4]
    lstm_bias_ih_l0_reverse_new = trainexport.commit(when=eq, new=lstm_sgd_6, old=lstm_bias_ih_l0_reverse)  # float32[16]
    lstm_bias_hh_l0_reverse_new = trainexport.commit(when=eq, new=lstm_sgd_7, old=lstm_bias_hh_l0_reverse)  # float32[16]

    # update
    optimizer_updates_new = trainexport.commit(when=eq, new=add_1, old=optimizer_updates)  # int64[]

    return {
        'loss': {
            'loss': loss,
        },
        'fault': {
            'fault': fault,
        },
    }, {
        'random/counter': random_counter_new,
        'experts': experts_new,
        'lstm.weight_ih_l0': lstm_weight_ih_l0_new,
        'lstm.weight_hh_l0': lstm_weight_hh_l0_new,
        'lstm.bias_ih_l0': lstm_bias_ih_l0_new,
        'lstm.bias_hh_l0': lstm_bias_hh_l0_new,
        'lstm.weight_ih_l0_reverse': lstm_weight_ih_l0_reverse_new,
        'lstm.weight_hh_l0_reverse': lstm_weight_hh_l0_reverse_new,
        'lstm.bias_ih_l0_reverse': lstm_bias_ih_l0_reverse_new,
        'lstm.bias_hh_l0_reverse': lstm_bias_hh_l0_reverse_new,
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
    'optimizer/group0/momentum': (torch.float64, ()),
}


def commit(when: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """The next value of a piece of state."""
    return torch.where(when, new, old)


def ctc_loss(
    log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, blank: int
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the forward table: ``[batch, time, 2 * labels + 1]``."""
    losses, table = torch.ops.aten._ctc_loss.Tensor(log_probs, targets, input_lengths, target_lengths, blank)
    return losses, torch.nn.functional.pad(table, (0, 2 * targets.shape[1] + 1 - table.shape[2]), value=float("-inf"))


def ctc_loss_backward(
    grad: Tensor, log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor,
    losses: Tensor, table: Tensor, blank: int, zero_infinity: bool,
) -> Tensor:  # fmt: skip
    """As in torch, the gradient is right once it has passed through the ``log_softmax`` that made ``log_probs``."""
    operands = (grad.contiguous(), log_probs, targets, input_lengths, target_lengths, losses, table.contiguous())
    return torch.ops.aten._ctc_loss_backward.Tensor(*operands, blank, zero_infinity)


def first_fault(passed: list[Tensor]) -> Tensor:
    """The number of the first guard that did not pass, counting from 1, or 0 if all did."""
    fault = (~passed[-1]).to(torch.int64) * len(passed)
    for number in range(len(passed) - 1, 0, -1):
        fault = fault.masked_fill(~passed[number - 1], number)
    return fault


def _groups(rows: Tensor, ends: Tensor) -> list[Tensor]:
    """Each group's rows, and last those that are in none."""
    return list(rows.tensor_split(ends.tolist()))


def grouped_outer_product(ends: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """For each group, ``left.T @ right`` over its rows. This is the gradient of the matrices."""
    found = left.new_empty(ends.shape[0], left.shape[1], right.shape[1])
    for result, first, second in zip(found, _groups(left, ends), _groups(right, ends), strict=False):
        torch.mm(first.t(), second, out=result)
    return found


def grouped_product(ends: Tensor, rows: Tensor, matrices: Tensor) -> Tensor:
    """``[rows, inner]`` by ``[groups, inner, columns]``. A row that is in no group gives zeros."""
    *groups, rest = _groups(rows, ends)
    products = [group @ matrix for group, matrix in zip(groups, matrices, strict=True)]
    return torch.cat([*products, rest.new_zeros(rest.shape[0], matrices.shape[2])])


def _active(input: Tensor, lengths: Tensor | None) -> Tensor | None:
    if lengths is None:
        return None
    return (torch.arange(input.shape[0], device=input.device).unsqueeze(1) < lengths).unsqueeze(2)


def _forward_step(kind: str, weight: Tensor, gru_bias: Tensor | None, projection: Tensor | None) -> Step:
    """It emits the new hidden state, the gates before their activation, and the old state."""
    across = weight.t()

    def lstm(state: Tensors, now: Tensors) -> tuple[Tensors, Tensors]:
        sums = torch.addmm(now[0], state[0], across)
        keep_new, keep_old, _, show = sums.sigmoid().chunk(4, 1)
        width = show.shape[1]
        cell = torch.addcmul(keep_old * state[1], keep_new, sums.narrow(1, 2 * width, width).tanh())
        hidden = show * cell.tanh()
        hidden = hidden if projection is None else hidden @ projection.t()
        return [hidden, cell], [hidden, sums, *state]

    def gru(state: Tensors, now: Tensors) -> tuple[Tensors, Tensors]:
        width = state[0].shape[1]
        from_hidden = state[0] @ across if gru_bias is None else torch.addmm(gru_bias, state[0], across)
        hidden_gates, hidden_new = from_hidden.split(2 * width, 1)
        input_gates, input_new = now[0].split(2 * width, 1)
        gates = input_gates + hidden_gates
        reset, keep_old = gates.sigmoid().chunk(2, 1)
        new = torch.addcmul(input_new, reset, hidden_new)
        candidate = new.tanh()
        hidden = torch.addcmul(candidate, keep_old, state[0] - candidate)
        return [hidden], [hidden, torch.cat([gates, new, hidden_new], 1), *state]

    def plain(state: Tensors, now: Tensors) -> tuple[Tensors, Tensors]:
        sums = torch.addmm(now[0], state[0], across)
        hidden = sums.tanh() if kind == "tanh" else sums.relu()
        return [hidden], [hidden, sums, *state]

    return {"lstm": lstm, "gru": gru, "tanh": plain, "relu": plain}[kind]


def _with_lengths(scan: Scan, active: Tensor | None) -> Scan:
    """A scan that leaves what a row carries as it is, at the times when that row is not ``active``."""
    if active is None:
        return scan

    def masked_scan(step: Step, carried: Tensors, sequences: Tensors, reverse: bool) -> tuple[Tensors, Tensors]:
        def masked(before: Tensors, now: Tensors) -> tuple[Tensors, Tensors]:
            after, made = step(before, now[1:])
            return [torch.where(now[0], new, old) for new, old in zip(after, before, strict=True)], made

        return scan(masked, carried, [active, *sequences], reverse)

    return masked_scan


def _zero_after_end(tensor: Tensor, active: Tensor | None) -> Tensor:
    return tensor if active is None else torch.where(active, tensor, 0.0)


def forward_by(
    scan: Scan, input: Tensor, state: Tensors, weights: Tensors, lengths: Tensor | None, kind: str, reverse: bool
) -> list[Tensor]:
    """``recurrent``, with this way of going through time."""
    active, has_biases = _active(input, lengths), len(weights) >= 4
    bias = None if not has_biases else weights[2] if kind == "gru" else weights[2] + weights[3]
    from_input = torch.nn.functional.linear(input, weights[0], bias)
    step = _forward_step(
        kind, weights[1], weights[3] if has_biases else None, weights[-1] if len(weights) % 2 else None
    )
    final, (output, *saved) = _with_lengths(scan, active)(step, state, [from_input], reverse)
    return [_zero_after_end(output, active), *final, *saved]


def _loop(step: Step, carried: Tensors, sequences: Tensors, reverse: bool) -> tuple[Tensors, Tensors]:
    """What is carried after a step for each slice of the sequences, and what the steps emit, in the slices' order."""
    slices, emitted = list(zip(*(each.unbind(0) for each in sequences), strict=True)), []
    for now in reversed(slices) if reverse else slices:
        carried, made = step(carried, now)
        emitted.append(made)
    return carried, [torch.stack(each[::-1] if reverse else each) for each in zip(*emitted, strict=True)]


def recurrent(
    input: Tensor, state: list[Tensor], weights: list[Tensor], lengths: Tensor | None, kind: str, reverse: bool
) -> list[Tensor]:
    """The output, the last state, and the saved tensors: the gates and the state before each step."""
    return forward_by(_loop, input, state, weights, lengths, kind, reverse)


def _lstm_backward(
    scan: Callable[[Step, Tensors], tuple[Tensors, Tensors]], grad: Tensor, saved: Tensors, weights: Tensors
) -> tuple[Tensors, Tensor, Tensor, Tensors]:
    """The gradients of the first state and of the sums from input and hidden state, and the projection's two factors.

    As in the other kinds, all that does not depend on a later step is computed for all times at once.
    """
    sums, _, old_cell = saved
    keep_new, keep_old, new, show = sums.chunk(4, 2)
    keep_new, keep_old, new, show = keep_new.sigmoid(), keep_old.sigmoid(), new.tanh(), show.sigmoid()
    shown = torch.addcmul(keep_old * old_cell, keep_new, new).tanh()
    aten, projection = torch.ops.aten, weights[-1] if len(weights) % 2 else None
    slopes = [
        aten.sigmoid_backward(new, keep_new),
        aten.sigmoid_backward(old_cell, keep_old),
        aten.tanh_backward(keep_new, new),
        aten.sigmoid_backward(shown, show),
    ]

    def step(later: Tensors, now: Tensors) -> tuple[Tensors, Tensors]:
        of_output, slope, through_cell, kept = now
        of_hidden = later[0] + of_output
        inner = of_hidden if projection is None else of_hidden @ projection
        of_cell = torch.addcmul(later[1], inner, through_cell)
        of_sums = torch.cat([of_cell, of_cell, of_cell, inner], 1) * slope
        return [of_sums @ weights[1], of_cell * kept], [of_sums] if projection is None else [of_sums, of_hidden]

    first, (of_sums, *of_hidden) = scan(step, [grad, torch.cat(slopes, 2), aten.tanh_backward(show, shown), keep_old])
    return first, of_sums, of_sums, [*of_hidden, show * shown] if of_hidden else []


def _gru_backward(
    scan: Callable[[Step, Tensors], tuple[Tensors, Tensors]], grad: Tensor, saved: Tensors, weights: Tensors
) -> tuple[Tensors, Tensor, Tensor, Tensors]:
    reset, keep_old, new, hidden_new = saved[0].chunk(4, 2)
    aten, reset, keep_old, new = torch.ops.aten, reset.sigmoid(), keep_old.sigmoid(), new.tanh()
    of_new = aten.tanh_backward(1 - keep_old, new)
    of_gates = [aten.sigmoid_backward(of_new * hidden_new, reset), aten.sigmoid_backward(saved[1] - new, keep_old)]

    def step(later: Tensors, now: Tensors) -> tuple[Tensors, Tensors]:
        of_output, slope, kept = now
        of_hidden = later[0] + of_output
        of_sums = torch.cat([of_hidden, of_hidden, of_hidden], 1) * slope
        return [torch.addmm(of_hidden * kept, of_sums, weights[1])], [of_sums, of_hidden]

    first, (of_sums, of_hidden) = scan(step, [grad, torch.cat([*of_gates, of_new * reset], 2), keep_old])
    return first, torch.cat([of_sums.narrow(2, 0, 2 * grad.shape[2]), of_hidden * of_new], 2), of_sums, []


def _plain_backward(
    scan: Callable[[Step, Tensors], tuple[Tensors, Tensors]], grad: Tensor, saved: Tensors, weights: Tensors, kind: str
) -> tuple[Tensors, Tensor, Tensor, Tensors]:
    def step(later: Tensors, now: Tensors) -> tuple[Tensors, Tensors]:
        if kind == "tanh":
            of_sums = torch.ops.aten.tanh_backward(later[0] + now[0], now[1])
        else:
            of_sums = torch.ops.aten.threshold_backward(later[0] + now[0], now[1], 0)
        return [of_sums @ weights[1]], [of_sums]

    first, (of_sums,) = scan(step, [grad, saved[0].tanh() if kind == "tanh" else saved[0]])
    return first, of_sums, of_sums, []


def backward_by(
    scan: Scan, grads: Tensors, input: Tensor, state: Tensors, weights: Tensors, results: Tensors,
    lengths: Tensor | None, kind: str, reverse: bool, wanted: Sequence[bool],
) -> list[Tensor]:  # fmt: skip
    """``recurrent_backward``, with this way of going through time."""
    active, saved = _active(input, lengths), results[1 + len(state) :]

    def backwards(step: Step, sequences: Tensors) -> tuple[Tensors, Tensors]:
        first, emitted = _with_lengths(scan, active)(step, grads[1:], sequences, not reverse)
        return first, [_zero_after_end(each, active) for each in emitted]

    if kind in ("lstm", "gru"):
        found = (_lstm_backward if kind == "lstm" else _gru_backward)(backwards, grads[0], saved, weights)
    else:
        found = _plain_backward(backwards, grads[0], saved, weights, kind)
    first, of_input_sums, of_hidden_sums, projected = found
    gradients = [
        lambda: of_input_sums @ weights[0],
        *(lambda each=each: each for each in first),
        lambda: of_input_sums.flatten(0, 1).t() @ input.flatten(0, 1),
        lambda: of_hidden_sums.flatten(0, 1).t() @ saved[1].flatten(0, 1),
    ]
    if len(weights) >= 4:
        gradients += [lambda: of_input_sums.sum((0, 1)), lambda: of_hidden_sums.sum((0, 1))]
    if projected:
        gradients.append(lambda: projected[0].flatten(0, 1).t() @ projected[1].flatten(0, 1))
    return [compute() for compute, is_wanted in zip(gradients, wanted, strict=True) if is_wanted]


def recurrent_backward(
    grads: list[Tensor], input: Tensor, state: list[Tensor], weights: list[Tensor], results: list[Tensor],
    lengths: Tensor | None, kind: str, reverse: bool, wanted: list[bool],
) -> list[Tensor]:  # fmt: skip
    """The ``wanted`` gradients of the input, state and weights, from those of the output and the last state."""
    return backward_by(_loop, grads, input, state, weights, results, lengths, kind, reverse, wanted)


def _descent(param: Tensor, grad: Tensor, weight_decay: float, maximize: bool) -> Tensor:
    grad = -grad if maximize else grad
    return grad + weight_decay * param if weight_decay else grad


def _coefficients(param: Tensor, *scalars: Tensor) -> tuple[Tensor, ...]:
    """float64 scalars in the update's precision. Stacking them keeps a compiler from redoing them per element."""
    dtype = torch.promote_types(param.dtype, torch.float32) if param.dim() else param.dtype
    return torch.stack(scalars).to(dtype).unbind()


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


trainexport = SimpleNamespace(commit=commit, ctc_loss=ctc_loss, ctc_loss_backward=ctc_loss_backward, first_fault=first_fault, grouped_outer_product=grouped_outer_product, grouped_product=grouped_product, recurrent=recurrent, recurrent_backward=recurrent_backward, sgd=sgd)
