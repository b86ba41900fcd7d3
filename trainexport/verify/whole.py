"""Comparing an entry point that runs whole: the user's own step, or a method. Its gradients are not seen apart."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trainexport.artifact.manifest import Manifest, Path, group_state, signature_name
from trainexport.artifact.objects import Forms, Weight
from trainexport.artifact.signature import example_dims
from trainexport.artifact.state import is_optimizers
from trainexport.verify import batches, states
from trainexport.verify.batches import Rows, TrialBatch
from trainexport.verify.comparison import Comparison
from trainexport.verify.differences import value_floor
from trainexport.verify.norms import gap, is_inexact, norm
from trainexport.verify.sides import Call, Dims, Port, Refused, Side, StateArrays, Subject, Values, with_role

_FIRST_CALLS = 3
_CLEAR_RATE = 0.1  # moves a weight by far more than its last bits, and leaves the rest of the step well behaved


@dataclass
class WholeComparison(Comparison):
    """Where a step shows no gradients, those inside its graph are shaken, to learn how much their rounding matters."""

    def expected(self, reference: Side, call: Call) -> Values:
        return reference.run(call)

    def slack(self, tested: Side, reference: Side, call: Call, expected: Values) -> dict[Port, float]:
        floors = {port: value_floor(array) for port, array in expected.items() if not is_optimizers(port[1])}
        graphs = next((side for side in (tested, reference) if hasattr(side, "shaken")), None)
        if graphs is None:
            return floors
        try:
            plain, *shaken = graphs.shaken(call)
        except Refused:
            return floors
        moved = {
            port: norm(np.maximum.reduce([np.abs(gap(each[port], array)) for each in shaken]))
            for port, array in plain.items()
            if is_inexact(array) and all(each[port].shape == array.shape for each in shaken)
        }
        return {port: floors.get(port, 0.0) + moved.get(port, 0.0) for port in floors | moved}

    def reference_results(self, entry: str, state: StateArrays, batch: TrialBatch) -> Values:
        results = self.reference.run(Call(entry, state, batch.values))
        for key, array in with_role(results, "state").items():
            if is_inexact(array) and not np.isfinite(array).all() and np.isfinite(state[key]).all():
                raise Refused(f"{key!r} turns to NaN or an infinity")
        return results

    def advance(self, entry: str, state: StateArrays, batch: TrialBatch) -> StateArrays:
        """Compare one call, and give the state after it."""
        results = self.compare_batch(entry, state, batch)
        self.steps += 1
        return state | {key: np.asarray(array, state[key].dtype) for key, array in with_role(results, "state").items()}


def _at_clear_rates(subject: Subject, state: StateArrays) -> StateArrays:
    keys = [group_state(group, "lr") for group in range(subject.groups)]
    return state | {key: np.array(max(float(state[key]), _CLEAR_RATE)) for key in keys}


def _other_sizes(comparison: Comparison, entry: str) -> Iterator[Iterator[Dims]]:
    signature = comparison.subject.signature
    for candidates in (
        batches.nearby_sizes(signature, -1),
        batches.nearby_sizes(signature, 1),
        batches.far_more_rows(signature, comparison.subject.graphs[entry]),
    ):
        usable = (dims for dims in candidates if batches.is_allowed(signature, dims) and dims not in comparison.sizes)
        yield itertools.islice((dims for dims in usable if comparison.tested.runs(entry, dims)), 3)


def check_whole(comparison: WholeComparison, entry: str, state: StateArrays, rows: Rows, dims: Dims) -> StateArrays:
    """Compare the first calls, and then calls from other weights and at other sizes. Returns a state in mid-training.

    Raises Mismatch, or Refused if the reference does not take the rows at all.
    """
    subject = comparison.subject
    example = batches.resampled(subject, rows, dims)
    later = comparison.advance(entry, state, example)
    with contextlib.suppress(Refused):
        for shift in range(1, _FIRST_CALLS):
            later = comparison.advance(entry, later, batches.resampled(subject, rows, dims, shift))
    for weights in states.perturbed_weights(subject):
        with contextlib.suppress(Refused):
            comparison.advance(entry, state | weights, example)
            later = comparison.advance(entry, later | weights, example)
            comparison.advance(entry, _at_clear_rates(subject, later), example)
            break
    for shift, candidates in enumerate(_other_sizes(comparison, entry), 1):
        for other in candidates:
            with contextlib.suppress(Refused):
                comparison.advance(entry, later, batches.resampled(subject, rows, other, shift))
                break
    return later


def on_path(state: StateArrays, path: Path, objects: Sequence[Forms]) -> StateArrays:
    """The state with the numbers from which a call may take this path, and with zeros for what that form lacks."""
    state = state | {key: np.full_like(state[key], value) for key, value in path.numbers.items() if key in state}
    for forms in objects:
        keys = [
            {getattr(content, "key", None) for _, content in form if not isinstance(content, Weight)}
            for form in forms.forms
        ]
        present = keys[int(state.get(forms.key, 0))] | {getattr(content, "key", None) for _, content in forms.common}
        state |= {
            key: np.zeros_like(array)
            for key, array in state.items()
            if key not in present and any(key in each for each in keys)
        }
    return state


def check_listed_paths(comparison: Comparison, entry: str, manifest: Manifest, state: StateArrays, rows: Rows) -> None:
    """Compare one call from each of the states that a manifest lists."""
    subject = comparison.subject
    for path in manifest.paths.get(signature_name(entry), ()):
        dims = example_dims(subject.signature) | path.sizes
        if batches.is_allowed(subject.signature, dims):
            with contextlib.suppress(Refused):
                batch = batches.resampled(subject, rows, dims)
                comparison.compare_call(entry, on_path(state, path, manifest.objects), batch)
