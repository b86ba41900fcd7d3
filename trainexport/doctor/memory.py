"""A contender's peak memory, in a process that holds the other contenders too."""

import gc
import re
from collections.abc import Callable
from pathlib import Path

import torch

from trainexport._torch.process import return_freed_memory

Step = Callable[[], object]


def _resident(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) << 10 if found else 0


def _on_cpu(step: Step) -> int | None:
    """How far a step raises the resident memory. Only Linux can say."""
    return_freed_memory()
    try:
        Path("/proc/self/clear_refs").write_text("5")  # it starts the peak again
        before = _resident("VmRSS")
    except OSError:
        return None
    step()
    return max(0, _resident("VmHWM") - before)


def _release() -> None:
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def with_peak(make: Callable[[], Step], device: str, on_torch: bool) -> tuple[Step, int | None]:
    """The warmed-up step that ``make`` gives, and its bytes.

    On a GPU they include the state, and are those that torch reserves: a CUDA graph's do not count as allocated.
    ONNX Runtime keeps what it has once needed, so its bytes are those that the device has lost.
    """
    if device == "cpu":
        step = make()
        return step, _on_cpu(step)
    _release()
    reserved, free = torch.cuda.memory_reserved(), torch.cuda.mem_get_info()[0]
    step = make()
    _release()
    torch.cuda.reset_peak_memory_stats()
    step()
    torch.cuda.synchronize()
    return step, torch.cuda.max_memory_reserved() - reserved if on_torch else free - torch.cuda.mem_get_info()[0]
