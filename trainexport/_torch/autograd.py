"""The private parts of autograd: hooks on tensors and nodes, custom Functions, and the backward pass that runs."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.graph import Node

from trainexport._torch.modules import HookTable

Hook = Callable[..., object]
_C: Any = torch._C

keeping_version = torch.autograd._unsafe_preserve_version_counter
next_sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr


def was_written(tensor: Tensor) -> bool:
    """Whether an operator has ever changed it in place."""
    return tensor._version > 0


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that it is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def running_sequence_number() -> int | None:
    """The sequence number of the autograd node whose backward is running."""
    node = _C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


@contextlib.contextmanager
def announcing_nodes(outputs: Sequence[object], announce: Callable[[], None]) -> Iterator[None]:
    """A context in which each node behind these outputs calls ``announce`` as it starts to run."""
    waiting = [getattr(each, "grad_fn", None) or getattr(each, "node", None) for each in outputs]
    seen = set()
    with contextlib.ExitStack() as stack:
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen:
                seen.add(node)
                stack.enter_context(node.register_prehook(lambda gradients: announce()))
                waiting += [earlier for earlier, _ in node.next_functions]
        yield


def starts_backward(frame: traceback.FrameSummary) -> bool:
    return frame.name == "_engine_run_backward"


def is_from_backward(error: BaseException) -> bool:
    return any(map(starts_backward, traceback.extract_tb(error.__traceback__)))


def run_backward(outputs: Sequence[Tensor], tangents: Sequence[Tensor]) -> None:
    """``torch.autograd.backward``, but torch function modes stay on in hooks and recomputed blocks."""
    torch.autograd.graph._engine_run_backward(
        tuple(outputs), tuple(tangents), False, False, (), allow_unreachable=True, accumulate_grad=True
    )


def tensor_hook_tables(tensor: Tensor) -> tuple[HookTable, HookTable]:
    """The hooks on a tensor's gradient, and those that run after it is accumulated.

    A table that has hooks is the tensor's own. An empty one is not.
    """
    return tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}


def node_hook_tables(node: Node) -> Iterator[HookTable]:
    """A node's tables of hooks. It does not show them, but a new hook joins one, and its handle leads there."""
    for register in (node.register_prehook, node.register_hook):
        with register(lambda *gradients: None) as handle:
            table = handle.hooks_dict_ref()
        if table:
            yield table


def serves_module_hooks(node: Node) -> bool:
    """Whether torch put this node into the graph only to call a module's backward hooks."""
    return node.name() == "BackwardHookFunctionBackward"


def custom_function(node: Node) -> type | None:
    """The ``autograd.Function`` that made a node."""
    return getattr(node, "_forward_cls", None)


def wrapping_new_hooks(method: str, wrap: Callable[[Hook], Hook]) -> contextlib.AbstractContextManager[object]:
    """A context in which this method of ``Tensor`` registers ``wrap(hook)`` in the place of a hook."""
    register = getattr(Tensor, method)
    return mock.patch.object(Tensor, method, lambda tensor, hook: register(tensor, wrap(hook)))


def watching_functions(watch: Callable[[type, list[object]], None]) -> contextlib.AbstractContextManager[object]:
    """A context in which ``watch`` sees each custom Function, with its arguments, before it is applied."""
    apply = vars(torch.autograd.Function)["apply"]  # a class method, written in C from torch 2.14 on

    def watched(function: type, *args: object, **kwargs: object) -> object:
        watch(function, [*args, *kwargs.values()])
        return apply.__get__(None, function)(*args, **kwargs)

    return mock.patch.object(torch.autograd.Function, "apply", classmethod(watched))
