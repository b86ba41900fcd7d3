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
    x,  # x: float32[batch, 1, 6, 6]
    y,  # y: int64[batch]
    device="cpu",
):
    conv_weight = state['conv.weight']  # float32[2, 1, 3, 3]
    norm_weight = state['norm.weight']  # float32[2]
    norm_bias = state['norm.bias']  # float32[2]
    head_weight = state['head.weight']  # float32[3, 8]
    head_bias = state['head.bias']  # float32[3]
    norm_running_mean = state['norm.running_mean']  # float32[2]
    norm_running_var = state['norm.running_var']  # float32[2]
    batch = x.shape[0]

    # forward: conv
    conv_convolution = aten.convolution.default(x, conv_weight, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)  # float32[batch, 2, 4, 4]

    # forward: norm
    norm_batch_norm_legit_no_training, norm_batch_norm_legit_no_training_1, norm_batch_norm_legit_no_training_2 = aten._native_batch_norm_legit_no_training.default(conv_convolution, norm_weight, norm_bias, norm_running_mean, norm_running_var, 0.1, 1e-05)  # float32[batch, 2, 4, 4], float32[0], float32[0]

    # forward
    max_pool2d, max_pool2d_indices = aten.max_pool2d_with_indices.default(norm_batch_norm_legit_no_training, [2, 2])  # float32[batch, 2, 2, 2], int64[batch, 2, 2, 2]
    relu = aten.relu.default(max_pool2d)  # float32[batch, 2, 2, 2]
    reshape = aten.reshape.default(relu, [batch, 8])  # float32[batch, 8]

    # forward: head
    head_t = aten.t.default(head_weight)  # float32[8, 3]
    head_addmm = aten.addmm.default(head_bias, reshape, head_t)  # float32[batch, 3]

    # forward
    log_softmax = aten._log_softmax.default(head_addmm, 1, False)  # float32[batch, 3]
    guard_index, guard_index_passed = trainexport.guard_index(index=y, low=0, high=3, ignore=-100)  # int64[batch], bool[]
    loss, nll_loss_forward_total_weight = aten.nll_loss_forward.default(log_softmax, guard_index, None, 1, -100)  # float32[], float32[]
    fault = trainexport.first_fault(passed=[guard_index_passed])  # int64[]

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


def first_fault(passed: list[Tensor]) -> Tensor:
    """The number of the first guard that did not pass, counting from 1, or 0 if all did."""
    fault = (~passed[-1]).to(torch.int64) * len(passed)
    for number in range(len(passed) - 1, 0, -1):
        fault = fault.masked_fill(~passed[number - 1], number)
    return fault


def guard_index(index: Tensor, low: int, high: int, ignore: int | None = None) -> tuple[Tensor, Tensor]:
    """The index with 0 in place of entries outside ``[low, high)``, and whether it had none."""
    valid = (index >= low) & (index < high)
    if ignore is not None:
        valid = valid | (index == ignore)
    return index * valid.to(index.dtype), valid.all()


trainexport = SimpleNamespace(first_fault=first_fault, guard_index=guard_index)
