"""The `update` graph of a trainexport artifact. It needs torch and safetensors alone.

    state = initial_state()
    outputs, changed = update(state, ...)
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
def update(
    state,
    table_weight_grad,  # table.weight: float32[256, 4]
    norm_weight_grad,  # norm.weight: float32[4]
    norm_bias_grad,  # norm.bias: float32[4]
    fault,  # fault: int64[]
    device="cpu",
):
    table_weight = state['table.weight']  # float32[256, 4]
    norm_weight = state['norm.weight']  # float32[4]
    norm_bias = state['norm.bias']  # float32[4]
    random_counter = state['random/counter']  # int64[]
    optimizer_updates = state['optimizer/updates']  # int64[]
    optimizer_group0_lr = state['optimizer/group0/lr']  # float64[]
    optimizer_group0_momentum = state['optimizer/group0/momentum']  # float64[]
    optimizer_momentum_buffer_table_weight = state['optimizer/momentum_buffer/table.weight']  # float32[256, 4]
    optimizer_momentum_buffer_norm_weight = state['optimizer/momentum_buffer/norm.weight']  # float32[4]
    optimizer_momentum_buffer_norm_bias = state['optimizer/momentum_buffer/norm.bias']  # float32[4]

    # update
    eq = aten.eq.Scalar(fault, 0)  # bool[]
    add = aten.add.Tensor(random_counter, 1)  # int64[]
    add_1 = aten.add.Tensor(optimizer_updates, 1)  # int64[]

    # update: table
    table_sgd, table_sgd_1 = trainexport.sgd(param=table_weight, grad=table_weight_grad, momentum_buffer=optimizer_momentum_buffer_table_weight, step=add_1, lr=optimizer_group0_lr, momentum=optimizer_group0_momentum, dampening=0.0, weight_decay=0.0, nesterov=False, maximize=False)  # float32[256, 4], float32[256, 4]

    # update: norm
    norm_sgd, norm_sgd_1 = trainexport.sgd(param=norm_weight, grad=norm_weight_grad, momentum_buffer=optimizer_momentum_buffer_norm_weight, step=add_1, lr=optimizer_group0_lr, momentum=optimizer_group0_momentum, dampening=0.0, weight_decay=0.0, nesterov=False, maximize=False)  # float32[4], float32[4]
    norm_sgd_2, norm_sgd_3 = trainexport.sgd(param=norm_bias, grad=norm_bias_grad, momentum_buffer=optimizer_momentum_buffer_norm_bias, step=add_1, lr=optimizer_group0_lr, momentum=optimizer_group0_momentum, dampening=0.0, weight_decay=0.0, nesterov=False, maximize=False)  # float32[4], float32[4]

    # update
    random_counter_new = trainexport.commit(when=eq, new=add, old=random_counter)  # int64[]

    # update: table
    table_weight_new = trainexport.commit(when=eq, new=table_sgd, old=table_weight)  # float32[256, 4]

    # update
    optimizer_momentum_buffer_table_weight_new = trainexport.commit(when=eq, new=table_sgd_1, old=optimizer_momentum_buffer_table_weight)  # float32[256, 4]

    # update: norm
    norm_weight_new = trainexport.commit(when=eq, new=norm_sgd, old=norm_weight)  # float32[4]

    # update
    optimizer_momentum_buffer_norm_weight_new = trainexport.commit(when=eq, new=norm_sgd_1, old=optimizer_momentum_buffer_norm_weight)  # float32[4]

    # update: norm
    norm_bias_new = trainexport.commit(when=eq, new=norm_sgd_2, old=norm_bias)  # float32[4]

    # update
    optimizer_momentum_buffer_norm_bias_new = trainexport.commit(when=eq, new=norm_sgd_3, old=optimizer_momentum_buffer_norm_bias)  # float32[4]
    optimizer_updates_new = trainexport.commit(when=eq, new=add_1, old=optimizer_updates)  # int64[]

    return {
    }, {
        'random/counter': random_counter_new,
        'table.weight': table_weight_new,
        'optimizer/momentum_buffer/table.weight': optimizer_momentum_buffer_table_weight_new,
        'norm.weight': norm_weight_new,
        'optimizer/momentum_buffer/norm.weight': optimizer_momentum_buffer_norm_weight_new,
        'norm.bias': norm_bias_new,
        'optimizer/momentum_buffer/norm.bias': optimizer_momentum_buffer_norm_bias_new,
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
    'optimizer/momentum_buffer/table.weight': (torch.float32, (256, 4)),
    'optimizer/momentum_buffer/norm.weight': (torch.float32, (4,)),
    'optimizer/momentum_buffer/norm.bias': (torch.float32, (4,)),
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
