"""Changes to the state of the whole process."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType

import torch


def seed_cpu_generator(seed: int) -> None:
    """Unlike ``torch.manual_seed``, this leaves the generators of other devices alone."""
    torch.default_generator.manual_seed(seed)


def use_gpu(device: torch.device) -> None:
    """Make it the device that "cuda" means, which is the one that NCCL uses."""
    torch.cuda.set_device(device)


@contextlib.contextmanager
def following_lines(is_followed: Callable[[str], bool], until: Callable[[], bool]) -> Iterator[list[str]]:
    """A context that lists each FILE:LINE that runs in the followed files, and stops when ``until()`` is true."""
    lines: list[str] = []

    def follow(frame: FrameType, event: str, argument: object) -> Callable | None:
        if until():
            sys.settrace(None)
            return None
        if is_followed(frame.f_code.co_filename):
            lines.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            return follow
        return None

    previous = sys.gettrace()
    sys.settrace(follow)
    try:
        yield lines
    finally:
        sys.settrace(previous)
