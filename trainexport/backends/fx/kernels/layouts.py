"""Copies of a tensor in another layout."""

import torch

from trainexport.backends.fx.passes import channels_last
from trainexport.execution.operators import implements


@implements(channels_last.CHANNELS_INNERMOST)
def channels_innermost(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


@implements(channels_last.IN_LAYOUT_OF)
def in_layout_of(tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """BatchNorm's backward leaves its fast path if its operands' layouts differ."""
    return channels_innermost(tensor) if other.stride(1) == 1 else tensor
