"""Recurrent layers as one operator for each layer and direction, so that the time axis stays dynamic."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainexport._torch import fakes, reading
from trainexport.capture.mends.packing import Packing
from trainexport.execution.custom_ops import ops
from trainexport.ops.definitions.recurrent import recurrent

aten = torch.ops.aten


class _Direction(torch.autograd.Function):
    """The operands are the input, the state and the weights. The results are the output and the last state."""

    @staticmethod
    def forward(ctx: Any, kind: str, reverse: bool, lengths: Tensor | None, *operands: Tensor) -> tuple[Tensor, ...]:
        states = 2 if kind == "lstm" else 1
        results = ops.recurrent(*_parted(operands, kind), lengths, kind, reverse)
        ctx.options, ctx.operands = (kind, reverse), len(operands)
        ctx.save_for_backward(lengths, *operands, *results)
        return tuple(each.clone() for each in results[: 1 + states])  # the caller may write to them

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (kind, reverse), (lengths, *saved) = ctx.options, ctx.saved_tensors
        operands, results, wanted = saved[: ctx.operands], saved[ctx.operands :], list(ctx.needs_input_grad[3:])
        if torch.is_grad_enabled():  # the gradient will be differentiated too, which only the unrolled steps allow
            operands = [each.view_as(each) for each in operands]  # so that none counts what reaches it through another
            again = recurrent(*_parted(operands, kind), lengths, kind, reverse)[: len(grads)]
            sources = [each for each, is_wanted in zip(operands, wanted, strict=True) if is_wanted]
            found = iter(torch.autograd.grad(again, sources, grads, create_graph=True))
        else:
            given = _parted(operands, kind)
            found = iter(ops.recurrent_backward(list(grads), *given, results, lengths, kind, reverse, wanted))
        return None, None, None, *(next(found) if is_wanted else None for is_wanted in wanted)


def _parted(operands: Sequence[Tensor], kind: str) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    first_weight = 3 if kind == "lstm" else 2
    return operands[0], list(operands[1:first_weight]), list(operands[first_weight:])


def _require_fit(tensor: Tensor, states: Sequence[Tensor], weights: Sequence[Tensor], count: int, rows: int) -> None:
    """A module leaves this check out for a packed sequence. ``count`` is that of the layers and directions."""
    widths = (weights[1].shape[1], weights[1].shape[0] // 4)
    for state, width in zip(states, widths, strict=False):
        if state.dim() != 3 or (state.shape[0], state.shape[2]) != (count, width):
            raise RuntimeError(f"Expected a hidden state of size ({count}, batch, {width}), got {list(state.shape)}")
        fakes.assume(state.shape[1] == rows)
    fakes.assume(tensor.shape[-1] == weights[0].shape[1])


def _layer(
    kind: str, tensor: Tensor, lengths: Tensor | None, states: Sequence[Sequence[Tensor]], weights: Sequence[Tensor]
) -> tuple[Tensor, list[Sequence[Tensor]]]:
    """The output, and the last state of each direction. ``states`` has their first ones."""
    count, outputs, finals = len(weights) // len(states), [], []
    for direction, state in enumerate(states):
        operands = [tensor, *state, *weights[direction * count : (direction + 1) * count]]
        output, *final = _Direction.apply(kind, direction == 1, lengths, *operands)
        outputs.append(output)
        finals.append(final)
    return torch.cat(outputs, 2) if len(outputs) > 1 else outputs[0], finals


def _stack(kind: str, usual: Callable[..., tuple[Tensor, ...]], *args: Any) -> tuple[Tensor, ...]:
    """``torch.lstm`` or its like, in either of its two forms. Dropout draws in the layout that eager's has."""
    if reading.is_inside_transform():
        return usual(*args)
    if isinstance(args[3], list | tuple):
        tensor, batch_sizes, hidden, weights, _, layers, dropout, train, bidirectional = args
        first_state = hidden if isinstance(hidden, Tensor) else hidden[0]
        packing, batch_first = Packing.of(tensor, batch_sizes, first_state.shape[-2]), False
    else:
        tensor, hidden, weights, _, layers, dropout, train, bidirectional, batch_first = args
        tensor, packing = tensor.transpose(0, 1) if batch_first else tensor, None
    states, directions = [hidden] if isinstance(hidden, Tensor) else list(hidden), 2 if bidirectional else 1
    _require_fit(tensor, states, weights, layers * directions, packing.rows if packing else tensor.shape[1])
    dtype = weights[0].dtype  # under autocast, the steps keep the weights' precision
    tensor, count, finals = tensor.to(dtype), len(weights) // layers, []
    with torch.autocast("cpu", enabled=False):
        tensor = packing.padded(tensor) if packing else tensor
        for layer in range(layers):
            if layer and dropout and train:
                tensor = (
                    packing.padded(F.dropout(packing.packed(tensor), dropout))
                    if packing
                    else F.dropout(tensor, dropout)
                )
            starts = [[each[layer * directions + n].to(dtype) for each in states] for n in range(directions)]
            own = weights[layer * count : (layer + 1) * count]
            tensor, last = _layer(kind, tensor, packing.lengths if packing else None, starts, own)
            finals += last
        tensor = packing.packed(tensor) if packing else tensor.transpose(0, 1) if batch_first else tensor
        return tensor, *(torch.stack(each) for each in zip(*finals, strict=True))


_KINDS = {"lstm": "lstm", "gru": "gru", "rnn_tanh": "tanh", "rnn_relu": "relu"}
STAND_INS: dict[Callable, Callable] = {
    usual: functools.partial(_stack, kind, usual)
    for name, kind in _KINDS.items()
    for usual in (getattr(torch, name), getattr(aten, name).input, getattr(aten, name).data)
}
