"""The `backward` graph of a trainexport artifact. It needs torch and safetensors alone.

    state = initial_state()
    outputs, changed = backward(state, ...)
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
def backward(
    state,
    input,  # input: float32[batch, 3]
    output,  # output: float32[batch, 4]
    output_tangent,  # output: float32[batch, 4]
    device="cpu",
):
    layer0_weight = state['0.weight']  # float32[4, 3]
    accumulation_count = state['accumulation/count']  # int64[]
    accumulation_gradient_0_weight = state['accumulation/gradient/0.weight']  # float32[4, 3]
    accumulation_gradient_0_bias = state['accumulation/gradient/0.bias']  # float32[4]
    batch = input.shape[0]

    # backward: 1
    layer1_tanh_backward = aten.tanh_backward.default(output_tangent, output)  # float32[batch, 4]

    # backward: 0
    input_input_grad = aten.mm.default(layer1_tanh_backward, layer0_weight)  # float32[batch, 3]
    layer0_backward_t = aten.t.default(layer1_tanh_backward)  # float32[4, batch]
    layer0_weight_grad = aten.mm.default(layer0_backward_t, input)  # float32[4, 3]
    layer0_backward_sum = aten.sum.dim_IntList(layer1_tanh_backward, [0], True)  # float32[1, 4]
    layer0_bias_grad = aten.reshape.default(layer0_backward_sum, [4])  # float32[4]

    # update
    full = aten.full.default([], 1, dtype=torch.bool, device=device)  # bool[]

    # update: 0
    layer0_add = aten.add.Tensor(accumulation_gradient_0_weight, layer0_weight_grad)  # float32[4, 3]
    layer0_add_1 = aten.add.Tensor(accumulation_gradient_0_bias, layer0_bias_grad)  # float32[4]

    # update
    add = aten.add.Tensor(accumulation_count, 1)  # int64[]
    accumulation_gradient_0_weight_new = trainexport.commit(when=full, new=layer0_add, old=accumulation_gradient_0_weight)  # float32[4, 3]
    accumulation_gradient_0_bias_new = trainexport.commit(when=full, new=layer0_add_1, old=accumulation_gradient_0_bias)  # float32[4]
    accumulation_count_new = trainexport.commit(when=full, new=add, old=accumulation_count)  # int64[]

    return {
        'gradient': {
            'input/input': input_input_grad,
        },
    }, {
        'accumulation/gradient/0.weight': accumulation_gradient_0_weight_new,
        'accumulation/gradient/0.bias': accumulation_gradient_0_bias_new,
        'accumulation/count': accumulation_count_new,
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
