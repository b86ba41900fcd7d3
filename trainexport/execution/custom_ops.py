"""The ``trainexport.*`` operators as torch operators, so that a trace records each as one node."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainexport._torch import library
from trainexport.ops import describe
from trainexport.ops.definitions import DEFINITIONS, OPTIMIZERS


def _drawn(dtype: torch.dtype) -> Callable[..., Tensor]:
    return lambda key, site, size, p=None: key.new_empty(size, dtype=dtype)


def _updated(op: str) -> Callable[..., list[Tensor]]:
    def shapes(*args: object) -> list[Tensor]:
        given = zip(describe(op).parameters, args, strict=True)
        updated = [value for name, value in given if name == "param" or name in OPTIMIZERS[op].slots]
        return [torch.empty_like(value) for value in updated if isinstance(value, Tensor)]

    return shapes


def _recurrent(
    input: Tensor, state: list[Tensor], weights: list[Tensor], _: object, kind: str, *rest: object
) -> object:
    steps, rows, _ = input.shape
    gates = 4 * state[0].shape[1] if kind == "gru" else weights[0].shape[0]
    over_time = [input.new_empty(steps, rows, width) for width in (state[0].shape[1], gates)]
    saved_states = [input.new_empty(steps, *each.shape) for each in state]
    return [over_time[0], *(each.new_empty(each.shape) for each in state), over_time[1], *saved_states]


def _recurrent_backward(grads: object, input: Tensor, state: list[Tensor], weights: list[Tensor], *rest: Any) -> object:
    operands = zip([input, *state, *weights], rest[-1], strict=True)
    return [each.new_empty(each.shape) for each, is_wanted in operands if is_wanted]


def _ctc_loss(log_probs: Tensor, targets: Tensor, *rest: object) -> object:
    steps, rows, _ = log_probs.shape
    return log_probs.new_empty(rows), log_probs.new_empty(rows, steps, 2 * targets.shape[1] + 1)


def _unpack(codes: Tensor, scales: object, minimums: object, bits: int, columns: int, dtype: torch.dtype) -> Tensor:
    return codes.new_empty(*codes.shape[:-1], columns, dtype=dtype)


# Shapes alone, where running the definition on fake tensors would be slow or would constrain a size.
_SHAPES: dict[str, Callable[..., object]] = {
    "trainexport.uniform": _drawn(torch.float32),
    "trainexport.bernoulli": _drawn(torch.bool),
    "trainexport.recurrent": _recurrent,
    "trainexport.recurrent_backward": _recurrent_backward,
    "trainexport.ctc_loss": _ctc_loss,
    "trainexport.ctc_loss_backward": lambda grad, log_probs, *rest: log_probs.new_empty(log_probs.shape),
    "trainexport.grouped_product": lambda ends, rows, matrices: rows.new_empty(rows.shape[0], matrices.shape[2]),
    "trainexport.grouped_outer_product": lambda ends, a, b: a.new_empty(ends.shape[0], a.shape[1], b.shape[1]),
    "trainexport.unpack": _unpack,
}
_SHAPES |= {op: _updated(op) for op in OPTIMIZERS}

for _op, _function in DEFINITIONS.items():
    library.define(_op, _function, _SHAPES.get(_op, _function))

ops: Any = torch.ops.trainexport
