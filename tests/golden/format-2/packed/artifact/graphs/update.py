"""The `update` graph of a trainexport artifact. It needs torch and safetensors alone.

    state = initial_state()
    outputs, changed = update(state, ...)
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
def update(
    state,
    first_weight_grad,  # first.weight: float32[40, 3]
    first_bias_grad,  # first.bias: float32[40]
    fault,  # fault: int64[]
    device="cpu",
):
    first_weight = state['first.weight']  # float32[40, 3]
    first_bias = state['first.bias']  # float32[40]
    random_counter = state['random/counter']  # int64[]
    optimizer_updates = state['optimizer/updates']  # int64[]
    optimizer_group0_lr = state['optimizer/group0/lr']  # float64[]
    optimizer_group0_momentum = state['optimizer/group0/momentum']  # float64[]

    # update
    eq = aten.eq.Scalar(fault, 0)  # bool[]
    full = aten.full.default([], 1, dtype=torch.int64, device=device)  # int64[]
    add = aten.add.Tensor(random_counter, full)  # int64[]
    full_1 = aten.full.default([], 1, dtype=torch.int64, device=device)  # int64[]
    add_1 = aten.add.Tensor(optimizer_updates, full_1)  # int64[]

    # update: first
    (first_sgd,) = trainexport.sgd(param=first_weight, grad=first_weight_grad, momentum_buffer=None, step=add_1, lr=optimizer_group0_lr, momentum=optimizer_group0_momentum, dampening=0.0, weight_decay=0.0, nesterov=False, maximize=False)  # float32[40, 3]
    (first_sgd_1,) = trainexport.sgd(param=first_bias, grad=first_bias_grad, momentum_buffer=None, step=add_1, lr=optimizer_group0_lr, momentum=optimizer_group0_momentum, dampening=0.0, weight_decay=0.0, nesterov=False, maximize=False)  # float32[40]

    # update
    random_counter_new = trainexport.commit(when=eq, new=add, old=random_counter)  # int64[]

    # update: first
    first_weight_new = trainexport.commit(when=eq, new=first_sgd, old=first_weight)  # float32[40, 3]
    first_bias_new = trainexport.commit(when=eq, new=first_sgd_1, old=first_bias)  # float32[40]

    # update
    optimizer_updates_new = trainexport.commit(when=eq, new=add_1, old=optimizer_updates)  # int64[]

    return {
    }, {
        'random/counter': random_counter_new,
        'first.weight': first_weight_new,
        'first.bias': first_bias_new,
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
