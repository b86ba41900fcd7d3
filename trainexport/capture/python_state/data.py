"""The saved data of tensors, arrays and random generators, which change without referring to another object."""

import array
import random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainexport._torch import dispatch, tracing

_RANDOM_GENERATORS = (
    random.Random,
    np.random.RandomState,
    np.random.Generator,
    np.random.BitGenerator,
    torch.Generator,
)
Array = np.ndarray | bytearray | array.array


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor has values of its own, in one block of memory."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or nn.parameter.is_lazy(tensor):
        return False
    special = tensor.is_meta or tensor.is_quantized or tensor.is_nested or tracing.is_traced(tensor)
    return not special and str(tensor.layout) == "torch.strided"


def is_generator(value: object) -> bool:
    """Whether it is a random generator that has a state."""
    return issubclass(type(value), _RANDOM_GENERATORS) and not issubclass(type(value), random.SystemRandom)


def same_values(first: Tensor, second: Tensor) -> bool:
    """Whether they are equal, if a NaN equals a NaN."""
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


class TensorData:
    """A tensor's memory and gradient, and once ``copy_values`` has been called, its values."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.data = tensor, tensor.data
        self.grad = tensor.grad if tensor.is_leaf else None
        self.nbytes = tensor.nbytes
        self.values: Tensor | None = None

    def copy_values(self) -> None:
        if self.values is None:
            self.values = self.data.clone()

    def _was_moved(self) -> bool:
        now, old = self.tensor, self.data
        if now.untyped_storage() is not old.untyped_storage():
            return True
        return (now.shape, now.stride(), now.storage_offset()) != (old.shape, old.stride(), old.storage_offset())

    def _was_written(self) -> bool:
        return self.values is not None and not same_values(self.values, self.data)

    def has_changed(self) -> bool:
        return self._was_moved() or self._was_written()

    def equals(self, other: "TensorData") -> bool:
        if self.tensor is other.tensor and (self.values is None or other.values is None):
            return self.data.untyped_storage() is other.data.untyped_storage()
        first, second = (each.data if each.values is None else each.values for each in (self, other))
        return same_values(first, second)

    def restore(self) -> None:
        if self.values is not None and self._was_written():
            self.data.copy_(self.values)
        if self._was_moved():
            self.tensor.data = self.data
        if self.tensor.is_leaf and self.tensor.grad is not self.grad:
            self.tensor.grad = self.grad


class ArrayData:
    """The bytes of a NumPy array, a ``bytearray`` or an ``array.array``, once ``copy_values`` has been called."""

    def __init__(self, target: Any) -> None:
        self.target = target
        self.nbytes = target.nbytes if isinstance(target, np.ndarray) else memoryview(target).nbytes
        self.values: Array | None = None

    def copy_values(self) -> None:
        self.values = self.target.copy() if isinstance(self.target, np.ndarray) else self.target[:]

    def has_changed(self) -> bool:
        return self.values is not None and _bytes_of(self.values) != _bytes_of(self.target)

    def equals(self, other: "ArrayData") -> bool:
        if self.values is None or other.values is None:
            return self.target is other.target
        return _bytes_of(self.values) == _bytes_of(other.values)

    def restore(self) -> None:
        if self.has_changed():
            self.target[... if isinstance(self.target, np.ndarray) else slice(None)] = self.values


def _bytes_of(values: Array) -> bytes:
    return values.tobytes() if isinstance(values, np.ndarray) else bytes(values)


class GeneratorState:
    """Where a random generator of Python's, NumPy's or torch's stands."""

    def __init__(self, generator: Any) -> None:
        self.generator = generator.bit_generator if isinstance(generator, np.random.Generator) else generator
        self._saved = self._read()

    def _read(self) -> Any:
        if isinstance(self.generator, np.random.BitGenerator):
            return self.generator.state
        if isinstance(self.generator, torch.Generator):
            return self.generator.get_state()
        if self.generator is np.random or isinstance(self.generator, np.random.RandomState):
            return self.generator.get_state(legacy=False)
        return self.generator.getstate()

    def has_changed(self) -> bool:
        now = self._read()
        if isinstance(now, tuple):
            return bool(now != self._saved)
        return not all(map(np.array_equal, dispatch.leaves(now), dispatch.leaves(self._saved)))

    def restore(self) -> None:
        if isinstance(self.generator, np.random.BitGenerator):
            self.generator.state = self._saved
        elif isinstance(self._saved, tuple):
            self.generator.setstate(self._saved)
        else:
            self.generator.set_state(self._saved)
