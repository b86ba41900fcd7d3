"""Keeping a step's freed memory in the process, so that the next step need not fault its pages in again."""

import ctypes
import functools

_BLOCK = 31 << 20  # glibc stops adapting at 32 MiB


@functools.cache
def keep_freed_memory() -> None:
    """glibc keeps twice the largest mapped block that was ever freed. So free one, untouched, as any program may.

    This changes no setting, and does nothing where the user has fixed glibc's thresholds or has another allocator.
    """
    try:
        library = ctypes.CDLL(None)
        library.malloc.restype = ctypes.c_void_p
        library.free(ctypes.c_void_p(library.malloc(ctypes.c_size_t(_BLOCK))))
    except (OSError, TypeError, AttributeError):
        pass
