"""The two kernels of ``torch.amp.GradScaler``, in operators that a graph can hold."""

from collections.abc import Sequence

import torch
from torch import Tensor


def unscale(gradients: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    for gradient in gradients:
        found_inf.masked_fill_(~gradient.isfinite().all(), 1.0)
        gradient.mul_(inverse_scale)


def update_scale(
    scale: Tensor, good_steps: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    """The scale backs off after an overflow, and grows after an interval without one, as long as it stays finite."""
    overflowed, is_due, grown = found_inf != 0, good_steps + 1 == interval, scale * growth
    scale.copy_(torch.where(overflowed, scale * backoff, torch.where(is_due & grown.isfinite(), grown, scale)))
    good_steps.copy_((good_steps + 1).masked_fill(overflowed | is_due, 0))
    return scale
