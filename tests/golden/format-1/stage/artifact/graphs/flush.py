"""The `flush` graph of a trainexport artifact. It needs torch and safetensors alone.

    state = initial_state()
    outputs, changed = flush(state, ...)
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
def flush(
    state,
    device="cpu",
):
    layer0_weight = state['0.weight']  # float32[4, 3]
    layer0_bias = state['0.bias']  # float32[4]
    optimizer_updates = state['optimizer/updates']  # int64[]
    optimizer_group0_lr = state['optimizer/group0/lr']  # float64[]
    optimizer_group0_momentum = state['optimizer/group0/momentum']  # float64[]
    accumulation_count = state['accumulation/count']  # int64[]
    accumulation_gradient_0_weight = state['accumulation/gradient/0.weight']  # float32[4, 3]
    accumulation_gradient_0_bias = state['accumulation/gradient/0.bias']  # float32[4]

    # update
    updated = aten.gt.Scalar(accumulation_count, 0)  # bool[]
    full = aten.full.default([4, 3], 0, dtype=torch.float32, device=device)  # float32[4, 3]
    full_1 = aten.full.default([4], 0, dtype=torch.float32, device=device)  # float32[4]
    full_2 = aten.full.default([], 0, dtype=torch.int64, device=device)  # int64[]
    add = aten.add.Tensor(optimizer_updates, 1)  # int64[]

    # update: 0
    (layer0_sgd,) = trainexport.sgd(param=layer0_weight, grad=accumulation_gradient_0_weight, momentum_buffer=None, step=add, lr=optimizer_group0_lr, momentum=optimizer_group0_momentum, dampening=0.0, weight_decay=0.0, nesterov=False, maximize=False)  # float32[4, 3]
    (layer0_sgd_1,) = trainexport.sgd(param=layer0_bias, grad=accumulation_gradient_0_bias, momentum_buffer=None, step=add, lr=optimizer_group0_lr, momentum=optimizer_group0_momentum, dampening=0.0, weight_decay=0.0, nesterov=False, maximize=False)  # float32[4]

    # update
    accumulation_gradient_0_weight_new = trainexport.commit(when=updated, new=full, old=accumulation_gradient_0_weight)  # float32[4, 3]
    accumulation_gradient_0_bias_new = trainexport.commit(when=updated, new=full_1, old=accumulation_gradient_0_bias)  # float32[4]
    accumulation_count_new = trainexport.commit(when=updated, new=full_2, old=accumulation_count)  # int64[]

    # update: 0
    layer0_weight_new = trainexport.commit(when=updated, new=layer0_sgd, old=layer0_weight)  # float32[4, 3]
    layer0_bias_new = trainexport.commit(when=updated, new=layer0_sgd_1, old=layer0_bias)  # float32[4]

    # update
    optimizer_updates_new = trainexport.commit(when=updated, new=add, old=optimizer_updates)  # int64[]

    return {
        'metric': {
            'updated': updated,
        },
    }, {
        'accumulation/gradient/0.weight': accumulation_gradient_0_weight_new,
        'accumulation/gradient/0.bias': accumulation_gradient_0_bias_new,
        'accumulation/count': accumulation_count_new,
        '0.weight': layer0_weight_new,
        '0.bias': layer0_bias_new,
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
    'accumulation/count': (torch.int64, ()),
    'accumulation/gradient/0.weight': (torch.float32, (4, 3)),
    'accumulation/gradient/0.bias': (torch.float32, (4,)),
}


def commit(when: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """The next value of a piece of state."""
    return torch.where(when, new, old)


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


trainexport = SimpleNamespace(commit=commit, sgd=sgd)
