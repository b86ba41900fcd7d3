"""One direction of an LSTM on oneDNN's kernel. The first saved result is that kernel's workspace."""

import torch
from torch import Tensor

from trainexport.backends.fx.passes import bind_lstm
from trainexport.execution.operators import implements

_LSTM = 2  # oneDNN's mode


def _operands(input: Tensor, state: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
    """Without biases, the kernel ignores two tensors in their places."""
    return [each.detach().contiguous() for each in (input, *weights, *weights[: 4 - len(weights)], *state)]


@implements(bind_lstm.ONEDNN_FORWARD)
def onednn_lstm(
    input: Tensor, state: list[Tensor], weights: list[Tensor], lengths: None, kind: str, reverse: bool, trains: bool
) -> list[Tensor]:
    options: tuple[object, ...] = (reverse, [], _LSTM, state[0].shape[1], 1, len(weights) == 4, False, False, trains)
    with torch.set_grad_enabled(trains):  # that is how the kernel learns whether to keep its workspace
        *results, workspace = torch.ops.aten.mkldnn_rnn_layer.default(*_operands(input, state, weights), *options)
    return [*results, workspace, workspace, workspace]


@implements(bind_lstm.ONEDNN_BACKWARD)
def onednn_lstm_backward(
    grads: list[Tensor], input: Tensor, state: list[Tensor], weights: list[Tensor], results: list[Tensor],
    lengths: None, kind: str, reverse: bool, wanted: list[bool],
) -> list[Tensor] | Tensor:  # fmt: skip
    operands = [*_operands(input, state, weights), *results[:3], *(each.contiguous() for each in grads)]
    options: tuple[object, ...] = (
        reverse,
        _LSTM,
        state[0].shape[1],
        1,
        len(weights) == 4,
        True,
        False,
        [],
        False,
        results[3],
    )
    of_input, *of_weights, of_hidden, of_cell = torch.ops.aten.mkldnn_rnn_layer_backward.default(*operands, *options)
    of_weights[3] = of_weights[3].clone()  # the two biases' gradients are one tensor
    gradients = [of_input, of_hidden, of_cell, *of_weights]
    found = [each for each, is_wanted in zip(gradients, wanted, strict=False) if is_wanted]
    return found if len(found) > 1 else found[0]
