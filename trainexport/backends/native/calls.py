"""The kernels that a compiled library calls back in Python, as operators that it finds by name in torch's dispatcher.

Libraries that have been compiled depend on these names and schemas.
"""

from typing import Any, cast

import torch
from torch import Tensor

from trainexport._torch import library
from trainexport.analysis.loss_head import Gradient
from trainexport.backends.fx.kernels import loss, products
from trainexport.execution import custom_ops  # noqa: F401 (it registers the opaque operators of stored graphs)
from trainexport.ops.definitions.packed import unpack


def _listed(found: tuple[Tensor, ...] | Tensor) -> list[Tensor]:
    return [found] if isinstance(found, Tensor) else list(found)


def _gradients(wanted: str) -> list[Gradient]:
    return cast(list[Gradient], wanted.split())


def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignore_index: int, wanted: str
) -> list[Tensor]:
    return _listed(loss.linear_cross_entropy(hidden, weight, bias, target, ignore_index, _gradients(wanted)))


def packed_cross_entropy(
    hidden: Tensor, codes: Tensor, scales: Tensor | None, minimums: Tensor | None, bits: int, bias: Tensor | None,
    target: Tensor, ignore_index: int, wanted: str,
) -> list[Tensor]:  # fmt: skip
    weight = codes, scales, minimums, bits
    return _listed(loss.packed_cross_entropy(hidden, *weight, bias, target, ignore_index, _gradients(wanted)))


def _loss_shapes(hidden: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
    shapes = {"hidden": hidden.shape, "weight": weight.shape, "transposed": weight.shape[::-1]}
    shapes["bias"] = torch.Size([1, weight.shape[1]])
    return [hidden.new_empty(()), *(hidden.new_empty(shapes[kind]) for kind in rest[-1].split())]


def _product_shape(
    left: Tensor, codes: Tensor, scales: object, minimums: object, bits: int, columns: int, is_transposed: bool,
    bias: object,
) -> Tensor:  # fmt: skip
    return left.new_empty(left.shape[0], codes.shape[0] if is_transposed else columns)


def wait(tensors: list[Tensor]) -> Tensor:
    return tensors[0].new_zeros((), dtype=torch.int64)


def after(tensor: Tensor, signal: Tensor) -> Tensor:
    """An operator may not return its own argument."""
    return tensor.clone(memory_format=torch.contiguous_format)


def unpack_after(
    codes: Tensor, scales: Tensor | None, minimums: Tensor | None, bits: int, columns: int, dtype: str, signal: Tensor
) -> Tensor:
    """Inductor would unpack several weights early, in one loop."""
    return unpack(codes, scales, minimums, bits, columns, getattr(torch, dtype))


library.define("trainexport_calls.linear_cross_entropy", linear_cross_entropy, _loss_shapes)
library.define("trainexport_calls.packed_cross_entropy", packed_cross_entropy, _loss_shapes)
library.define("trainexport_calls.packed_product", products.packed_product, _product_shape)
library.define("trainexport_calls.wait", wait, wait)
library.define("trainexport_calls.after", after, after)
library.define("trainexport_calls.unpack_after", unpack_after, unpack_after)

operators: Any = torch.ops.trainexport_calls
