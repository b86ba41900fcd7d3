"""Scalars on their way between the host and a GPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainexport.backends.fx.passes import host_scalars
from trainexport.execution.operators import implements


@implements(host_scalars.HOST_FULL)
def host_full(size: Sequence[int], fill_value: float, dtype: torch.dtype | None = None) -> Tensor:
    return torch.full(size, fill_value, dtype=dtype, device="cpu")


@implements(host_scalars.TO_DEVICE)
def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """The host does not wait: CUDA takes its own copy of memory that is not pinned."""
    return tensor.to(device, non_blocking=True, copy=True)


@implements(host_scalars.TO_HOST)
def to_host(scalars: Sequence[Tensor]) -> Sequence[Tensor] | Tensor:
    """They travel as bytes, so that joining any dtypes takes one launch."""
    if len(scalars) == 1:
        return scalars[0].to("cpu", copy=True)
    fetched = torch.cat([each.reshape(1).view(torch.uint8) for each in scalars]).to("cpu")
    parts = fetched.split([each.element_size() for each in scalars])
    return [part.clone().view(each.dtype).reshape(()) for part, each in zip(parts, scalars, strict=True)]
