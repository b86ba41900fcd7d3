"""Tensors where ONNX Runtime can reach them."""

from collections.abc import Sequence

import numpy as np
import onnxruntime as ort

from trainexport.artifact.tensors import numpy_dtype

Device = tuple[str, int]
CPU: Device = ("cpu", 0)
_ALIGNMENT = 64
_BFLOAT16 = 16  # in ONNX's list of types


def aligned(shape: Sequence[int], dtype: str) -> np.ndarray:
    """Zeros that start at an address that the runtime's kernels like."""
    size = int(np.prod(shape)) * numpy_dtype(dtype).itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def as_reals(array: np.ndarray) -> np.ndarray:
    """A model takes a complex tensor as a real one with a last axis of 2. This is a view."""
    return array[..., np.newaxis].view(array.real.dtype) if array.dtype.kind == "c" else array


def as_declared(array: np.ndarray, dtype: str) -> np.ndarray:
    return array.view(dtype)[..., 0] if dtype.startswith("complex") else array


def as_value(array: np.ndarray) -> ort.OrtValue:
    """The array's own memory."""
    if array.dtype.name == "bfloat16":
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _BFLOAT16)
    return ort.OrtValue.ortvalue_from_numpy(as_reals(array))


class Buffer:
    """One tensor where the runtime can reach it. On the CPU it is the given array's own memory."""

    def __init__(self, array: np.ndarray, device: Device) -> None:
        self._array = array if device[0] == "cpu" else None
        self._shape, self._dtype = array.shape, array.dtype.name
        if self._array is None:
            self.value = ort.OrtValue.ortvalue_from_numpy(as_reals(array), *device)
        else:
            self.value = as_value(array)

    def view(self) -> np.ndarray:
        return as_declared(self.value.numpy(), self._dtype) if self._array is None else self._array

    def write(self, value: np.ndarray | float) -> None:
        if self._array is None:
            self.value.update_inplace(as_reals(np.array(np.broadcast_to(value, self._shape), self._dtype, order="C")))
        else:
            self._array[...] = value
