"""An artifact's frozen weights as torch's tensors."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from trainexport.artifact.packed import Packed
from trainexport.artifact.tensors import TensorFile
from trainexport.ops.definitions.packed import unpack


def mapped_tensor(file: TensorFile, key: str) -> Tensor:
    """A tensor on the file's own pages. It goes by way of bytes, as torch does not know NumPy's bfloat16."""
    array = file.mapped(key)
    dtype = getattr(torch, array.dtype.name)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    return torch.from_numpy(array.reshape(-1).view(np.uint8)).view(dtype).view(array.shape)


def unpacked_tensor(packed: Packed, parts: Mapping[str, Tensor]) -> Tensor:
    """The parameter's values, from its parts by their names."""
    given = parts["codes"], parts.get("scales"), parts.get("minimums")
    return unpack(*given, packed.bits, packed.columns, getattr(torch, packed.dtype)).view(packed.shape)
