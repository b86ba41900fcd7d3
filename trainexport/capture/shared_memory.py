"""Tensors that share memory without being one tensor. An artifact stores each apart, which would untie them."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from types import SimpleNamespace

import numpy as np
from torch import Tensor

from trainexport.capture.model import Model
from trainexport.capture.traced import Traced
from trainexport.errors import BuildError


def _addresses(tensor: Tensor) -> np.ndarray:
    """An array at the tensor's addresses. Nothing reads it, so those may be a GPU's."""
    size = tensor.element_size()
    strides = tuple(stride * size for stride in tensor.stride())
    layout = {"shape": tuple(tensor.shape), "strides": strides, "typestr": f"|V{size}"}
    return np.asarray(SimpleNamespace(__array_interface__={"version": 3, "data": (tensor.data_ptr(), True), **layout}))


def require_apart(tensors: Mapping[str, Tensor], changing: Collection[str]) -> None:
    """Refuse if one of the ``changing`` tensors overlaps another. ``tensors`` are by what a message calls them."""
    by_storage = defaultdict(list)
    for name, tensor in tensors.items():
        if tensor.numel():
            by_storage[tensor.device, tensor.untyped_storage().data_ptr()].append((name, _addresses(tensor)))
    for together in by_storage.values():
        for (name, first), (other, second) in itertools.combinations(together, 2):
            if (name in changing or other in changing) and np.shares_memory(first, second):
                raise BuildError(
                    f"{name} and {other} share memory, so training changes both, and an artifact would hold them "
                    "apart. To tie them, keep one tensor and take the view of it in forward (self.weight.t(), say). "
                    "If they should only start equal, .clone() one."
                )


def require_own_memory(traced: Traced, model: Model, initial: Mapping[str, Tensor], outside: Iterable[Tensor]) -> None:
    """Refuse if a tensor that training changes overlaps another of the model's, or one from ``outside`` the model.

    ``initial`` has the model's tensors as the user holds them. Plain attributes that the graph neither reads nor
    writes may share what they like.
    """
    changing = {*traced.written, *(port.key for port in traced.graph.outputs if port.role == "gradient")}
    used = changing | {port.key for port in traced.graph.inputs if port.role == "state"}
    tensors = {repr(key): initial[key] for key, held in model.held.items() if key in used or held.kind != "attribute"}
    for number, tensor in enumerate(outside, 1):
        tensors[f"the outside tensor {number} (of shape {list(tensor.shape)}, in a closure or a list, say)"] = tensor
    require_apart(tensors, {repr(key) for key in changing})
