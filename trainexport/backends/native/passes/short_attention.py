"""Pass, for the native path on the CPU: attention over a short sequence keeps its weights for the backward pass.

The fused kernel computes them again, one small product at a time. That saves little memory while they are few.
"""

import torch
from msgspec.structs import replace
from torch import Tensor

from trainexport import ops
from trainexport.backends.fx.passes.bind_attention import BACKWARD, FORWARD
from trainexport.execution.operators import implements
from trainexport.ir.builder import Builder, arguments
from trainexport.ir.graph import Graph, Node, Value
from trainexport.ir.matcher import Matcher

SHORT_FORWARD = ops.declare_kernel("short_attention", cost="attention")
SHORT_BACKWARD = ops.declare_kernel("short_attention_backward", cost="attention")
_MAX_KEYS = 128


@implements(SHORT_FORWARD)
def short_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """The output and the weights. A row that is masked throughout gives zeros."""
    scores = query @ key.mT * scale
    if is_causal:
        rows, columns = map(torch.arange, scores.shape[2:])
        scores = scores.masked_fill(columns > rows.unsqueeze(1), float("-inf"))
    scores = scores if mask is None else scores + mask
    top = scores.amax(3, keepdim=True)
    weights = (scores - top.masked_fill(top == float("-inf"), 0.0)).exp()
    weights = weights / weights.sum(3, keepdim=True).clamp(min=1.0)
    return weights @ value, weights


@implements(SHORT_BACKWARD)
def short_attention_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, weights: Tensor, scale: float
) -> tuple[Tensor, ...]:
    grad = grad.contiguous()
    along = grad @ value.mT
    scores = weights * (along - (along * weights).sum(3, keepdim=True)) * scale
    return scores @ key, scores.mT @ query, weights.mT @ grad


def _is_short(match: Matcher, forward: Node) -> bool:
    """Whether the attention suits, and its log-sum-exp serves its own backward pass alone."""
    query, key = match.operand(forward, "query"), match.operand(forward, "key")
    keys, logsumexp = key.dims[2], forward.values()[1].name
    if logsumexp in match.returned or any(node.op != BACKWARD for node in match.users[logsumexp]):
        return False
    return (
        isinstance(keys, int) and 0 < keys <= _MAX_KEYS and query.dtype == "float32" and query.dims[:2] == key.dims[:2]
    )


def keep_short_attention(graph: Graph) -> Graph:
    """Ensures that short attention gives its weights in place of its log-sum-exp, and that its backward reads them."""
    match, build = Matcher(graph), Builder(graph)
    kept: dict[str, dict[str, Value]] = {}  # by the name of the log-sum-exp

    def rule(node: Node) -> list[Node] | None:
        if node.op == BACKWARD and node.ref("logsumexp") in kept:
            operands = {"grad": node.args["grad"], **kept[node.ref("logsumexp")], "scale": node.args["scale"]}
            return [build.instead(SHORT_BACKWARD, operands)]
        if node.op != FORWARD or not _is_short(match, node):
            return None
        given = {name: build.operand(name) for name in ("query", "key", "value")}
        dense = {name: build.value("aten.contiguous.default", {"self": each}, each) for name, each in given.items()}
        output, logsumexp = node.values()
        weights = build.fresh(Value("weights", "float32", (*logsumexp.dims, given["key"].dims[2])))
        kept[logsumexp.name] = dense | {"weights": weights}
        return [replace(node, op=SHORT_FORWARD, args=node.args | arguments(dense), results=(output, weights))]

    return build.rewrite(rule)
