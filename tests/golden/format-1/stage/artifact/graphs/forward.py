"""The `forward` graph of a trainexport artifact. It needs torch and safetensors alone.

    state = initial_state()
    outputs, changed = forward(state, ...)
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
def forward(
    state,
    input,  # input: float32[batch, 3]
    device="cpu",
):
    layer0_weight = state['0.weight']  # float32[4, 3]
    layer0_bias = state['0.bias']  # float32[4]
    random_counter = state['random/counter']  # int64[]
    batch = input.shape[0]

    # forward: 0
    layer0_t = aten.t.default(layer0_weight)  # float32[3, 4]
    layer0_addmm = aten.addmm.default(layer0_bias, input, layer0_t)  # float32[batch, 4]

    # forward: 1
    output = aten.tanh.default(layer0_addmm)  # float32[batch, 4]

    # forward
    fault = aten.full.default([], 0, dtype=torch.int64, device=device)  # int64[]

    # update
    eq = aten.eq.Scalar(fault, 0)  # bool[]
    add = aten.add.Tensor(random_counter, 1)  # int64[]
    random_counter_new = trainexport.commit(when=eq, new=add, old=random_counter)  # int64[]

    return {
        'output': {
            'output': output,
        },
        'fault': {
            'fault': fault,
        },
        'saved': {
            'input': input,
            'output': output,
        },
    }, {
        'random/counter': random_counter_new,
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
    'accumulation/count': (torch.int64, ()),
    'accumulation/gradient/0.weight': (torch.float32, (4, 3)),
    'accumulation/gradient/0.bias': (torch.float32, (4,)),
}


def commit(when: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """The next value of a piece of state."""
    return torch.where(when, new, old)


trainexport = SimpleNamespace(commit=commit)
