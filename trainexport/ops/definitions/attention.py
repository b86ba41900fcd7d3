"""Scaled dot-product attention over ``[batch, heads, length, width]``, with an additive mask.

The second result is for the backward operator alone. A backend that replaces both operators may keep
something else in it. Keys and values may have fewer heads than queries.
"""

import torch
from torch import Tensor


def _spread(tensor: Tensor, query: Tensor) -> Tensor:
    """Keys or values in the precision of the scores, with one head for each of the query's."""
    batch, heads, length, width = tensor.shape
    tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    if heads == query.shape[1]:
        return tensor
    return tensor.unsqueeze(2).expand(-1, -1, query.shape[1] // heads, -1, -1).reshape(batch, -1, length, width)


def _scores(query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float) -> Tensor:
    scores = (_spread(query, query) @ _spread(key, query).transpose(2, 3)) * scale
    if is_causal:
        rows, columns = (torch.arange(length, device=query.device) for length in scores.shape[2:])
        scores = scores.masked_fill(columns > rows.unsqueeze(1), float("-inf"))
    return scores if mask is None else scores + mask


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """The attended values, and each row's log-sum-exp. A row that is masked throughout gives zeros."""
    scores = _scores(query, key, mask, is_causal, scale)
    top = scores.amax(3, keepdim=True)
    top = top.masked_fill(top == float("-inf"), 0.0)
    weights = (scores - top).exp()
    total = weights.sum(3, keepdim=True).clamp(min=1.0)
    return ((weights @ _spread(value, query)) / total).to(query.dtype), (top + total.log()).squeeze(3)


def attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the query, key and value."""
    weights = (_scores(query, key, mask, is_causal, scale) - logsumexp.unsqueeze(3)).exp()
    grad = grad.to(weights.dtype)
    centred = grad @ _spread(value, query).transpose(2, 3) - (grad * output).sum(3, keepdim=True)
    grad_scores = weights * centred * scale
    grad_query = grad_scores @ _spread(key, query)
    grad_key = grad_scores.transpose(2, 3) @ _spread(query, query)
    grad_value = weights.transpose(2, 3) @ grad
    if key.shape[1] != query.shape[1]:
        grad_key = grad_key.unflatten(1, (key.shape[1], -1)).sum(2)
        grad_value = grad_value.unflatten(1, (key.shape[1], -1)).sum(2)
    return grad_query.to(query.dtype), grad_key.to(key.dtype), grad_value.to(value.dtype)
