"""Pass: run attention with the device's fused kernel, where it has one for the operands."""

import torch
from msgspec.structs import replace
from torch import Tensor

from trainexport._torch import running
from trainexport.execution import operators
from trainexport.ir import edit
from trainexport.ir.graph import Graph, Node

_CUDA_WIDTH_MULTIPLE = {"float32": 4, "float16": 8, "bfloat16": 8}
_CUDA_MASK_ALIGNMENT = 16


def _rows(tensor: Tensor) -> Tensor:
    """The CPU kernel reads each row as one run of memory, and does not check that it is."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def cpu_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float
) -> tuple[Tensor, ...]:
    operands = map(_rows, (query, key, value))
    return tuple(running.cpu_attention(*operands, 0.0, is_causal, attn_mask=mask, scale=scale))


def cpu_attention_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, logsumexp: Tensor,
    mask: Tensor | None, is_causal: bool, scale: float,
) -> tuple[Tensor, ...]:  # fmt: skip
    operands = map(_rows, (grad, query, key, value, output))
    backward = running.cpu_attention_backward
    return tuple(backward(*operands, logsumexp, 0.0, is_causal, attn_mask=mask, scale=scale))


def _cuda_operands(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> tuple[Tensor | None, ...]:
    """What the memory-efficient kernel wants: equal head counts, aligned rows, and a full-size mask."""
    if (groups := query.shape[1] // key.shape[1]) != 1:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    if mask is not None:
        columns = key.shape[2]
        mask = mask.to(query.dtype).expand(*mask.shape[:-1], columns)
        padded = torch.nn.functional.pad(mask, (0, _CUDA_MASK_ALIGNMENT - columns % _CUDA_MASK_ALIGNMENT))
        mask = padded.contiguous().narrow(-1, 0, columns).expand(*query.shape[:3], columns)
    return *map(_length_major, (query, key, value)), mask


def _length_major(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def cuda_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float
) -> tuple[Tensor, ...]:
    operands = _cuda_operands(query, key, value, mask)
    return tuple(running.cuda_attention(*operands, True, 0.0, is_causal, scale=scale)[:2])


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


_KERNELS = {
    ("cpu", "trainexport.attention"): operators.kernel(cpu_attention),
    ("cpu", "trainexport.attention_backward"): operators.kernel(cpu_attention_backward),
    ("cuda", "trainexport.attention"): operators.kernel(cuda_attention),
    ("cuda", "trainexport.attention_backward"): operators.kernel(cuda_attention_backward),
}


def bind_attention(graph: Graph, device: torch.device) -> Graph:
    values = graph.values()

    def rule(node: Node) -> list[Node] | None:
        if (device.type, node.op) not in _KERNELS:
            return None
        query = values[node.ref("query")]
        multiple, width = _CUDA_WIDTH_MULTIPLE.get(query.dtype), query.dims[-1]
        if device.type == "cuda" and (multiple is None or not isinstance(width, int) or width % multiple):
            return None
        return [replace(node, op=_KERNELS[device.type, node.op])]

    return edit.rewrite(graph, rule)
