"""Calls that name a CUDA device, made on the CPU instead."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainexport._torch import autograd, reading
from trainexport.capture import failures
from trainexport.capture.cuda import uses
from trainexport.capture.source_lines import Line

Attribute = tuple[dict[str, object], str]  # a layer's table, and a name in it


def _own_line() -> Line | None:
    """The line whose call the function modes are handling, if it is the user's own and no installed library's."""
    frame = inspect.currentframe()
    while frame and (frame.f_code.co_filename == __file__ or frame.f_code.co_name == "__torch_function__"):
        frame = frame.f_back
    if frame is None:
        return None
    file = frame.f_code.co_filename
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    is_own = file in ("<stdin>", "<string>") or (failures.is_users(file) and not is_installed)
    return Line(file, frame.f_lineno) if is_own else None


def _is_cuda(tensor: Tensor) -> bool:
    """torch and the libraries get the truth, as they ask in order to choose a kernel that only a GPU can run."""
    line = _own_line()
    return tensor.is_cuda or (line is not None and tensor.is_cpu and uses.current().is_cuda(line))


def _is_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and not _is_cuda(tensor)


def _pin_memory(tensor: Tensor, device: object = None) -> Tensor:
    return tensor.clone()


def attributes_on_the_cpu(module: nn.Module) -> list[Attribute]:
    """The plain tensors that ``module.cuda()`` would leave behind, and that the code must therefore move itself."""
    tables = [vars(layer) for layer in module.modules()]
    return [(table, name) for table in tables for name, v in table.items() if isinstance(v, Tensor) and v.is_cpu]


class CpuForCuda(TorchFunctionMode):
    """A context in which the CPU takes the place of every CUDA device. Enter it after any other function mode.

    A tensor counts as being on CUDA already, except for those ``left_behind``. Moving one of these makes a copy.
    """

    def __init__(self, left_behind: Sequence[Attribute]) -> None:
        super().__init__()
        self._left_behind = left_behind
        self._stand_ins: dict[Callable, Callable] = {
            Tensor.is_cuda.__get__: _is_cuda,  # type: ignore[attr-defined]
            Tensor.is_cpu.__get__: _is_cpu,  # type: ignore[attr-defined]
            Tensor.cuda: self._cuda,
            Tensor.to: self._to,
            Tensor.type: self._type,
            Tensor.pin_memory: _pin_memory,
        }

    def _moved(self, tensor: Tensor) -> Tensor:
        held = [each for table, name in self._left_behind if isinstance(each := table.get(name), Tensor)]
        is_left_behind = any(autograd.base_of(each) is autograd.base_of(tensor) for each in held)
        return tensor.clone() if is_left_behind else tensor

    def _cuda(self, tensor: Tensor, device: object = None, non_blocking: bool = False, **options: Any) -> Tensor:
        return self._to(tensor, "cuda", **options)

    def _to(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if (device := uses.in_place_of(kwargs.get("device"))) is not kwargs.get("device"):
            tensor, kwargs["device"] = self._moved(tensor), device
        elif args and (device := uses.in_place_of(args[0])) is not args[0]:
            tensor, args = self._moved(tensor), (device, *args[1:])
        return tensor.to(*args, **kwargs)

    def _type(self, tensor: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        name = f"{dtype.__module__}.{dtype.__name__}" if isinstance(dtype, type) else dtype
        if isinstance(name, str) and name.startswith("torch.cuda."):
            return self._to(tensor, "cuda", getattr(torch, name.removeprefix("torch.cuda.")).dtype)
        return tensor.type(dtype, *args, **kwargs)

    def __torch_function__(self, func: Callable, types: object, args: tuple = (), kwargs: dict | None = None) -> object:
        kwargs = dict(kwargs or {})
        if stand_in := self._stand_ins.get(func):
            return stand_in(*args, **kwargs)
        if "device" in kwargs and func is not torch.device:
            kwargs["device"] = uses.in_place_of(kwargs["device"])
        if "pin_memory" in kwargs:
            kwargs["pin_memory"] = False
        return func(*args, **kwargs)


@contextlib.contextmanager
def on_the_cpu(left_behind: Sequence[Attribute]) -> Iterator[None]:
    """That mode for eager code, and for the backward passes that it starts."""
    with CpuForCuda(left_behind), reading.around_backward(lambda outputs: contextlib.nullcontext()):
        yield
