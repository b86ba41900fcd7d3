"""Which states and batches the two sides are compared on. Every one of them must match."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from trainexport.artifact.manifest import ACCUMULATED, COUNTER, UPDATES, accumulator_state
from trainexport.artifact.signature import example_dims
from trainexport.verify import batches, states
from trainexport.verify.batches import Rows, TrialBatch
from trainexport.verify.comparison import Comparison
from trainexport.verify.sides import Call, Dims, Refused, StateArrays, Values, for_update, with_role

_TRIES = 3  # sizes of one kind, for a model that does not take every size that its signature allows


def _untried(comparison: Comparison, entry: str, candidates: Iterable[Dims]) -> Iterator[Dims]:
    """The first few sizes that are new, that the artifact takes, and for which the tested side has its own code."""
    usable = (
        dims
        for dims in candidates
        if dims not in comparison.sizes
        and batches.is_allowed(comparison.subject.signature, dims)
        and comparison.tested.runs(entry, dims)
    )
    return itertools.islice(usable, _TRIES)


def _behind_zeros(comparison: Comparison, example: TrialBatch) -> tuple[StateArrays, Values]:
    """Compare from perturbed weights, at a high rate. Returns those weights, and the gradients that they gave."""
    subject = comparison.subject
    for weights in states.perturbed_weights(subject):
        with contextlib.suppress(Refused):
            return weights, comparison.compare_step(states.exposed(subject, subject.state | weights), example)
    raise Refused("the example gives no finite gradients a second time")


def _later_state(comparison: Comparison, weights: StateArrays, results: Values) -> StateArrays:
    """Compare updates given identical gradients. Returns a state in mid-training, with these weights."""
    subject, gradients = comparison.subject, states.even_gradients(results)
    handed = for_update(results) | gradients
    later = comparison.compare_update(subject.state | weights, handed) | weights
    comparison.compare_update(later, handed)
    comparison.compare_update(states.exposed(subject, later), handed)
    if ACCUMULATED in later:
        later |= {accumulator_state(key): gradients["gradient", key] for key in subject.trained}
    return later


def check_training(comparison: Comparison, examples: Sequence[TrialBatch], *, fewest_rows: bool) -> StateArrays:
    """Raises Mismatch, or Refused if the reference cannot train on an example. Returns a state in mid-training.

    ``fewest_rows`` adds the smallest batch. It is for a signature whose small sizes have been settled.
    """
    subject, signature = comparison.subject, comparison.subject.signature
    for example in examples:
        comparison.compare_step(subject.state, example)
    later = _later_state(comparison, *_behind_zeros(comparison, examples[0]))
    rows, first_steps = with_role(examples[0].values, "batch"), comparison.steps
    kinds: list[Iterable[Dims]] = [
        batches.nearby_sizes(signature, -1),
        batches.nearby_sizes(signature, 1),
        batches.far_more_rows(signature, subject.graphs["gradients"]),
    ]
    if fewest_rows:
        kinds.append([batches.with_rows(signature, count) for count in (1, 2)])
    for candidates in kinds:
        number = 1 + comparison.steps - first_steps
        counts = {key: np.array(number, np.int64) for key in (UPDATES, COUNTER) if key in later}
        for dims in _untried(comparison, "step", candidates):
            with contextlib.suppress(Refused):
                batch = batches.resampled(subject, rows, dims, shift=number)
                comparison.compare_step(states.exposed(subject, later | counts), batch)
                break
    if comparison.steps == first_steps:  # there is no other size
        with contextlib.suppress(Refused):
            comparison.compare_step(states.exposed(subject, later), examples[0])
    return later


def check_inference(comparison: Comparison, entry: str, state: StateArrays, rows: Rows) -> None:
    """Compare an entry point that writes nothing, at the example's size and at another. Raises as the above does."""
    subject, signature = comparison.subject, comparison.subject.signature
    example = batches.resampled(subject, rows, example_dims(signature))
    comparison.compare_batch(entry, state, example, comparison.reference.run(Call(entry, state, example.values)))
    others = itertools.chain(batches.nearby_sizes(signature, -1), batches.nearby_sizes(signature, 1))
    for dims in _untried(comparison, entry, others):
        with contextlib.suppress(Refused):
            comparison.compare_batch(entry, state, batches.resampled(subject, rows, dims, shift=1))
            return
