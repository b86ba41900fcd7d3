"""Recurrent layers and CTC, as loops over time."""

import functools
import math

import torch
from torch import Tensor

from trainexport.backends.onnx import loops
from trainexport.backends.onnx.decompositions.registry import decomposes
from trainexport.ops.definitions import recurrent

decomposes("recurrent")(functools.partial(recurrent.forward_by, loops.scan))
decomposes("recurrent_backward")(functools.partial(recurrent.backward_by, loops.scan))


def _states(targets: Tensor, blank: int) -> Tensor:
    """The labels, with a blank before, between and after them."""
    places = torch.arange(2 * targets.shape[1] + 1)
    return torch.where(places % 2 == 1, targets.index_select(1, (places - 1).clamp(min=0) // 2), blank)


def _log_sum(*terms: Tensor) -> Tensor:
    top = functools.reduce(torch.maximum, terms)
    top = torch.where(top == -math.inf, 0.0, top)
    return functools.reduce(torch.add, [(term - top).exp() for term in terms]).log() + top


def _table(
    scores: Tensor, states: Tensor, start: Tensor, input_lengths: Tensor, *, reverse: bool
) -> tuple[Tensor, Tensor]:
    """The log-probability of being in each state at a row's end, and at each time. A path leaves from ``start``."""
    places = torch.arange(states.shape[1])

    def source(distance: int) -> tuple[Tensor, Tensor]:
        there = places + distance if reverse else places - distance
        return there.clamp(0, states.shape[1] - 1), (there >= 0) & (there < states.shape[1])

    (near, has_near), (far, has_far) = source(1), source(2)
    may_skip = has_far & (states.index_select(1, far) != states)

    def step(before: loops.Tensors, now: loops.Tensors) -> tuple[loops.Tensors, loops.Tensors]:
        moved = torch.where(has_near, before[0].index_select(1, near), -math.inf)
        skipped = torch.where(may_skip, before[0].index_select(1, far), -math.inf)
        after = [torch.where(now[1], _log_sum(before[0], moved, skipped) + now[0], before[0])]
        return after, after

    active = (torch.arange(scores.shape[0]).unsqueeze(1) < input_lengths).unsqueeze(2)
    first = torch.zeros_like(scores[0]).masked_fill(places != start, -math.inf)
    (last,), (table,) = loops.scan(step, [first], [scores, active], reverse)
    return last, table


@decomposes("ctc_loss")
def ctc_loss(
    log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor, blank: int
) -> tuple[Tensor, Tensor]:
    states, end = _states(targets, blank), 2 * target_lengths.unsqueeze(1)
    scores = log_probs.gather(2, states.expand(log_probs.shape[0], -1, -1))
    last, table = _table(scores, states, torch.zeros_like(end), input_lengths, reverse=False)
    on_label = torch.where(end > 0, last.gather(1, (end - 1).clamp(min=0)), -math.inf)
    return -_log_sum(last.gather(1, end), on_label).squeeze(1), table.transpose(0, 1)


@decomposes("ctc_loss_backward")
def ctc_loss_backward(
    grad: Tensor, log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor,
    losses: Tensor, table: Tensor, blank: int, zero_infinity: bool,
) -> Tensor:  # fmt: skip
    states, end, losses = _states(targets, blank), 2 * target_lengths.unsqueeze(1), losses.unsqueeze(1)
    spread = states.expand(log_probs.shape[0], -1, -1)
    scores = log_probs.gather(2, spread)
    _, later = _table(scores, states, end, input_lengths, reverse=True)
    shares = (table.transpose(0, 1) + later + losses - scores).exp()
    shares = torch.where(torch.arange(states.shape[1]) <= end, shares, 0.0)
    found = (log_probs.exp() - torch.zeros_like(log_probs).scatter_add(2, spread, shares)) * grad.unsqueeze(1)
    found = torch.where(losses == math.inf, 0.0 if zero_infinity else math.nan, found)
    return torch.where((torch.arange(log_probs.shape[0]).unsqueeze(1) < input_lengths).unsqueeze(2), found, 0.0)
