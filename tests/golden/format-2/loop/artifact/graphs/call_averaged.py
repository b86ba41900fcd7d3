"""The `call_averaged` graph of a trainexport artifact. It needs torch and safetensors alone.

    state = initial_state()
    outputs, changed = call_averaged(state, ...)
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
def call_averaged(
    state,
    args_0,  # args_0: float32[batch, 3]
    device="cpu",
):
    average_module_weight = state['average.module.weight']  # float32[3, 3]
    average_module_bias = state['average.module.bias']  # float32[3]
    batch = args_0.shape[0]

    # forward: average.module
    average_module_t = aten.t.default(average_module_weight)  # float32[3, 3]
    output = aten.addmm.default(average_module_bias, args_0, average_module_t)  # float32[batch, 3]

    # forward
    fault = aten.full.default([], 0, dtype=torch.int64, device=device)  # int64[]

    return {
        'output': {
            'output': output,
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
    'python/count': (torch.int64, ()),
    'optimizer/step/model.weight': (torch.float32, ()),
    'optimizer/exp_avg/model.weight': (torch.float32, (3, 3)),
    'optimizer/exp_avg_sq/model.weight': (torch.float32, (3, 3)),
    'optimizer/exp_avg/model.bias': (torch.float32, (3,)),
    'optimizer/exp_avg_sq/model.bias': (torch.float32, (3,)),
    'python/state/form': (torch.int64, ()),
    'optimizer/updates': (torch.int64, ()),
}


trainexport = SimpleNamespace()
