"""Taking over, while tracing, the moments at which Python reads a tensor's value or starts a backward pass."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.overrides
from torch import Tensor
from torch._higher_order_ops.associative_scan import associative_scan
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.nn.modules import transformer

from trainexport._torch.dispatch import outside_modes

_TORCH = Path(torch.__file__).parent
_MACHINERY = tuple(str(_TORCH / part) for part in ("_", "fx", "utils", "overrides", "autograd", "library"))
cond_operator = torch.ops.higher_order.cond
ASKS_ALL, ASKS_ANY = "_is_all_true", "_is_any_true"  # as torch.distributions checks its arguments


def is_machinery(filename: str) -> bool:
    """Whether a file is part of how torch traces and dispatches, and not of its layers, losses or optimizers."""
    return filename.startswith(_MACHINERY)


def is_layer_code(filename: str) -> bool:
    """Whether a file is one of ``torch.nn``'s."""
    return filename.startswith(str(_TORCH / "nn"))


def is_being_traced(value: object) -> bool:
    """Whether it is a tensor as the traced code sees it."""
    return isinstance(value, FunctionalTensor)


def node_of(tensor: Tensor) -> torch.fx.Node | None:
    """The node that gives a traced tensor's present value."""
    mode = get_proxy_mode()
    if mode is None or not isinstance(tensor, FunctionalTensor):
        return None
    slot = get_proxy_slot(tensor.from_functional(), mode.tracer, None)
    return None if slot is None else slot.proxy.node


def share_memory(tensor: Tensor, value: Tensor) -> bool:
    """Make a traced tensor an alias of another, as ``tensor.data = value`` does. False if their layouts differ.

    ``set_`` would do it too, but then forbids any later write to either.
    """
    if not isinstance(tensor, FunctionalTensor) or not isinstance(value, FunctionalTensor):
        return False
    if (tensor.dtype, tensor.shape) != (value.dtype, value.shape):
        return False
    if tensor.stride() != value.stride():
        value = torch.empty_like(tensor).copy_(value)
    tensor.elem = value.detach().elem  # type: ignore[attr-defined]
    return True


def constant_of(node: torch.fx.Node) -> object:
    """The object behind a ``get_attr`` node of the graph that is being traced."""
    mode: Any = get_proxy_mode()
    return getattr(mode.tracer.root, str(node.target))


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """A context for computing with real tensors in the middle of a trace."""
    with torch._C.DisableTorchFunction(), outside_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


@contextlib.contextmanager
def replacing_methods(kind: object, methods: Mapping[str, Callable[..., object]]) -> Iterator[None]:
    """A context in which each of these gets the calls of the method of its name, with that method first."""
    with contextlib.ExitStack() as stack:
        for name, method in methods.items():
            overriding = kind is Tensor and name in vars(FunctionalTensor)
            for owner in (FunctionalTensor, kind) if overriding else (kind,):
                stack.enter_context(mock.patch.object(owner, name, _given_first(method, getattr(owner, name))))
        yield


def _given_first(method: Callable[..., object], usual: Callable[..., object]) -> Callable[..., object]:
    return functools.wraps(usual)(lambda *args: method(usual, *args))


def is_inside_transform() -> bool:
    """Whether ``vmap``, ``grad`` or another transform of ``torch.func`` is at work."""
    return torch._C._are_functorch_transforms_active()


@contextlib.contextmanager
def under_function_modes(modes: Sequence[torch.overrides.TorchFunctionMode]) -> Iterator[None]:
    """A context in which those of these modes that torch has left for the time being are on again."""
    on = torch.overrides._get_current_function_mode_stack()
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch._C._EnableTorchFunction())
        for mode in (mode for mode in modes if mode not in on):
            stack.enter_context(mode)
        yield


@contextlib.contextmanager
def around_backward(context: Callable[[Sequence[object]], contextlib.AbstractContextManager[object]]) -> Iterator[None]:
    """Each backward pass runs inside ``context(its_outputs)``, and under the function modes that are on now.

    torch would have left those modes by then, so hooks and recomputed blocks would escape them.
    """
    run, modes = torch.autograd._engine_run_backward, torch.overrides._get_current_function_mode_stack()

    def in_context(*args: Any, **kwargs: Any) -> object:
        with under_function_modes(modes), context(args[0]):
            return run(*args, **kwargs)

    with mock.patch.object(torch.autograd, "_engine_run_backward", in_context):
        yield


@contextlib.contextmanager
def without_shortcuts() -> Iterator[None]:
    """No ranges for the profiler, and ``nn.Transformer`` applies a mask without asking whether it is the causal one.

    Nor does a recurrent layer read a packed sequence's first batch size, only to check the shape of its state.
    """
    record, check = torch.autograd.profiler.record_function, torch.nn.RNNBase.check_forward_args

    def check_unless_packed(layer: torch.nn.RNNBase, input: Tensor, hidden: Tensor, batch_sizes: Tensor | None) -> None:
        return check(layer, input, hidden, None) if batch_sizes is None else layer.check_input(input, batch_sizes)

    with (
        mock.patch.object(torch.nn.RNNBase, "check_forward_args", check_unless_packed),
        mock.patch.object(record, "__enter__", lambda self: self),
        mock.patch.object(record, "__exit__", lambda *_: None),
        mock.patch.object(
            transformer, "_detect_is_causal_mask", lambda mask, is_causal=None, size=None: bool(is_causal)
        ),
    ):
        yield


@contextlib.contextmanager
def caching_casts() -> Iterator[None]:
    """Tracing turns autocast's cache of weights off. In eager a region goes on using its casts after an update."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(True)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


def _calling_branch(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Any = ()) -> Any:
    """It runs with the globals of ``torch.cond``, whose code it becomes."""
    return vars(torch.cond)["branch"](pred, true_fn, false_fn, operands)


@contextlib.contextmanager
def replacing_cond(branch: Callable[..., Any]) -> Iterator[None]:
    """A context in which ``branch`` gets the calls of ``torch.cond``, under whatever name that was imported."""
    with (
        mock.patch.object(type(cond_operator), "__call__", lambda self, *args: branch(*args)),
        mock.patch.dict(vars(torch.cond), branch=branch),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(setattr, torch.cond, "__code__", torch.cond.__code__)
        torch.cond.__code__ = _calling_branch.__code__
        yield


def _calling_scan(combine_fn: Any, xs: Any, dim: int, reverse: bool = False, combine_mode: str = "pointwise") -> Any:
    """It runs with the globals of ``associative_scan``, whose code it becomes."""
    return vars(associative_scan)["stand_in"](combine_fn, xs, dim, reverse, combine_mode)


@contextlib.contextmanager
def replacing_associative_scan(stand_in: Callable[..., Any]) -> Iterator[None]:
    """The same, for ``associative_scan``."""
    with mock.patch.dict(vars(associative_scan), stand_in=stand_in), contextlib.ExitStack() as stack:
        stack.callback(setattr, associative_scan, "__code__", associative_scan.__code__)
        associative_scan.__code__ = _calling_scan.__code__
        yield
