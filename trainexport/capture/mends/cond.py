"""``torch.cond`` as the ``if`` that it stands for, in the trace and in the eager check."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from trainexport._torch import dispatch, reading
from trainexport.capture import failures


def nodes_behind(tensors: list[Tensor]) -> Iterator[Node]:
    """Each node of the autograd graph that leads to these tensors."""
    seen = dict.fromkeys(tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None)
    waiting = list(seen)
    while waiting:
        node = waiting.pop()
        yield node
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen[following] = None
                waiting.append(following)


def leaves_behind(tensors: list[Tensor]) -> Iterator[Tensor]:
    yield from (tensor for tensor in tensors if tensor.grad_fn is None)
    yield from (node.variable for node in nodes_behind(tensors) if hasattr(node, "variable"))


class _WithZeroGradients(torch.autograd.Function):
    """The first tensor, whose backward pass also gives zeros to the others."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *unused: Tensor) -> Tensor:
        ctx.unused = [(tensor.shape, tensor.dtype) for tensor in unused]
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient, *(torch.zeros(shape, dtype=dtype) for shape, dtype in ctx.unused)


def _branch(test: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], operands: Any = ()) -> Any:
    """Unlike an ``if``, it gives the other side's parameters a gradient of zeros, so an optimizer moves them too."""
    taken, other = (if_true, if_false) if test else (if_false, if_true)
    found, unused = taken(*operands), list[Tensor]()
    if torch.is_grad_enabled() and not isinstance(test, bool):
        with failures.tolerated(Exception, "The side of torch.cond that is not taken"):
            unused += leaves_behind([each for each in dispatch.tensors_in(other(*operands)) if each.requires_grad])

    def tied(value: object) -> object:
        is_differentiable = isinstance(value, Tensor) and value.is_floating_point()
        return _WithZeroGradients.apply(value, *unused) if unused and is_differentiable else value

    return dispatch.map_leaves(tied, found)


def as_branch() -> contextlib.AbstractContextManager[None]:
    return reading.replacing_cond(_branch)
