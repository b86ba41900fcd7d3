"""One autocast for the CPU and for CUDA, so that a region which is opened for either acts on CPU tensors."""

import contextlib
import dataclasses
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, Protocol

import torch
import torch.utils.checkpoint
from torch.amp import autocast_mode

from trainexport._torch.cuda_casts import casting_as_cuda
from trainexport._torch.cuda_functions import amp_turns_itself_off, replacing_in_this_thread

_DEVICES = ("cpu", "cuda")
_AUTOCAST_FILES = (autocast_mode.__file__, torch.cuda.amp.autocast_mode.__file__)


class Observer(Protocol):
    def was_to_be_enabled(self, decorated: Callable[..., object] | None, opener: FrameType) -> bool:
        """The answer for a CUDA region that was made with no GPU, which has turned itself off if it was on."""

    def note_region(self, dtype: torch.dtype, names_cuda: bool) -> None:
        """Called as an enabled region opens."""


@dataclass(frozen=True)
class _State:
    enabled: bool
    dtypes: dict[str, torch.dtype]
    casts_as_cuda: bool
    caches: bool


def _frame_that_opens() -> FrameType:
    """The frame with the ``with`` statement that is opening a region."""
    frame = sys._getframe()
    while frame.f_back and (frame.f_globals.get("__package__") == __package__ or frame.f_code.co_name == "__enter__"):
        frame = frame.f_back
    return frame


class _Regions:
    """The methods of ``torch.autocast``. Each gets torch's own first."""

    def __init__(self, observer: Observer, cleanup: contextlib.ExitStack) -> None:
        self._observer, self._cleanup, self._thread = observer, cleanup, threading.get_ident()
        self._forgets = amp_turns_itself_off()
        self._casts_as_cuda = self._has_kernels = False
        self._outer: list[_State] = []

    def _state(self) -> _State:
        dtypes = {device: torch.get_autocast_dtype(device) for device in _DEVICES}
        return _State(torch.is_autocast_enabled("cpu"), dtypes, self._casts_as_cuda, torch.is_autocast_cache_enabled())

    def _set(self, state: _State) -> None:
        for device, dtype in state.dtypes.items():
            torch.set_autocast_enabled(device, state.enabled)
            torch.set_autocast_dtype(device, dtype)
        torch.set_autocast_cache_enabled(state.caches)
        self._casts_as_cuda = state.casts_as_cuda
        if state.casts_as_cuda and not self._has_kernels:
            self._has_kernels = True
            self._cleanup.enter_context(
                casting_as_cuda(lambda: self._casts_as_cuda and threading.get_ident() == self._thread)
            )

    def create(
        self, usual: Callable[..., None], region: Any, device_type: str, dtype: torch.dtype | None = None,
        enabled: bool = True, cache_enabled: bool | None = None, resumes: _State | None = None,
    ) -> None:  # fmt: skip
        """torch gets no say in whether a CUDA region is enabled, as it would ask the GPU."""
        is_cuda = isinstance(device_type, str) and device_type.partition(":")[0] == "cuda"
        usual(region, "cuda" if is_cuda else device_type, dtype, enabled and not is_cuda, cache_enabled)
        region.resumes = resumes
        if is_cuda:
            region._enabled = enabled

    def _inside(self, region: Any) -> _State:
        if resumed := getattr(region, "resumes", None):
            return resumed
        enabled, dtype, is_cuda, outer = region._enabled, region.fast_dtype, region.device == "cuda", self._state()
        opener = _frame_that_opens()
        is_torchs = opener.f_code.co_filename in _AUTOCAST_FILES
        decorated = opener.f_locals.get("func") if is_torchs else None
        if is_cuda and not enabled and self._forgets and not hasattr(region, "resumes"):
            enabled = self._observer.was_to_be_enabled(decorated, opener)
        if not enabled:
            dtypes = outer.dtypes | {region.device: dtype}
            return dataclasses.replace(outer, enabled=False, dtypes=dtypes, caches=region._cache_enabled)
        is_custom_backward = is_torchs and decorated is None
        self._observer.note_region(dtype, names_cuda=is_cuda and not is_custom_backward)
        # Inside a CUDA region, "cpu" is what the code has read from a tensor's device.
        return _State(True, dict.fromkeys(_DEVICES, dtype), is_cuda or outer.casts_as_cuda, region._cache_enabled)

    def enter(self, usual: Callable[..., object], region: Any) -> object:
        if region.device not in _DEVICES:
            return usual(region)
        inside = self._inside(region)
        self._outer.append(self._state())
        self._set(inside)
        torch.autocast_increment_nesting()
        return region

    def exit(self, usual: Callable[..., object], region: Any, *error: object) -> object:
        if region.device not in _DEVICES:
            return usual(region, *error)
        if torch.autocast_decrement_nesting() == 0:
            torch.clear_autocast_cache()
        self._set(self._outer.pop())
        return False

    def to_resume(self, usual: Callable[..., Any], *args: object, **kwargs: object) -> object:
        """The arguments of the regions in which a checkpointed block runs again, where it must cast as it did."""
        return tuple(each and each | {"resumes": self._state()} for each in usual(*args, **kwargs))


def _cast(usual: Callable[..., object], value: object, device_type: str, dtype: torch.dtype) -> object:
    """``custom_fwd`` casts only the tensors that are on its device."""
    return usual(value, "cpu" if device_type == "cuda" else device_type, dtype)


@contextlib.contextmanager
def shared_with_the_cpu(observer: Observer) -> Iterator[None]:
    """A context in which "cpu" and "cuda" name the same autocast. A region that "cuda" enables makes CUDA's casts."""
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(torch.set_autocast_enabled, "cuda", torch.is_autocast_enabled("cuda"))
        torch.set_autocast_enabled("cuda", torch.is_autocast_enabled("cpu"))
        regions = _Regions(observer, cleanup)
        methods: dict[str, Callable[..., object]] = {
            "__init__": regions.create,
            "__enter__": regions.enter,
            "__exit__": regions.exit,
        }
        with (
            replacing_in_this_thread(torch.autocast, methods),
            replacing_in_this_thread(autocast_mode, {"_cast": _cast}),
            replacing_in_this_thread(torch.utils.checkpoint, {"_get_autocast_kwargs": regions.to_resume}),
        ):
            yield
