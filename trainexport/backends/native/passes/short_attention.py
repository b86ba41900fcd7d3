"""Pass, for the native path on the CPU: attention over a short sequence keeps its weights for the backward pass.

The fused kernel computes them again, one small product at a time. That saves little memory while they are few.
"""

import torch
from msgspec.structs import replace
from torch import Tensor

from trainexport.execution import operators
from trainexport.ir import edit
from trainexport.ir.graph import Graph, Node

_MAX_KEYS = 128
Kept = tuple[Tensor, ...]


def short_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float
) -> tuple[Tensor, Kept]:
    """A row that is masked throughout gives zeros."""
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    scores = query @ key.mT * scale
    if is_causal:
        rows, columns = map(torch.arange, scores.shape[2:])
        scores = scores.masked_fill(columns > rows.unsqueeze(1), float("-inf"))
    scores = scores if mask is None else scores + mask
    top = scores.amax(3, keepdim=True)
    weights = (scores - top.masked_fill(top == float("-inf"), 0.0)).exp()
    weights = weights / weights.sum(3, keepdim=True).clamp(min=1.0)
    return weights @ value, (query, key, value, weights)


def short_attention_backward(grad: Tensor, logsumexp: Kept, scale: float) -> tuple[Tensor, ...]:
    (query, key, value, weights), grad = logsumexp, grad.contiguous()
    along = grad @ value.mT
    scores = weights * (along - (along * weights).sum(3, keepdim=True)) * scale
    return scores @ key, scores.mT @ query, weights.mT @ grad


_FORWARD, _BACKWARD = operators.kernel(short_attention), operators.kernel(short_attention_backward)


def keep_short_attention(graph: Graph) -> Graph:
    values = graph.values()

    def rule(node: Node) -> list[Node] | None:
        if node.op not in ("trainexport.attention", "trainexport.attention_backward"):
            return None
        query, key = values[node.ref("query")], values[node.ref("key")]
        short = isinstance(key.dims[2], int) and 0 < key.dims[2] <= _MAX_KEYS
        if not short or query.dtype != "float32" or query.dims[:2] != key.dims[:2]:
            return None
        if node.op == "trainexport.attention":
            return [replace(node, op=_FORWARD)]
        return [replace(node, op=_BACKWARD, args={name: node.args[name] for name in ("grad", "logsumexp", "scale")})]

    return edit.rewrite(graph, rule)
