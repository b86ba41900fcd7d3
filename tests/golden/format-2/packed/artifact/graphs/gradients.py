"""The `gradients` graph of a trainexport artifact. It needs torch and safetensors alone.

    state = initial_state()
    outputs, changed = gradients(state, ...)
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
def gradients(
    state,
    x,  # x: float32[batch, 3]
    y,  # y: float32[batch, 3]
    device="cpu",
):
    frozen_weight_codes = state['packed/codes/frozen.weight']  # uint8[3, 32]
    frozen_weight_scales = state['packed/scales/frozen.weight']  # float16[3, 2]
    frozen_weight_minimums = state['packed/minimums/frozen.weight']  # float16[3, 2]
    first_weight = state['first.weight']  # float32[40, 3]
    first_bias = state['first.bias']  # float32[40]
    frozen_bias = state['frozen.bias']  # float32[3]
    batch = x.shape[0]

    # forward: first
    first_t = aten.t.default(first_weight)  # float32[3, 40]
    first_addmm = aten.addmm.default(first_bias, x, first_t)  # float32[batch, 40]

    # forward
    tanh = aten.tanh.default(first_addmm)  # float32[batch, 40]

    # forward: frozen
    frozen_weight_2 = trainexport.unpack(codes=frozen_weight_codes, scales=frozen_weight_scales, minimums=frozen_weight_minimums, bits=4, columns=40, dtype=torch.float32)  # float32[3, 40]
    frozen_t_1 = aten.t.default(frozen_weight_2)  # float32[40, 3]
    frozen_addmm = aten.addmm.default(frozen_bias, tanh, frozen_t_1)  # float32[batch, 3]

    # forward
    loss = aten.mse_loss.default(frozen_addmm, y)  # float32[]

    # backward
    backward_full = aten.full.default([], 1, dtype=torch.float32, device=device)  # float32[]
    mse_loss_backward = aten.mse_loss_backward.default(backward_full, frozen_addmm, y, 1)  # float32[batch, 3]

    # backward: frozen
    frozen_weight_3 = trainexport.unpack(codes=frozen_weight_codes, scales=frozen_weight_scales, minimums=frozen_weight_minimums, bits=4, columns=40, dtype=torch.float32)  # float32[3, 40]
    frozen_backward_mm = aten.mm.default(mse_loss_backward, frozen_weight_3)  # float32[batch, 40]

    # backward
    tanh_backward = aten.tanh_backward.default(frozen_backward_mm, tanh)  # float32[batch, 40]

    # backward: first
    first_backward_t = aten.t.default(tanh_backward)  # float32[40, batch]
    first_weight_grad = aten.mm.default(first_backward_t, x)  # float32[40, 3]
    first_backward_sum = aten.sum.dim_IntList(tanh_backward, [0], True)  # float32[1, 40]
    first_bias_grad = aten.reshape.default(first_backward_sum, [40])  # float32[40]

    # forward
    fault = aten.full.default([], 0, dtype=torch.int64, device=device)  # int64[]

    return {
        'loss': {
            'loss': loss,
        },
        'gradient': {
            'first.weight': first_weight_grad,
            'first.bias': first_bias_grad,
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


def unpack(
    codes: Tensor, scales: Tensor | None, minimums: Tensor | None, bits: int, columns: int, dtype: torch.dtype
) -> Tensor:
    """Rows of ``columns`` values, along the last axis. With 16 bits the codes are the values themselves.

    Otherwise a row is cut into as many equal groups as it has scales, and a value is its code times its group's scale,
    plus its group's minimum. With 4 bits, the bytes' low halves hold the first half of a row's codes, and their high
    halves the rest. ONNX Runtime would take many times as long to part neighbours that shared a byte.
    """
    if scales is None or minimums is None:
        return codes.to(dtype, copy=True)
    if bits == 4:
        codes = torch.cat([codes & 15, codes >> 4], -1)
    values = codes.unflatten(-1, (scales.shape[-1], -1)).float()
    values.mul_(scales.float().unsqueeze(-1)).add_(minimums.float().unsqueeze(-1))
    return values.flatten(-2)[..., :columns].to(dtype).contiguous()


trainexport = SimpleNamespace(unpack=unpack)
