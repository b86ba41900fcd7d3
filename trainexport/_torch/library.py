"""Registering operators in torch's dispatcher, which the whole process shares."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from trainexport._torch.dispatch import Overload

_C: Any = torch._C
_LIBRARIES: dict[str, torch.library.Library] = {}
_ON_THE_CPU = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


def define(qualified_name: str, function: Callable[..., object], on_fakes: Callable[..., object]) -> None:
    """Make ``torch.ops.NAMESPACE.NAME``. Its schema follows from the function's annotations."""
    namespace, name = qualified_name.split(".")
    if namespace not in _LIBRARIES:
        _LIBRARIES[namespace] = torch.library.Library(namespace, "DEF")
    library = _LIBRARIES[namespace]
    library.define(name + torch.library.infer_schema(function, mutates_args=()))
    for device in ("CPU", "CUDA"):
        library.impl(name, function, device)
    torch.library.register_fake(f"{namespace}::{name}", on_fakes, lib=library)


def python_kernel(operator: Overload) -> Callable[..., object] | None:
    """What an operator runs on the CPU, if that is a Python function. A kernel in C++ would read a traced tensor."""
    key = next((key for key in _ON_THE_CPU if operator.has_kernel_for_dispatch_key(getattr(_C.DispatchKey, key))), None)
    if f"{operator.name().replace('::', '/')}/{key}" not in torch.library._impls:
        return None
    return functools.partial(operator.redispatch, _C.DispatchKeySet(_C.DispatchKey.CPU))
