"""Attention on CUDA's flash and memory-efficient kernels. The pass chose one that takes the dtype and the width."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from trainexport._torch import cuda_kernels
from trainexport.backends.fx.passes import bind_attention
from trainexport.execution.operators import implements

_MASK_ALIGNMENT = 16  # elements
_ALIGNMENT = 16  # bytes
_SITE_STRIDE = 0x9E3779B97F4A7C15


@implements(bind_attention.ALIGNED_MASK)
def aligned_mask(mask: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    """A copy in which each row starts at an aligned address."""
    padded = mask.to(dtype).expand(*mask.shape[:-1], columns)
    padded = torch.nn.functional.pad(padded, (0, _MASK_ALIGNMENT - columns % _MASK_ALIGNMENT))
    return padded.contiguous().narrow(-1, 0, columns)


def _length_major(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def _aligned(tensor: Tensor) -> Tensor:
    """The kernels take any strides at which each row is one aligned run of memory."""
    *strides, last = tensor.stride()
    steps = _ALIGNMENT // tensor.element_size()
    if last == 1 and all(each % steps == 0 for each in (*strides, tensor.storage_offset())):
        return tensor
    return tensor.transpose(1, 2).clone(memory_format=torch.contiguous_format).transpose(1, 2)


def _operands(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, flash: bool) -> list[Any]:
    """The memory-efficient kernel wants equal head counts, and a full-size mask or None."""
    if flash:
        return [_aligned(each) for each in (query, key, value)]
    if (groups := query.shape[1] // key.shape[1]) != 1:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    full_size = None if mask is None else mask.expand(*query.shape[:3], key.shape[2])
    return [*map(_aligned, (query, key, value)), full_size]


def _seeded(host_key: Tensor | None, site: int, device: torch.device) -> contextlib.AbstractContextManager[None]:
    if host_key is None:
        return contextlib.nullcontext()
    low, high = (word % 2**32 for word in host_key.tolist())
    return cuda_kernels.seeded(device, ((high << 32 | low) + site * _SITE_STRIDE) % 2**64)


@implements(bind_attention.CUDA_FORWARD)
def cuda_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, flash: bool, scale: float,
    dropout: float = 0.0, host_key: Tensor | None = None, site: int = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    """The output, the log-sum-exp, and the two tensors from which the backward kernel draws the same mask."""
    operands = _operands(query, key, value, mask, flash)
    with _seeded(host_key, site, query.device):
        if not flash:
            return tuple(cuda_kernels.efficient_attention(*operands, True, dropout, is_causal, scale=scale))
        output, logsumexp, *_, seed, offset, _ = cuda_kernels.flash_attention(
            *operands, dropout, is_causal, scale=scale
        )
    return output, logsumexp, seed, offset


@implements(bind_attention.CUDA_BACKWARD)
def cuda_attention_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, logsumexp: Tensor, mask: Tensor | None,
    is_causal: bool, flash: bool, scale: float,
    dropout: float = 0.0, seed: Tensor | None = None, offset: Tensor | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    operands = _operands(query, key, value, mask, flash)
    if flash:
        lengths = None, None, query.shape[2], key.shape[2]
        options = dropout, is_causal, seed, offset
        return tuple(
            cuda_kernels.flash_attention_backward(grad, *operands, output, logsumexp, *lengths, *options, scale=scale)
        )
    if seed is None:  # without dropout, it is not read
        seed = offset = query.new_empty((), dtype=torch.int64)
    grad_query, grad_key, grad_value, _ = cuda_kernels.efficient_attention_backward(
        _aligned(grad), *operands, _length_major(output), logsumexp, seed, offset, dropout, [True, True, True, False],
        is_causal, scale=scale,
    )  # fmt: skip
    if key.shape[1] != query.shape[1]:
        grad_key, grad_value = (each.unflatten(1, (key.shape[1], -1)).sum(2) for each in (grad_key, grad_value))
    return grad_query, grad_key, grad_value
