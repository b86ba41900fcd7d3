"""``ctc_loss`` with its lengths in the graph. torch's own reads them in C++, where they would become constants."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainexport._torch import fakes
from trainexport.capture.mends.distributions import require
from trainexport.capture.mends.packing import number_in
from trainexport.execution.custom_ops import ops

_REDUCTIONS = ("none", "mean", "sum")  # ATen numbers them in this order


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, blank: int, zero_infinity: bool, *operands: Tensor) -> Tensor:
        losses, table = ops.ctc_loss(*operands, blank)
        ctx.options = blank, zero_infinity
        ctx.save_for_backward(*operands, losses, table)
        return losses.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, ops.ctc_loss_backward(grad, *ctx.saved_tensors, *ctx.options), None, None, None


def _as_lengths(lengths: Tensor | Sequence[int] | int, rows: int) -> Tensor:
    if not isinstance(lengths, Tensor):
        listed = lengths if isinstance(lengths, Sequence) else [lengths]
        lengths = torch.stack([each if isinstance(each, Tensor) else torch.full((), each) for each in listed])
    found = lengths.reshape(-1).long()
    fakes.assume(found.shape[0] == rows)
    return found


def _one_row_each(targets: Tensor, lengths: Tensor) -> Tensor:
    """Targets that follow one another in a vector, padded with anything."""
    require(
        (lengths >= 0) & (lengths.sum() == targets.shape[0]),
        "the target_lengths of ctc_loss must add up to the number of targets",
    )
    longest = number_in(lengths.max().clamp(max=targets.shape[0]).clamp(min=1))
    places = (lengths.cumsum(0) - lengths).unsqueeze(1) + torch.arange(longest)
    return F.pad(targets, (0, 1))[places.clamp(0, targets.shape[0])]


def ctc_loss(
    log_probs: Tensor, targets: Tensor, input_lengths: Tensor | Sequence[int], target_lengths: Tensor | Sequence[int],
    blank: int = 0, reduction: str | int = "mean", zero_infinity: bool = False,
) -> Tensor:  # fmt: skip
    """A bad length or label raises a guard, and the kernel gets a harmless one in its place."""
    is_batched = log_probs.dim() == 3
    log_probs = log_probs if is_batched else log_probs.unsqueeze(1)
    if torch.is_autocast_enabled("cpu"):
        log_probs = log_probs.to(torch.promote_types(log_probs.dtype, torch.float32))
    steps, rows, classes = log_probs.shape
    input_lengths, target_lengths = _as_lengths(input_lengths, rows), _as_lengths(target_lengths, rows)
    targets = _one_row_each(targets.long(), target_lengths) if targets.dim() == 1 else targets.long()
    fakes.assume(targets.shape[0] == rows)
    labels = targets.shape[1]
    require(
        (input_lengths >= 0) & (input_lengths <= steps),
        "the input_lengths of ctc_loss must be from 0 to the input's length",
    )
    require(
        (target_lengths >= 0) & (target_lengths <= labels),
        "the target_lengths of ctc_loss must be from 0 to the targets' length",
    )
    targets = torch.where(torch.arange(labels) < target_lengths.unsqueeze(1), targets, blank)
    require((targets >= 0) & (targets < classes), "the targets of ctc_loss must be classes of its input")
    safe = targets.clamp(0, classes - 1), input_lengths.clamp(0, steps), target_lengths.clamp(0, labels)
    losses = _Losses.apply(blank, zero_infinity, log_probs, *safe)
    if zero_infinity:
        losses = torch.where(losses == torch.inf, 0.0, losses)
    match reduction if isinstance(reduction, str) else _REDUCTIONS[reduction]:
        case "mean":
            return (losses / target_lengths.clamp(min=1)).mean()
        case "sum":
            return losses.sum()
    return losses if is_batched else losses.squeeze(0)


STAND_INS: dict[Callable, Callable] = dict.fromkeys(
    (F.ctc_loss, torch.ctc_loss, torch.ops.aten.ctc_loss.Tensor, torch.ops.aten.ctc_loss.IntList), ctc_loss
)
