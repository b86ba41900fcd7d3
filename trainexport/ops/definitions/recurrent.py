"""One direction of one recurrent layer over ``[time, batch, features]``, and its gradients.

``kind`` is "lstm", "gru", "tanh" or "relu". ``weights`` are in torch's order: those for the input and for the hidden
state, then the two biases if there are any, and then an LSTM's projection if it has one. ``state`` is the hidden
state, and for an LSTM also the cell. From its place in ``lengths`` on, a row keeps its state and gives zeros.

The saved results are for the backward operator alone. A backend that replaces both may keep something else in them.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Tensors = Sequence[Tensor]
Step = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]  # what is carried and one slice -> what to carry and emit
Scan = Callable[[Step, Tensors, Tensors, bool], tuple[Tensors, Tensors]]


def _loop(step: Step, carried: Tensors, sequences: Tensors, reverse: bool) -> tuple[Tensors, Tensors]:
    """What is carried after a step for each slice of the sequences, and what the steps emit, in the slices' order."""
    slices, emitted = list(zip(*(each.unbind(0) for each in sequences), strict=True)), []
    for now in reversed(slices) if reverse else slices:
        carried, made = step(carried, now)
        emitted.append(made)
    return carried, [torch.stack(each[::-1] if reverse else each) for each in zip(*emitted, strict=True)]


def _with_lengths(scan: Scan, active: Tensor | None) -> Scan:
    """A scan that leaves what a row carries as it is, at the times when that row is not ``active``."""
    if active is None:
        return scan

    def masked_scan(step: Step, carried: Tensors, sequences: Tensors, reverse: bool) -> tuple[Tensors, Tensors]:
        def masked(before: Tensors, now: Tensors) -> tuple[Tensors, Tensors]:
            after, made = step(before, now[1:])
            return [torch.where(now[0], new, old) for new, old in zip(after, before, strict=True)], made

        return scan(masked, carried, [active, *sequences], reverse)

    return masked_scan


def _active(input: Tensor, lengths: Tensor | None) -> Tensor | None:
    if lengths is None:
        return None
    return (torch.arange(input.shape[0], device=input.device).unsqueeze(1) < lengths).unsqueeze(2)


def _zero_after_end(tensor: Tensor, active: Tensor | None) -> Tensor:
    return tensor if active is None else torch.where(active, tensor, 0.0)


def _forward_step(kind: str, weight: Tensor, gru_bias: Tensor | None, projection: Tensor | None) -> Step:
    """It emits the new hidden state, the gates before their activation, and the old state."""
    across = weight.t()

    def lstm(state: Tensors, now: Tensors) -> tuple[Tensors, Tensors]:
        sums = torch.addmm(now[0], state[0], across)
        keep_new, keep_old, _, show = sums.sigmoid().chunk(4, 1)
        width = show.shape[1]
        cell = torch.addcmul(keep_old * state[1], keep_new, sums.narrow(1, 2 * width, width).tanh())
        hidden = show * cell.tanh()
        hidden = hidden if projection is None else hidden @ projection.t()
        return [hidden, cell], [hidden, sums, *state]

    def gru(state: Tensors, now: Tensors) -> tuple[Tensors, Tensors]:
        width = state[0].shape[1]
        from_hidden = state[0] @ across if gru_bias is None else torch.addmm(gru_bias, state[0], across)
        hidden_gates, hidden_new = from_hidden.split(2 * width, 1)
        input_gates, input_new = now[0].split(2 * width, 1)
        gates = input_gates + hidden_gates
        reset, keep_old = gates.sigmoid().chunk(2, 1)
        new = torch.addcmul(input_new, reset, hidden_new)
        candidate = new.tanh()
        hidden = torch.addcmul(candidate, keep_old, state[0] - candidate)
        return [hidden], [hidden, torch.cat([gates, new, hidden_new], 1), *state]

    def plain(state: Tensors, now: Tensors) -> tuple[Tensors, Tensors]:
        sums = torch.addmm(now[0], state[0], across)
        hidden = sums.tanh() if kind == "tanh" else sums.relu()
        return [hidden], [hidden, sums, *state]

    return {"lstm": lstm, "gru": gru, "tanh": plain, "relu": plain}[kind]


def forward_by(
    scan: Scan, input: Tensor, state: Tensors, weights: Tensors, lengths: Tensor | None, kind: str, reverse: bool
) -> list[Tensor]:
    """``recurrent``, with this way of going through time."""
    active, has_biases = _active(input, lengths), len(weights) >= 4
    bias = None if not has_biases else weights[2] if kind == "gru" else weights[2] + weights[3]
    from_input = torch.nn.functional.linear(input, weights[0], bias)
    step = _forward_step(
        kind, weights[1], weights[3] if has_biases else None, weights[-1] if len(weights) % 2 else None
    )
    final, (output, *saved) = _with_lengths(scan, active)(step, state, [from_input], reverse)
    return [_zero_after_end(output, active), *final, *saved]


def recurrent(
    input: Tensor, state: list[Tensor], weights: list[Tensor], lengths: Tensor | None, kind: str, reverse: bool
) -> list[Tensor]:
    """The output, the last state, and the saved tensors: the gates and the state before each step."""
    return forward_by(_loop, input, state, weights, lengths, kind, reverse)


