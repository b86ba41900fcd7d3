"""Between the check's NumPy arrays and torch's tensors."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from trainexport.artifact.tensors import numpy_dtype

Key = TypeVar("Key")


def as_array(tensor: Tensor) -> np.ndarray:
    """It shares a CPU tensor's memory. An embedding's sparse gradient becomes dense, as it is in a graph."""
    if tensor.is_sparse:
        return as_array(tensor.to_dense())
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy(force=True).view(numpy_dtype("bfloat16"))
    return tensor.numpy(force=True)


def as_tensor(array: np.ndarray) -> Tensor:
    """It shares the array's memory, so it must not be written to."""
    if array.dtype.name == "bfloat16":
        return as_tensor(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array if array.flags.writeable else array.copy())


def as_arrays(tensors: Mapping[Key, Tensor]) -> dict[Key, np.ndarray]:
    return {key: as_array(tensor) for key, tensor in tensors.items()}
