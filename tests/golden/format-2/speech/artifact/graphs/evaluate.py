"""The `evaluate` graph of a trainexport artifact. It needs torch and safetensors alone.

    state = initial_state()
    outputs, changed = evaluate(state, ...)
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
def evaluate(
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
    fault = trainexport.first_fault(passed=[all_1, all_2, all_3, all_4])  # int64[]

    return {
        'loss': {
            'loss': loss,
        },
        'fault': {
            'fault': fault,
        },
    }, {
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


def ctc_loss(
    log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, blank: int
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the forward table: ``[batch, time, 2 * labels + 1]``."""
    losses, table = torch.ops.aten._ctc_loss.Tensor(log_probs, targets, input_lengths, target_lengths, blank)
    return losses, torch.nn.functional.pad(table, (0, 2 * targets.shape[1] + 1 - table.shape[2]), value=float("-inf"))


def first_fault(passed: list[Tensor]) -> Tensor:
    """The number of the first guard that did not pass, counting from 1, or 0 if all did."""
    fault = (~passed[-1]).to(torch.int64) * len(passed)
    for number in range(len(passed) - 1, 0, -1):
        fault = fault.masked_fill(~passed[number - 1], number)
    return fault


def _groups(rows: Tensor, ends: Tensor) -> list[Tensor]:
    """Each group's rows, and last those that are in none."""
    return list(rows.tensor_split(ends.tolist()))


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


trainexport = SimpleNamespace(ctc_loss=ctc_loss, first_fault=first_fault, grouped_product=grouped_product, recurrent=recurrent)
