"""What several update functions share.

Their source is copied into an artifact's ``graphs/*.py`` under these names, where they are private.
"""

import torch
from torch import Tensor


def _coefficients(param: Tensor, *scalars: Tensor) -> tuple[Tensor, ...]:
    """float64 scalars in the update's precision. Stacking them keeps a compiler from redoing them per element."""
    dtype = torch.promote_types(param.dtype, torch.float32) if param.dim() else param.dtype
    return torch.stack(scalars).to(dtype).unbind()


def _descent(param: Tensor, grad: Tensor, weight_decay: float, maximize: bool) -> Tensor:
    grad = -grad if maximize else grad
    return grad + weight_decay * param if weight_decay else grad


def _towards(average: Tensor, sample: Tensor, weight: Tensor | float) -> Tensor:
    return average + (sample - average) * weight


def _present(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]
