"""The process-wide modes in which a build runs, and the private torch names that the builder relies on."""

import contextlib
import threading
from collections.abc import Iterator

import torch

_ONE_AT_A_TIME = threading.RLock()


@contextlib.contextmanager
def default_modes() -> Iterator[None]:
    """Gradients on, and inference mode and autocast off. Threads take turns, as tracing switches global settings."""
    with _ONE_AT_A_TIME, torch.inference_mode(False), torch.enable_grad():
        enabled = torch.is_autocast_enabled("cpu")
        torch.set_autocast_enabled("cpu", False)
        try:
            yield
        finally:
            torch.set_autocast_enabled("cpu", enabled)


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    """The model inside ``torch.compile``. Any other module is returned as it is."""
    return getattr(module, "_orig_mod", module)
