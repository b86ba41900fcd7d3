"""Work that torch repeats for each traced operator, and that no graph of ours needs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.sym_node import SymNode

# Their results follow from their operands' expressions alone, whatever the trace has learnt about ranges.
_REMEMBERED = ("_add", "_sub", "_mul", "_eq", "_ne", "_lt", "_le", "_gt", "_ge")


def _remembering(usual: Callable[[Any, Any], SymNode]) -> Callable[[Any, Any], SymNode]:
    """Each fake tensor derives its strides and its size in bytes from the same few dimensions."""
    known: dict[tuple[object, ...], SymNode] = {}

    def method(left: Any, right: Any) -> SymNode:
        are_sizes = type(right) is SymNode and type(left._hint) is int and type(right._hint) is int
        if not are_sizes or proxy_tensor.get_proxy_mode():  # there the result gets a node in the graph
            return usual(left, right)
        key = (id(left.shape_env), left.expr, right.expr)
        if (found := known.get(key)) is None:
            found = known[key] = usual(left, right)
        # The tracer knows a number by its identity, so each result is an object of its own.
        copy = SymNode.__new__(SymNode)
        vars(copy).update(vars(found))
        return copy

    return method


def _wrapped_unrecorded() -> contextlib.AbstractContextManager[object]:
    """Wrapping a tensor computes its size in bytes, which the tracer would get ready to record."""
    usual: Callable[..., FunctionalTensor] = FunctionalTensor.__new__

    def wrap(*args: object, **kwargs: object) -> FunctionalTensor:
        with proxy_tensor.disable_proxy_modes_tracing():
            return usual(*args, **kwargs)

    return mock.patch.object(FunctionalTensor, "__new__", staticmethod(wrap))


@contextlib.contextmanager
def quick_tracing() -> Iterator[None]:
    """A context in which a trace gives the same graph sooner. Its nodes have a ``val``, and no ``tensor_meta``."""
    with contextlib.ExitStack() as stack:
        for name in _REMEMBERED:
            stack.enter_context(mock.patch.object(SymNode, name, _remembering(getattr(SymNode, name))))
        stack.enter_context(_wrapped_unrecorded())
        stack.enter_context(mock.patch.object(proxy_tensor, "_extract_tensor_metadata", lambda _: None, create=True))
        yield
