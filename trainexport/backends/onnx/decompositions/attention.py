"""Attention one head at a time, where the scores of all heads together may be large."""

from collections.abc import Callable, Sequence

from torch import Tensor

from trainexport.backends.onnx import loops
from trainexport.backends.onnx.decompositions.registry import decomposes
from trainexport.ops.definitions import attention as plain

_MANY_SCORES = 1 << 22  # for one row of the batch


def _may_be_large(query: Tensor, key: Tensor) -> bool:
    _, heads, length, _ = query.shape
    if not isinstance(heads, int) or not isinstance(key.shape[1], int) or heads == 1:
        return False
    count = heads * length * key.shape[2]
    return not isinstance(count, int) or count >= _MANY_SCORES


def _for_each_head(
    function: Callable[..., Sequence[Tensor]], tensors: Sequence[Tensor], mask: Tensor | None, *options: object
) -> list[Tensor]:
    """The first tensor has all the heads. Keys and values that have fewer are repeated."""
    heads = tensors[0].shape[1]
    varies = mask is not None and mask.dim() >= 3 and isinstance(mask.shape[-3], int) and mask.shape[-3] == heads

    def heads_first(tensor: Tensor) -> Tensor:
        moved = tensor.transpose(0, 1)
        return moved.unsqueeze(1).expand(-1, heads // len(moved), *moved.shape[1:]).flatten(0, 1)

    def step(carried: loops.Tensors, given: loops.Tensors) -> tuple[loops.Tensors, loops.Tensors]:
        own = [each.unsqueeze(1) for each in given[: len(tensors)]]
        return [], [each.squeeze(1) for each in function(*own, given[-1].unsqueeze(-3) if varies else mask, *options)]

    masks = [mask.movedim(-3, 0)] if mask is not None and varies else []
    return [each.transpose(0, 1) for each in loops.scan(step, [], [*map(heads_first, tensors), *masks])[1]]


@decomposes("attention")
def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float
) -> Sequence[Tensor]:
    if not _may_be_large(query, key):
        return plain.attention(query, key, value, mask, is_causal, scale)
    return _for_each_head(plain.attention, [query, key, value], mask, is_causal, scale)


@decomposes("attention_backward")
def attention_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, logsumexp: Tensor, mask: Tensor | None,
    is_causal: bool, scale: float,
) -> Sequence[Tensor]:  # fmt: skip
    if not _may_be_large(query, key):
        return plain.attention_backward(grad, query, key, value, output, logsumexp, mask, is_causal, scale)
    operands = [grad, query, key, value, output, logsumexp]
    grad_query, *shared = _for_each_head(plain.attention_backward, operands, mask, is_causal, scale)
    if key.shape[1] != query.shape[1]:
        shared = [each.unflatten(1, (key.shape[1], -1)).sum(2) for each in shared]
    return grad_query, *shared
