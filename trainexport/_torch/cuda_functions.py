"""Stand-ins for the parts of ``torch.cuda`` that take no tensor, and so pass a function mode by."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch.utils._device import DeviceContext


@contextlib.contextmanager
def replacing_in_this_thread(owner: object, stand_ins: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """A context in which each stand-in gets this thread's calls of the function of its name, with that one first."""
    thread = threading.get_ident()

    def replacement(stand_in: Callable[..., Any], usual: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(usual)
        def call(*args: Any, **kwargs: Any) -> Any:
            is_ours = is_open and threading.get_ident() == thread
            return stand_in(usual, *args, **kwargs) if is_ours else usual(*args, **kwargs)

        return call

    is_open = True  # a module that is imported meanwhile may keep a replacement
    with contextlib.ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(mock.patch.object(owner, name, replacement(stand_in, getattr(owner, name))))
        try:
            yield
        finally:
            is_open = False


def _nothing(*args: object, **kwargs: object) -> None:
    return None


def _without_a_gpu(answer: object) -> Callable[..., object]:
    return lambda usual, *args, **kwargs: usual(*args, **kwargs) if torch.cuda.is_available() else answer


@contextlib.contextmanager
def needing_no_gpu(in_place_of: Callable[[Any], Any]) -> Iterator[None]:
    """A context in which waiting for a GPU, choosing one and marking its profile do nothing.

    ``with torch.device(d)`` makes ``in_place_of(d)`` the default.
    """
    answers = {"current_device": _without_a_gpu(0), "is_bf16_supported": _without_a_gpu(True)}
    with (
        replacing_in_this_thread(torch.cuda, answers | dict.fromkeys(("synchronize", "set_device"), _nothing)),
        replacing_in_this_thread(torch.cuda.device, dict.fromkeys(("__init__", "__enter__", "__exit__"), _nothing)),
        replacing_in_this_thread(torch.cuda.nvtx, dict.fromkeys(("range_push", "range_pop", "mark"), _nothing)),
        replacing_in_this_thread(
            DeviceContext, {"__init__": lambda usual, context, device: usual(context, in_place_of(device))}
        ),
    ):
        yield


@contextlib.contextmanager
def with_plain_attention() -> Iterator[None]:
    """A context in which attention may always be spelt out, so that code may ask for kernels that only CUDA has."""
    was_allowed = torch.backends.cuda.math_sdp_enabled()
    torch.backends.cuda.enable_math_sdp(True)
    try:
        with replacing_in_this_thread(torch._C, {"_set_sdp_use_math": _nothing}):
            yield
    finally:
        torch.backends.cuda.enable_math_sdp(was_allowed)


def amp_turns_itself_off() -> bool:
    """Whether a CUDA autocast region or a CUDA GradScaler that is made now forgets that it was to be enabled."""
    return bool(torch.cuda.amp.common.amp_definitely_not_available())


def watching_scalers(note: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """A context that calls ``note`` when a GradScaler that may have turned itself off is asked to scale."""
    may_be_lost = amp_turns_itself_off()

    def scale(usual: Callable[..., Any], scaler: torch.amp.GradScaler, outputs: object) -> Any:
        if may_be_lost and scaler._device == "cuda" and not scaler.is_enabled():
            note()
        return usual(scaler, outputs)

    return replacing_in_this_thread(torch.amp.GradScaler, {"scale": scale})
