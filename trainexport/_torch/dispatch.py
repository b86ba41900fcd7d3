"""Calls of operators as torch's dispatcher sees them: intercepting them, and what their schemas declare."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch._ops import OpOverload as Overload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as outside_modes
from torch.utils._pytree import tree_leaves as leaves
from torch.utils._pytree import tree_map as map_leaves

__all__ = ["Overload", "leaves", "map_leaves", "outside_modes"]

Args = Sequence[object]
Kwargs = Mapping[str, object]


class OperatorMode(TorchDispatchMode):
    """A context in which each call of an operator goes to ``intercept``."""

    def intercept(self, operator: Overload, args: Args, kwargs: Kwargs) -> object:
        """The call's result. A subclass that sets ``supports_higher_order_operators`` also gets ``torch.cond``."""
        raise NotImplementedError

    def __torch_dispatch__(self, func: Overload, types: Args, args: Args = (), kwargs: Kwargs | None = None) -> object:
        return self.intercept(func, args, kwargs or {})


def is_overload(target: object) -> TypeGuard[Overload]:
    """Whether it is an operator with a schema, such as ``aten.add.Tensor``."""
    return isinstance(target, Overload)


def is_mutable(operator: Overload) -> bool:
    return operator._schema.is_mutable


def is_random(operator: Overload) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags


def returns_alias(operator: Overload) -> bool:
    """Whether a result is one of the arguments, or a view of one."""
    return any(result.alias_info is not None for result in operator._schema.returns)


def defaults(operator: Overload) -> dict[str, object]:
    """Each argument's default, in the schema's order. It is None for an argument that has none."""
    return {argument.name: argument.default_value for argument in operator._schema.arguments}


def by_name(operator: Overload, args: Args, kwargs: Kwargs) -> dict[str, Any]:
    """The arguments that a call gives, under this torch's names for them."""
    return dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | dict(kwargs)


def tensors_in(tree: object) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def written_by(operator: Overload, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The tensors that a call of an operator changes in place, as its schema declares."""
    found = []
    for position, declared in enumerate(operator._schema.arguments):
        if declared.alias_info is not None and declared.alias_info.is_write:
            found += tensors_in(args[position] if position < len(args) else kwargs.get(declared.name))
    return found


def route_calls(kind: type, handler: Callable[[Callable, Args, Kwargs], object]) -> None:
    """Send each call of torch's functions that has an object of this class among its arguments to the handler."""

    def hook(cls: type, func: Callable, types: object, args: Args = (), kwargs: Kwargs | None = None) -> object:
        return handler(func, args, kwargs or {})

    kind.__torch_function__ = classmethod(hook)  # type: ignore[attr-defined]
