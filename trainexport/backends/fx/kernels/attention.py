"""Attention on each device's fused kernel."""

import torch
from torch import Tensor

from trainexport._torch import running
from trainexport.backends.fx.passes import bind_attention
from trainexport.execution.operators import implements

_CUDA_MASK_ALIGNMENT = 16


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


def _cuda_operands(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> tuple[Tensor | None, ...]:
    """What the memory-efficient kernel wants: equal head counts, aligned rows, and a full-size mask."""
    groups = query.shape[1] // key.shape[1]
    if groups != 1:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    if mask is not None:
        columns = key.shape[2]
        mask = mask.to(query.dtype).expand(*mask.shape[:-1], columns)
        padded = torch.nn.functional.pad(mask, (0, _CUDA_MASK_ALIGNMENT - columns % _CUDA_MASK_ALIGNMENT))
        mask = padded.contiguous().narrow(-1, 0, columns).expand(*query.shape[:3], columns)
    return *map(_length_major, (query, key, value)), mask


def _length_major(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


@implements(bind_attention.CUDA_FORWARD)
def cuda_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float
) -> tuple[Tensor, ...]:
    operands = _cuda_operands(query, key, value, mask)
    return tuple(running.cuda_attention(*operands, True, 0.0, is_causal, scale=scale)[:2])


@implements(bind_attention.CUDA_BACKWARD)
def cuda_attention_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, logsumexp: Tensor,
    mask: Tensor | None, is_causal: bool, scale: float,
) -> tuple[Tensor, ...]:  # fmt: skip
    unused_seed = torch.zeros((), dtype=torch.int64, device=query.device)
    grad_query, grad_key, grad_value, _ = running.cuda_attention_backward(
        _length_major(grad), *_cuda_operands(query, key, value, mask), _length_major(output), logsumexp,
        unused_seed, unused_seed, 0.0, [True, True, True, False], is_causal, scale=scale,
    )  # fmt: skip
    if key.shape[1] != query.shape[1]:
        grad_key, grad_value = (each.unflatten(1, (key.shape[1], -1)).sum(2) for each in (grad_key, grad_value))
    return grad_query, grad_key, grad_value
