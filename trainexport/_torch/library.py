"""Registering operators in torch's dispatcher, which the whole process shares."""

from collections.abc import Callable

import torch

_LIBRARY = torch.library.Library("trainexport", "DEF")


def define(name: str, function: Callable[..., object], on_fakes: Callable[..., object]) -> None:
    """Make ``torch.ops.trainexport.NAME``. Its schema follows from the function's annotations."""
    _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=()))
    _LIBRARY.impl(name, function, "CPU")
    torch.library.register_fake(f"trainexport::{name}", on_fakes, lib=_LIBRARY)
