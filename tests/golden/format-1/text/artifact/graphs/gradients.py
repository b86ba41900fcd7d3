"""The `gradients` graph of a trainexport artifact. It needs torch and safetensors alone.

    state = initial_state()
    outputs, changed = gradients(state, ...)
    state.update(changed)

`outputs` is keyed by role and then by name, as in outputs["loss"]["loss"]. A fault other than 0 means that an
index was out of range, and that no state has changed. Nothing here checks dtypes or shapes.
"""

from math import ceil, floor, log2, pow, sqrt
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from torch import Tensor

aten = torch.ops.aten


@torch.no_grad()
def gradients(
    state,
    x,  # x: int64[batch, 5]
    y,  # y: int64[batch, 5]
    device="cpu",
):
    table_weight = state['table.weight']  # float32[256, 4]
    norm_weight = state['norm.weight']  # float32[4]
    norm_bias = state['norm.bias']  # float32[4]
    batch = x.shape[0]

    # forward: table
    table_guard_index, table_guard_index_passed = trainexport.guard_index(index=x, low=0, high=256)  # int64[batch, 5], bool[]
    table_embedding = aten.embedding.default(table_weight, table_guard_index)  # float32[batch, 5, 4]

    # forward: norm
    norm_layer_norm, norm_layer_norm_mean, norm_layer_norm_rstd = aten.native_layer_norm.default(table_embedding, [4], norm_weight, norm_bias, 1e-05)  # float32[batch, 5, 4], float32[batch, 5, 1], float32[batch, 5, 1]

    # forward
    unsqueeze = aten.unsqueeze.default(norm_layer_norm, 1)  # float32[batch, 1, 5, 4]
    attention, attention_logsumexp = trainexport.attention(query=unsqueeze, key=unsqueeze, value=unsqueeze, mask=None, is_causal=True, scale=0.5)  # float32[batch, 1, 5, 4], float32[batch, 1, 5]
    gelu = aten.gelu.default(attention)  # float32[batch, 1, 5, 4]
    t = aten.t.default(table_weight)  # float32[4, 256]
    reshape = aten.reshape.default(gelu, [5 * batch, 4])  # float32[5 * batch, 4]
    mm = aten.mm.default(reshape, t)  # float32[5 * batch, 256]
    reshape_1 = aten.reshape.default(y, [5 * batch])  # int64[5 * batch]
    log_softmax = aten._log_softmax.default(mm, 1, False)  # float32[5 * batch, 256]
    guard_index, guard_index_passed = trainexport.guard_index(index=reshape_1, low=0, high=256, ignore=-100)  # int64[5 * batch], bool[]
    loss, nll_loss_forward_total_weight = aten.nll_loss_forward.default(log_softmax, guard_index, None, 1, -100)  # float32[], float32[]

    # backward
    backward_full = aten.full.default([], 1, dtype=torch.float32, device=device)  # float32[]
    cross_entropy_backward = trainexport.cross_entropy_backward(grad=backward_full, log_probabilities=log_softmax, target=guard_index, ignore_index=-100, total_weight=nll_loss_forward_total_weight)  # float32[5 * batch, 256]
    backward_t = aten.t.default(cross_entropy_backward)  # float32[256, 5 * batch]
    backward_mm = aten.mm.default(backward_t, reshape)  # float32[256, 4]
    backward_mm_1 = aten.mm.default(cross_entropy_backward, table_weight)  # float32[5 * batch, 4]
    backward_reshape = aten.reshape.default(backward_mm_1, [batch, 1, 5, 4])  # float32[batch, 1, 5, 4]
    gelu_backward = aten.gelu_backward.default(backward_reshape, attention)  # float32[batch, 1, 5, 4]
    attention_backward, attention_backward_1, attention_backward_2 = trainexport.attention_backward(grad=gelu_backward, query=unsqueeze, key=unsqueeze, value=unsqueeze, output=attention, logsumexp=attention_logsumexp, mask=None, is_causal=True, scale=0.5)  # float32[batch, 1, 5, 4], float32[batch, 1, 5, 4], float32[batch, 1, 5, 4]
    backward_add = aten.add.Tensor(attention_backward, attention_backward_1)  # float32[batch, 1, 5, 4]
    backward_add_1 = aten.add.Tensor(backward_add, attention_backward_2)  # float32[batch, 1, 5, 4]
    backward_reshape_1 = aten.reshape.default(backward_add_1, [batch, 5, 4])  # float32[batch, 5, 4]

    # backward: norm
    norm_layer_norm_backward, norm_weight_grad, norm_bias_grad = aten.native_layer_norm_backward.default(backward_reshape_1, table_embedding, [4], norm_layer_norm_mean, norm_layer_norm_rstd, norm_weight, norm_bias, [True, True, True])  # float32[batch, 5, 4], float32[4], float32[4]

    # backward: table
    table_embedding_dense_backward = aten.embedding_dense_backward.default(norm_layer_norm_backward, table_guard_index, 256, -1, False)  # float32[256, 4]
    table_weight_grad = aten.add.Tensor(backward_mm, table_embedding_dense_backward)  # float32[256, 4]

    # forward
    fault = trainexport.first_fault(passed=[table_guard_index_passed, guard_index_passed])  # int64[]

    return {
        'loss': {
            'loss': loss,
        },
        'gradient': {
            'table.weight': table_weight_grad,
            'norm.weight': norm_weight_grad,
            'norm.bias': norm_bias_grad,
        },
        'fault': {
            'fault': fault,
        },
    }, {
    }


