"""Attention on the CPU's fused kernel."""

from torch import Tensor

from trainexport._torch import running
from trainexport.backends.fx.passes import bind_attention
from trainexport.execution.operators import implements


def _rows(tensor: Tensor) -> Tensor:
    """The CPU kernel reads each row as one run of memory, and does not check that it is."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


@implements(bind_attention.CPU_FORWARD)
def cpu_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float
) -> tuple[Tensor, ...]:
    operands = map(_rows, (query, key, value))
    return tuple(running.cpu_attention(*operands, 0.0, is_causal, attn_mask=mask, scale=scale))


@implements(bind_attention.CPU_BACKWARD)
def cpu_attention_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, logsumexp: Tensor,
    mask: Tensor | None, is_causal: bool, scale: float,
) -> tuple[Tensor, ...]:  # fmt: skip
    operands = map(_rows, (grad, query, key, value, output))
    backward = running.cpu_attention_backward
    return tuple(backward(*operands, logsumexp, 0.0, is_causal, attn_mask=mask, scale=scale))
