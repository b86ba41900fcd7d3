"""Connectionist temporal classification, for ``[time, batch, classes]`` and padded targets ``[batch, labels]``.

These are ATen's kernels, but the table that passes between them has a size that does not depend on the data.
"""

import torch
from torch import Tensor


def ctc_loss(
    log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, blank: int
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the forward table: ``[batch, time, 2 * labels + 1]``."""
    losses, table = torch.ops.aten._ctc_loss.Tensor(log_probs, targets, input_lengths, target_lengths, blank)
    return losses, torch.nn.functional.pad(table, (0, 2 * targets.shape[1] + 1 - table.shape[2]), value=float("-inf"))


def ctc_loss_backward(
    grad: Tensor, log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor,
    losses: Tensor, table: Tensor, blank: int, zero_infinity: bool,
) -> Tensor:  # fmt: skip
    """As in torch, the gradient is right once it has passed through the ``log_softmax`` that made ``log_probs``."""
    operands = (grad.contiguous(), log_probs, targets, input_lengths, target_lengths, losses, table.contiguous())
    return torch.ops.aten._ctc_loss_backward.Tensor(*operands, blank, zero_infinity)