def initial_state(device="cpu"):
    stored = load_file(Path(__file__).parent.parent / "weights.safetensors")
    zeros = {key: torch.zeros(shape, dtype=dtype) for key, (dtype, shape) in ZEROS.items()}
    return {key: tensor.to(device, copy=True) for key, tensor in (stored | zeros).items()}


ZEROS = {
    'random/seed': (torch.int64, ()),
    'random/counter': (torch.int64, ()),
    'optimizer/updates': (torch.int64, ()),
    'optimizer/momentum_buffer/table.weight': (torch.float32, (256, 4)),
    'optimizer/momentum_buffer/norm.weight': (torch.float32, (4,)),
    'optimizer/momentum_buffer/norm.bias': (torch.float32, (4,)),
}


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


def cross_entropy_backward(
    grad: Tensor, log_probabilities: Tensor, target: Tensor, ignore_index: int, total_weight: Tensor
) -> Tensor:
    """``total_weight`` is the number of rows that are not ignored."""
    share = (grad / total_weight).expand(target.shape).masked_fill(target == ignore_index, 0.0).unsqueeze(1)
    classes = torch.arange(log_probabilities.shape[1], dtype=torch.int32, device=target.device)
    hit = classes == target.to(torch.int32).unsqueeze(1)
    return (log_probabilities.exp() - hit.to(log_probabilities.dtype)) * share


def first_fault(passed: list[Tensor]) -> Tensor:
    """The number of the first guard that did not pass, counting from 1, or 0 if all did."""
    fault = (~passed[-1]).to(torch.int64) * len(passed)
    for number in range(len(passed) - 1, 0, -1):
        fault = fault.masked_fill(~passed[number - 1], number)
    return fault


def guard_index(index: Tensor, low: int, high: int, ignore: int | None = None) -> tuple[Tensor, Tensor]:
    """The index with 0 in place of entries outside ``[low, high)``, and whether it had none."""
    valid = (index >= low) & (index < high)
    if ignore is not None:
        valid = valid | (index == ignore)
    return index * valid.to(index.dtype), valid.all()


trainexport = SimpleNamespace(attention=attention, attention_backward=attention_backward, cross_entropy_backward=cross_entropy_backward, first_fault=first_fault, guard_index=guard_index)
