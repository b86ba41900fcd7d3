"""The `gradients` graph of a trainexport artifact. It needs torch and safetensors alone.

    state = initial_state()
    outputs, changed = gradients(state, ...)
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
def gradients(
    state,
    x,  # x: float32[batch, 3]
    y,  # y: float32[batch, 3]
    device="cpu",
):
    random_seed = state['random/seed']  # int64[]
    random_counter = state['random/counter']  # int64[]
    matrices_0 = state['matrices.0']  # float32[3, 3]
    matrices_1 = state['matrices.1']  # float32[3, 3]
    matrices_2 = state['matrices.2']  # float32[3, 3]
    matrices_3 = state['matrices.3']  # float32[3, 3]
    matrices_4 = state['matrices.4']  # float32[3, 3]
    matrices_5 = state['matrices.5']  # float32[3, 3]
    matrices_6 = state['matrices.6']  # float32[3, 3]
    matrices_7 = state['matrices.7']  # float32[3, 3]
    matrices_8 = state['matrices.8']  # float32[3, 3]
    batch = x.shape[0]

    # forward
    random_key = trainexport.random_key(seed=random_seed, counter=random_counter)  # int32[2]
    mm = aten.mm.default(x, matrices_0)  # float32[batch, 3]
    tanh = aten.tanh.default(mm)  # float32[batch, 3]
    add = aten.add.Tensor(tanh, 0)  # float32[batch, 3]
    mm_1 = aten.mm.default(x, matrices_1)  # float32[batch, 3]
    tanh_1 = aten.tanh.default(mm_1)  # float32[batch, 3]
    add_1 = aten.add.Tensor(add, tanh_1)  # float32[batch, 3]
    mm_2 = aten.mm.default(x, matrices_2)  # float32[batch, 3]
    tanh_2 = aten.tanh.default(mm_2)  # float32[batch, 3]
    add_2 = aten.add.Tensor(add_1, tanh_2)  # float32[batch, 3]
    mm_3 = aten.mm.default(x, matrices_3)  # float32[batch, 3]
    tanh_3 = aten.tanh.default(mm_3)  # float32[batch, 3]
    add_3 = aten.add.Tensor(add_2, tanh_3)  # float32[batch, 3]
    mm_4 = aten.mm.default(x, matrices_4)  # float32[batch, 3]
    tanh_4 = aten.tanh.default(mm_4)  # float32[batch, 3]
    add_4 = aten.add.Tensor(add_3, tanh_4)  # float32[batch, 3]
    mm_5 = aten.mm.default(x, matrices_5)  # float32[batch, 3]
    tanh_5 = aten.tanh.default(mm_5)  # float32[batch, 3]
    add_5 = aten.add.Tensor(add_4, tanh_5)  # float32[batch, 3]
    mm_6 = aten.mm.default(x, matrices_6)  # float32[batch, 3]
    tanh_6 = aten.tanh.default(mm_6)  # float32[batch, 3]
    add_6 = aten.add.Tensor(add_5, tanh_6)  # float32[batch, 3]
    mm_7 = aten.mm.default(x, matrices_7)  # float32[batch, 3]
    tanh_7 = aten.tanh.default(mm_7)  # float32[batch, 3]
    add_7 = aten.add.Tensor(add_6, tanh_7)  # float32[batch, 3]
    mm_8 = aten.mm.default(x, matrices_8)  # float32[batch, 3]
    tanh_8 = aten.tanh.default(mm_8)  # float32[batch, 3]
    add_8 = aten.add.Tensor(add_7, tanh_8)  # float32[batch, 3]
    uniform = trainexport.uniform(key=random_key, site=0, size=[batch, 3])  # float32[batch, 3]
    add_9 = aten.add.Tensor(add_8, uniform)  # float32[batch, 3]
    loss = aten.mse_loss.default(add_9, y)  # float32[]

    # backward
    backward_full = aten.full.default([], 1, dtype=torch.float32, device=device)  # float32[]
    mse_loss_backward = aten.mse_loss_backward.default(backward_full, add_9, y, 1)  # float32[batch, 3]
    tanh_backward = aten.tanh_backward.default(mse_loss_backward, tanh_8)  # float32[batch, 3]
    backward_t = aten.t.default(x)  # float32[3, batch]
    matrices_8_grad = aten.mm.default(backward_t, tanh_backward)  # float32[3, 3]
    tanh_backward_1 = aten.tanh_backward.default(mse_loss_backward, tanh_7)  # float32[batch, 3]
    backward_t_1 = aten.t.default(x)  # float32[3, batch]
    matrices_7_grad = aten.mm.default(backward_t_1, tanh_backward_1)  # float32[3, 3]
    tanh_backward_2 = aten.tanh_backward.default(mse_loss_backward, tanh_6)  # float32[batch, 3]
    backward_t_2 = aten.t.default(x)  # float32[3, batch]
    matrices_6_grad = aten.mm.default(backward_t_2, tanh_backward_2)  # float32[3, 3]
    tanh_backward_3 = aten.tanh_backward.default(mse_loss_backward, tanh_5)  # float32[batch, 3]
    backward_t_3 = aten.t.default(x)  # float32[3, batch]
    matrices_5_grad = aten.mm.default(backward_t_3, tanh_backward_3)  # float32[3, 3]
    tanh_backward_4 = aten.tanh_backward.default(mse_loss_backward, tanh_4)  # float32[batch, 3]
    backward_t_4 = aten.t.default(x)  # float32[3, batch]
    matrices_4_grad = aten.mm.default(backward_t_4, tanh_backward_4)  # float32[3, 3]
    tanh_backward_5 = aten.tanh_backward.default(mse_loss_backward, tanh_3)  # float32[batch, 3]
    backward_t_5 = aten.t.default(x)  # float32[3, batch]
    matrices_3_grad = aten.mm.default(backward_t_5, tanh_backward_5)  # float32[3, 3]
    tanh_backward_6 = aten.tanh_backward.default(mse_loss_backward, tanh_2)  # float32[batch, 3]
    backward_t_6 = aten.t.default(x)  # float32[3, batch]
    matrices_2_grad = aten.mm.default(backward_t_6, tanh_backward_6)  # float32[3, 3]
    tanh_backward_7 = aten.tanh_backward.default(mse_loss_backward, tanh_1)  # float32[batch, 3]
    backward_t_7 = aten.t.default(x)  # float32[3, batch]
    matrices_1_grad = aten.mm.default(backward_t_7, tanh_backward_7)  # float32[3, 3]
    tanh_backward_8 = aten.tanh_backward.default(mse_loss_backward, tanh)  # float32[batch, 3]
    backward_t_8 = aten.t.default(x)  # float32[3, batch]
    matrices_0_grad = aten.mm.default(backward_t_8, tanh_backward_8)  # float32[3, 3]

    # forward
    fault = aten.full.default([], 0, dtype=torch.int64, device=device)  # int64[]

    return {
        'loss': {
            'loss': loss,
        },
        'gradient': {
            'matrices.0': matrices_0_grad,
            'matrices.1': matrices_1_grad,
            'matrices.2': matrices_2_grad,
            'matrices.3': matrices_3_grad,
            'matrices.4': matrices_4_grad,
            'matrices.5': matrices_5_grad,
            'matrices.6': matrices_6_grad,
            'matrices.7': matrices_7_grad,
            'matrices.8': matrices_8_grad,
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


def _int32(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31


def _mix(bits: Tensor) -> Tensor:
    """Makes each of the high bits depend on every bit."""
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * 0x7FEB352D
    return (bits ^ ((bits >> 15) & 0x1FFFF)) * _int32(0x846CA68B)


def random_key(seed: Tensor, counter: Tensor) -> Tensor:
    """Two int32 words that determine all of one step's draws."""
    key = torch.arange(1, 3, dtype=torch.int32, device=seed.device) * 0x3C6EF372
    for word in (seed, seed >> 32, counter, counter >> 32):
        key = _mix(key ^ word.to(torch.int32))
    return key ^ ((key >> 16) & 0xFFFF)


def _draw(key: Tensor, site: int, size: list[int]) -> Tensor:
    """Integers spread evenly over ``[-2**23, 2**23)``."""
    count = 1
    for length in size:
        count = count * length
    first, second = key[0] ^ _int32(site * 0x9E3779B9), key[1] ^ _int32(site * 0x85EBCA6B)
    index = torch.arange(count, dtype=torch.int32, device=key.device)
    return (_mix((index ^ first) * 0x2C1B3C6D + second) >> 8).reshape(size)


def uniform(key: Tensor, site: int, size: list[int]) -> Tensor:
    """float32 draws from ``[0, 1)``."""
    return (_draw(key, site, size) + 2**23).to(torch.float32) * 2.0**-24


trainexport = SimpleNamespace(random_key=random_key, uniform=uniform)
