"""torch's settings for the whole process that a check of a GPU changes for a while."""

import contextlib
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

_BACKENDS: Any = torch.backends
_SYNCHRONISED = "called a synchronizing CUDA operation"


def _older_matmul_setting() -> str:
    """What the older API was told, which torch refuses to say once the newer one contradicts it."""
    with contextlib.suppress(RuntimeError):
        return torch.get_float32_matmul_precision()
    with contextlib.suppress(RuntimeError):
        return "high" if _BACKENDS.cuda.matmul.allow_tf32 else "highest"
    return "highest"


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """cuBLAS and cuDNN compute in full float32. Afterwards both of torch's APIs for that read as they did.

    In the newer API an operator inherits from CUDA's setting, and that from the general one. Reading gives the
    inherited value, so only settings that prove to be an operator's own are replaced and put back.
    """
    cuda, matmul, general = _BACKENDS.cudnn, _BACKENDS.cuda.matmul, _BACKENDS.fp32_precision
    older = _older_matmul_setting()
    with _BACKENDS.__allow_nonbracketed_mutation(), contextlib.ExitStack() as restore:  # torch's tests freeze them
        _BACKENDS.fp32_precision = "none"
        restore.callback(setattr, cuda, "fp32_precision", cuda.fp32_precision)
        _BACKENDS.fp32_precision = general
        cuda.fp32_precision = "ieee"
        if older != "highest" and matmul.fp32_precision == "tf32":  # cuBLAS raises where the two APIs disagree
            if older == "medium":
                restore.callback(torch.set_float32_matmul_precision, older)
            else:
                restore.callback(setattr, matmul, "allow_tf32", True)
            matmul.allow_tf32 = False
        for operator in (matmul, cuda.conv, cuda.rnn):
            if operator.fp32_precision == "tf32":
                restore.callback(setattr, operator, "fp32_precision", "tf32")
                operator.fp32_precision = "ieee"
        yield


@contextlib.contextmanager
def repeatable_convolutions() -> Iterator[None]:
    """cuDNN keeps to the algorithms that give the same bits every time."""
    before, _BACKENDS.cudnn.deterministic = _BACKENDS.cudnn.deterministic, True
    try:
        yield
    finally:
        _BACKENDS.cudnn.deterministic = before


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The CPU's generator starts from this seed, and afterwards goes on from where it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def count_synchronisations(action: Callable[[], object]) -> int:
    """How often torch makes the host wait for the GPU during the action.

    torch warns each time: through Python or, from inside a native library, straight on standard error.
    """
    mode, stderr = torch.cuda.get_sync_debug_mode(), os.dup(2)
    with tempfile.TemporaryFile() as printed, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            os.dup2(printed.fileno(), 2)
            torch.cuda.set_sync_debug_mode("warn")
            action()
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            torch.cuda.set_sync_debug_mode(mode)
            printed.seek(0)
            text = printed.read().decode(errors="replace")
            sys.stderr.write(text)
    return text.count(_SYNCHRONISED) + sum(_SYNCHRONISED in str(each.message) for each in caught)
