"""Copies of a tensor in another layout, or on the host."""

from collections.abc import Sequence

import torch

from trainexport.backends.fx.passes import channels_last, host_reads
from trainexport.execution.operators import implements


@implements(channels_last.CHANNELS_INNERMOST)
def channels_innermost(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


@implements(channels_last.IN_LAYOUT_OF)
def in_layout_of(tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """BatchNorm's backward leaves its fast path if its operands' layouts differ."""
    return channels_innermost(tensor) if other.stride(1) == 1 else tensor


@implements(host_reads.TO_HOST)
def to_host(scalars: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...] | torch.Tensor:
    fetched = torch.stack([scalar.to(torch.float64) for scalar in scalars]).cpu().unbind()
    return fetched if len(scalars) > 1 else fetched[0]
