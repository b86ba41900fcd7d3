"""Changes to the whole process that need no torch: memory, MKL's threads and how warnings are shown."""

import contextlib
import ctypes
import functools
import gc
import logging
import warnings
from collections.abc import Callable, Iterator

_BLOCK = 31 << 20  # glibc stops adapting at 32 MiB


@functools.cache
def keep_freed_memory() -> None:
    """Keep a step's freed memory in the process, so that the next step need not fault its pages in again.

    glibc keeps twice the largest mapped block that was ever freed. So free one, untouched, as any program may.
    This changes no setting, and does nothing where the user has fixed glibc's thresholds or has another allocator.
    """
    try:
        library = ctypes.CDLL(None)
        library.malloc.restype = ctypes.c_void_p
        library.free(ctypes.c_void_p(library.malloc(ctypes.c_size_t(_BLOCK))))
    except (OSError, TypeError, AttributeError):
        logging.getLogger(__name__).debug("This process has no C allocator to ask", exc_info=True)


def return_freed_memory() -> None:
    """Give freed memory back to the system, before work that would not use it again. Only glibc can be asked to."""
    try:
        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))
    except (OSError, TypeError, AttributeError):
        logging.getLogger(__name__).debug("This process has no glibc to ask", exc_info=True)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A context for work that makes many small objects and keeps them to its end, as tracing does.

    Python would search all objects for cycles again and again, and find none. No large tensor should be made in it.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@functools.cache
def blas_thread_setter(library: str) -> Callable[[int], int] | None:
    """A function that sets MKL's thread count for the calling thread and returns the old one, if there is MKL.

    torch's own switch is slow, and holds for all threads.
    """
    try:
        return ctypes.PyDLL(library).MKL_Set_Num_Threads_Local
    except (OSError, AttributeError):
        logging.getLogger(__name__).debug("%s does not link to MKL", library, exc_info=True)
        return None


@contextlib.contextmanager
def showing_warnings(kind: type[Warning], show: Callable[[Warning | str], None]) -> Iterator[None]:
    """A context in which ``show`` shows the warnings of this kind. Others look as usual."""
    usual: Callable[..., None] = warnings.showwarning

    def shown(message: Warning | str, category: type[Warning], *rest: object, **named: object) -> None:
        if issubclass(category, kind):
            show(message)
        else:
            usual(message, category, *rest, **named)

    with warnings.catch_warnings():
        warnings.showwarning = shown
        yield
