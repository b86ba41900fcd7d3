"""The private parts of ``nn.Module``: base classes, and the tables that hold tensors and hooks."""

from collections.abc import Callable

from torch import nn
from torch.nn.modules import module as _module

HookTable = dict[int, Callable]
BatchNorm = nn.modules.batchnorm._BatchNorm
Dropout = nn.modules.dropout._DropoutNd

# The attributes in which a module keeps what looks like attributes of its own.
PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
# The attributes that say nothing of a module's state: torch's tables, and what a recurrent layer derives from them.
BOOKKEEPING = (vars(nn.Module()).keys() - {"training"}) | {"_flat_weights", "_flat_weight_refs"}


def backward_hook_tables(layer: nn.Module) -> list[HookTable]:
    return [layer._backward_pre_hooks, layer._backward_hooks]


def global_backward_hook_tables() -> list[HookTable]:
    return [_module._global_backward_pre_hooks, _module._global_backward_hooks]


def global_hook_tables() -> list[HookTable]:
    return [_module._global_forward_pre_hooks, _module._global_forward_hooks, *global_backward_hook_tables()]


def is_module_hook(hook: object) -> bool:
    """Whether a hook on an autograd node is torch's wrapper around a module's backward hook."""
    return isinstance(hook, _module._WrappedHook)


def is_torchs_own(attribute: str) -> bool:
    """Whether an attribute of a tensor is one that torch keeps there, as it does while tracing."""
    return attribute.startswith("_") or attribute == "elem"