def _lstm_backward(
    scan: Callable[[Step, Tensors], tuple[Tensors, Tensors]], grad: Tensor, saved: Tensors, weights: Tensors
) -> tuple[Tensors, Tensor, Tensor, Tensors]:
    """The gradients of the first state and of the sums from input and hidden state, and the projection's two factors.

    As in the other kinds, all that does not depend on a later step is computed for all times at once.
    """
    sums, _, old_cell = saved
    keep_new, keep_old, new, show = sums.chunk(4, 2)
    keep_new, keep_old, new, show = keep_new.sigmoid(), keep_old.sigmoid(), new.tanh(), show.sigmoid()
    shown = torch.addcmul(keep_old * old_cell, keep_new, new).tanh()
    aten, projection = torch.ops.aten, weights[-1] if len(weights) % 2 else None
    slopes = [
        aten.sigmoid_backward(new, keep_new),
        aten.sigmoid_backward(old_cell, keep_old),
        aten.tanh_backward(keep_new, new),
        aten.sigmoid_backward(shown, show),
    ]

    def step(later: Tensors, now: Tensors) -> tuple[Tensors, Tensors]:
        of_output, slope, through_cell, kept = now
        of_hidden = later[0] + of_output
        inner = of_hidden if projection is None else of_hidden @ projection
        of_cell = torch.addcmul(later[1], inner, through_cell)
        of_sums = torch.cat([of_cell, of_cell, of_cell, inner], 1) * slope
        return [of_sums @ weights[1], of_cell * kept], [of_sums] if projection is None else [of_sums, of_hidden]

    first, (of_sums, *of_hidden) = scan(step, [grad, torch.cat(slopes, 2), aten.tanh_backward(show, shown), keep_old])
    return first, of_sums, of_sums, [*of_hidden, show * shown] if of_hidden else []


def _gru_backward(
    scan: Callable[[Step, Tensors], tuple[Tensors, Tensors]], grad: Tensor, saved: Tensors, weights: Tensors
) -> tuple[Tensors, Tensor, Tensor, Tensors]:
    reset, keep_old, new, hidden_new = saved[0].chunk(4, 2)
    aten, reset, keep_old, new = torch.ops.aten, reset.sigmoid(), keep_old.sigmoid(), new.tanh()
    of_new = aten.tanh_backward(1 - keep_old, new)
    of_gates = [aten.sigmoid_backward(of_new * hidden_new, reset), aten.sigmoid_backward(saved[1] - new, keep_old)]

    def step(later: Tensors, now: Tensors) -> tuple[Tensors, Tensors]:
        of_output, slope, kept = now
        of_hidden = later[0] + of_output
        of_sums = torch.cat([of_hidden, of_hidden, of_hidden], 1) * slope
        return [torch.addmm(of_hidden * kept, of_sums, weights[1])], [of_sums, of_hidden]

    first, (of_sums, of_hidden) = scan(step, [grad, torch.cat([*of_gates, of_new * reset], 2), keep_old])
    return first, torch.cat([of_sums.narrow(2, 0, 2 * grad.shape[2]), of_hidden * of_new], 2), of_sums, []


def _plain_backward(
    scan: Callable[[Step, Tensors], tuple[Tensors, Tensors]], grad: Tensor, saved: Tensors, weights: Tensors, kind: str
) -> tuple[Tensors, Tensor, Tensor, Tensors]:
    def step(later: Tensors, now: Tensors) -> tuple[Tensors, Tensors]:
        if kind == "tanh":
            of_sums = torch.ops.aten.tanh_backward(later[0] + now[0], now[1])
        else:
            of_sums = torch.ops.aten.threshold_backward(later[0] + now[0], now[1], 0)
        return [of_sums @ weights[1]], [of_sums]

    first, (of_sums,) = scan(step, [grad, saved[0].tanh() if kind == "tanh" else saved[0]])
    return first, of_sums, of_sums, []


def backward_by(
    scan: Scan, grads: Tensors, input: Tensor, state: Tensors, weights: Tensors, results: Tensors,
    lengths: Tensor | None, kind: str, reverse: bool, wanted: Sequence[bool],
) -> list[Tensor]:  # fmt: skip
    """``recurrent_backward``, with this way of going through time."""
    active, saved = _active(input, lengths), results[1 + len(state) :]

    def backwards(step: Step, sequences: Tensors) -> tuple[Tensors, Tensors]:
        first, emitted = _with_lengths(scan, active)(step, grads[1:], sequences, not reverse)
        return first, [_zero_after_end(each, active) for each in emitted]

    if kind in ("lstm", "gru"):
        found = (_lstm_backward if kind == "lstm" else _gru_backward)(backwards, grads[0], saved, weights)
    else:
        found = _plain_backward(backwards, grads[0], saved, weights, kind)
    first, of_input_sums, of_hidden_sums, projected = found
    gradients = [
        lambda: of_input_sums @ weights[0],
        *(lambda each=each: each for each in first),
        lambda: of_input_sums.flatten(0, 1).t() @ input.flatten(0, 1),
        lambda: of_hidden_sums.flatten(0, 1).t() @ saved[1].flatten(0, 1),
    ]
    if len(weights) >= 4:
        gradients += [lambda: of_input_sums.sum((0, 1)), lambda: of_hidden_sums.sum((0, 1))]
    if projected:
        gradients.append(lambda: projected[0].flatten(0, 1).t() @ projected[1].flatten(0, 1))
    return [compute() for compute, is_wanted in zip(gradients, wanted, strict=True) if is_wanted]


def recurrent_backward(
    grads: list[Tensor], input: Tensor, state: list[Tensor], weights: list[Tensor], results: list[Tensor],
    lengths: Tensor | None, kind: str, reverse: bool, wanted: list[bool],
) -> list[Tensor]:  # fmt: skip
    """The ``wanted`` gradients of the input, state and weights, from those of the output and the last state."""
    return backward_by(_loop, grads, input, state, weights, results, lengths, kind, reverse, wanted)
