"""The private torch names that finding hooks, and watching Python-side state, rely on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils import _pytree

HookTable = dict[int, Callable[..., Any]]
_MODULE: Any = nn.modules.module


def tensor_hook_tables(tensor: Any) -> tuple[HookTable | None, HookTable | None]:
    """The hooks on a tensor's gradient, and those that run after it is accumulated. None until there is one."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def backward_hook_tables(layer: Any) -> list[HookTable]:
    return [layer._backward_pre_hooks, layer._backward_hooks]


def global_backward_hook_tables() -> list[HookTable]:
    return [_MODULE._global_backward_pre_hooks, _MODULE._global_backward_hooks]


def global_forward_hook_tables() -> list[HookTable]:
    return [_MODULE._global_forward_pre_hooks, _MODULE._global_forward_hooks]


def node_hook_tables(node: Node) -> Iterator[HookTable]:
    """A node does not show its hooks, but a new one joins the same table, and its handle leads there."""
    for register in (node.register_prehook, node.register_hook):
        with register(lambda *gradients: None) as handle:
            table = handle.hooks_dict_ref()
        if table:
            yield table


def serves_module_hooks(node: Node) -> bool:
    """Whether torch put this node into the graph only to call a module's backward hooks."""
    return node.name() == "BackwardHookFunctionBackward"


def is_module_hook(hook: Callable[..., Any]) -> bool:
    return isinstance(hook, _MODULE._WrappedHook)


def custom_function(node: Any) -> type | None:
    """The ``autograd.Function`` that made a node."""
    return getattr(node, "_forward_cls", None)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def leaves(tree: Any) -> list[Any]:
    return _pytree.tree_leaves(tree)


def written_by(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors that a call of an operator changes in place, as its schema declares."""
    found = []
    for position, declared in enumerate(operator._schema.arguments):
        if declared.alias_info is not None and declared.alias_info.is_write:
            found += tensors_in(args[position] if position < len(args) else kwargs.get(declared.name))
    return found


def operator_name(operator: Any) -> str:
    """Such as ``add_``."""
    return str(operator._schema.name).rpartition("::")[2]


def is_random(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags
