"""The gradient of mean cross-entropy over ``[rows, classes]``, with respect to the logits."""

import torch
from torch import Tensor


def cross_entropy_backward(
    grad: Tensor, log_probabilities: Tensor, target: Tensor, ignore_index: int, total_weight: Tensor
) -> Tensor:
    """``total_weight`` is the number of rows that are not ignored."""
    share = (grad / total_weight).expand(target.shape).masked_fill(target == ignore_index, 0.0).unsqueeze(1)
    classes = torch.arange(log_probabilities.shape[1], dtype=torch.int32, device=target.device)
    hit = classes == target.to(torch.int32).unsqueeze(1)
    return (log_probabilities.exp() - hit.to(log_probabilities.dtype)) * share
