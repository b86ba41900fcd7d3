"""BatchNorm and recurrent layers on cuDNN. Each hands its backward kernel a Python object in a saved tensor's place."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainexport._torch import cuda_kernels
from trainexport.backends.fx.kernels import gpu_constants
from trainexport.backends.fx.passes import bind_cudnn
from trainexport.execution.operators import implements

_MODES = {"relu": 0, "tanh": 1, "lstm": 2, "gru": 3}  # cuDNN's numbers


@implements(bind_cudnn.COPIES)
def copies(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return cuda_kernels.for_each("mul")(tensors, 1)


class _SavedNorm(NamedTuple):
    kernel: int  # the one that torch chose
    input: Tensor
    mean: Tensor
    reserve: Tensor


@implements(bind_cudnn.BATCH_NORM)
def batch_norm(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, running_mean: Tensor, running_var: Tensor,
    training: bool, momentum: float, eps: float,
) -> tuple[object, ...]:  # fmt: skip
    """It updates the two statistics in place. cuDNN's backward kernel wants the input in one of the usual layouts."""
    is_channels_last = input.dim() == 4 and input.is_contiguous(memory_format=torch.channels_last)
    input = input if is_channels_last else input.contiguous()
    options = training, momentum, eps, torch.backends.cudnn.enabled
    output, mean, scale, reserve, kernel = cuda_kernels.batch_norm(
        input, weight, bias, running_mean, running_var, *options
    )
    return output, _SavedNorm(kernel, input, mean, reserve), scale, running_mean, running_var


@implements(bind_cudnn.BATCH_NORM_BACKWARD)
def batch_norm_backward(
    grad_out: Tensor, input: Tensor, weight: Tensor | None, running_mean: Tensor | None, running_var: Tensor | None,
    save_mean: _SavedNorm, save_invstd: Tensor, train: bool, eps: float, output_mask: Sequence[bool],
) -> tuple[Tensor, ...]:  # fmt: skip
    kernel, input, mean, reserve = save_mean
    statistics = running_mean, running_var, mean, save_invstd
    return cuda_kernels.batch_norm_backward(
        kernel, input, grad_out, weight, *statistics, train, eps, output_mask, reserve
    )


class _SavedLayer(NamedTuple):
    operands: tuple[object, ...]  # the first arguments of both of cuDNN's kernels
    output: Tensor
    reserve: Tensor


def _sizes(weights: Sequence[Tensor], kind: str) -> tuple[int, int, int, int]:
    """The mode, the hidden size, the projection's size or 0, and the number of layers."""
    projection, hidden = weights[-1].shape if len(weights) % 2 else (0, weights[1].shape[1])
    return _MODES[kind], hidden, projection, 1


def _or_zeros(tensor: Tensor | None, like: Tensor, *shape: int) -> Tensor:
    return gpu_constants.zeros(shape, like.dtype, like.device) if tensor is None else tensor.reshape(shape).contiguous()


def _as_layers(state: Sequence[Tensor | None], input: Tensor, hidden: int, projection: int) -> list[Tensor | None]:
    """The hidden state and the cell, or None for a layer that has none."""
    first = _or_zeros(state[0], input, 1, input.shape[1], projection or hidden)
    return [first, _or_zeros(state[1], input, 1, input.shape[1], hidden) if len(state) == 2 else None]


def _in_order(sequence: Tensor, reverse: bool) -> Tensor:
    """cuDNN has no layer that goes only backwards."""
    return sequence.flip(0) if reverse else sequence


@implements(bind_cudnn.RECURRENT)
def recurrent(
    input: Tensor, state: list[Tensor | None], weights: list[Tensor], lengths: None, kind: str, reverse: bool,
    trains: bool,
) -> list[object]:  # fmt: skip
    """A state of None is zeros, here and in the backward kernel, as is such a gradient."""
    sizes = _sizes(weights, kind)
    views = [each.contiguous().view(each.shape) for each in weights]  # flattening moves these, and not the state itself
    flat = cuda_kernels.flatten_recurrent_weights(views, len(views), input.shape[2], *sizes, False, False)
    operands = (_in_order(input, reverse), views, len(views), flat, *_as_layers(state, input, *sizes[1:3]))
    output, *last, reserve, _ = cuda_kernels.recurrent(*operands, *sizes, False, 0.0, trains, False, [], None)
    results = [_in_order(output, reverse), *(each.squeeze(0) for each in last[: len(state)])]
    return [*results, *[_SavedLayer(operands, output, reserve)] * len(results)]


@implements(bind_cudnn.RECURRENT_BACKWARD)
def recurrent_backward(
    grads: list[Tensor | None], input: Tensor, state: list[Tensor | None], weights: list[Tensor],
    results: list[_SavedLayer], lengths: None, kind: str, reverse: bool, wanted: list[bool],
) -> list[Tensor] | Tensor:  # fmt: skip
    (operands, output, reserve), sizes = results[-1], _sizes(weights, kind)
    of_output = _or_zeros(None, output, *output.shape) if grads[0] is None else _in_order(grads[0], reverse)
    given = of_output, *_as_layers(grads[1:], input, *sizes[1:3])
    options: tuple[object, ...] = (*sizes, False, 0.0, True, False, [], None)
    needed = [True, True, kind == "lstm", any(wanted[1 + len(state) :])]
    of_input, *of_state, of_weights = cuda_kernels.recurrent_backward(
        *operands, output, *given, *options, reserve, needed
    )
    of_input = _in_order(of_input, reverse and wanted[0])
    gradients = [of_input, *(each.squeeze(0) for each in of_state[: len(state)]), *of_weights]
    found = [each for each, is_wanted in zip(gradients, wanted, strict=False) if is_wanted]
    return found if len(found) > 1 else found[0]
