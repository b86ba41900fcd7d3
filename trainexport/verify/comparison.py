"""Running both sides from one state, and telling an error from rounding."""

import contextlib
import math
from dataclasses import dataclass, field, replace

import numpy as np

from trainexport import progress
from trainexport.verify import states
from trainexport.verify.batches import TrialBatch
from trainexport.verify.differences import Difference, Judge, gradient_allowance
from trainexport.verify.norms import computable, gap, is_inexact, norm, overall_norm
from trainexport.verify.sides import (
    Call,
    Dims,
    Port,
    Refused,
    RefusedOnPurpose,
    Side,
    StateArrays,
    Subject,
    Values,
    for_update,
    with_role,
)
from trainexport.verify.tolerances import TOLERANCES

_STEPS_IN_A_ROW = 3  # a backend with two buffers for its state is then back at the first


class Mismatch(Exception):
    """The sides disagree in ``call``.

    ``port`` is the first result that differs, if there were results, and ``agreeing`` are those that do not.
    """

    def __init__(self, problem: str, call: Call, port: Port | None = None, agreeing: frozenset[Port] = frozenset()):
        super().__init__(problem)
        self.call, self.port, self.agreeing = call, port, agreeing


def expected_results(reference: Side, call: Call) -> Values:
    """The reference takes a step in two halves, so that its gradients are known too."""
    if call.entry != "step":
        return reference.run(call)
    results = reference.run(replace(call, entry="gradients"))
    return results | reference.run(Call("update", call.state, for_update(results)))


def _slack(reference: Side, state: StateArrays, expected: Values) -> dict[Port, float]:
    """How far a step's results move when each gradient is off by as much as it may be.

    A whole step does not show its gradients, and an optimizer may magnify their rounding without limit.
    """
    overall, slack = overall_norm(expected), dict[Port, float]()
    for direction in (1, -1):
        generator, shaken = np.random.default_rng(0), for_update(expected)
        for key, gradient in with_role(expected, "gradient").items():
            size = direction * gradient_allowance(gradient, overall) / math.sqrt(max(gradient.size, 1))
            error = states.random_signs(gradient, generator) * size
            shaken["gradient", key] = np.asarray(computable(gradient) + error, gradient.dtype)
        for port, array in reference.run(Call("update", state, shaken)).items():
            if port in expected and is_inexact(array):
                slack[port] = max(slack.get(port, 0.0), norm(gap(array, expected[port])))
    return slack


def _all_finite(arrays: StateArrays) -> bool:
    return all(np.isfinite(array).all() for array in arrays.values())


@dataclass
class _Outcome:
    """Both sides' results for one call."""

    call: Call
    found: Values
    judge: Judge
    differences: list[Difference]

    def agreeing(self) -> frozenset[Port]:
        """Less the results that are zero or unchanged, which agree whatever has gone wrong before them."""
        ports = set()
        for (role, key), array in self.found.items():
            if is_inexact(array) and norm(gap(array, self.call.state[key]) if role == "state" else array):
                ports.add((role, key))
        return frozenset(ports - {each.port for each in self.differences})


@dataclass
class Comparison:
    """The ``tested`` side beside its ``reference``. It keeps a record of what it has compared."""

    subject: Subject
    tested: Side
    reference: Side
    steps: int = 0
    sizes: list[Dims] = field(default_factory=list)
    needed_float64: bool = False

    def expected(self, reference: Side, call: Call) -> Values:
        return expected_results(reference, call)

    def slack(self, tested: Side, reference: Side, call: Call, expected: Values) -> dict[Port, float]:
        """How much further each result may be off, as the call magnifies the rounding of its gradients."""
        return _slack(reference, call.state, expected) if call.entry == "step" else {}

    def reference_results(self, entry: str, state: StateArrays, batch: TrialBatch) -> Values:
        """Raises Refused if the reference does not take the batch, or if it spoils the loss or a buffer."""
        results = self.reference.run(Call(entry, state, batch.values))
        if not _all_finite(with_role(results, "loss")):
            raise Refused("the loss is not finite")
        # A program's BatchNorm takes a single row, which the model's own refuses, and its variance turns to NaN.
        for key, array in with_role(results, "pending").items():
            if key in state and np.isnan(array).any() and not np.isnan(state[key]).any():
                raise Refused(f"{key!r} turns to NaN")
        return results

    def compare_batch(
        self, entry: str, state: StateArrays, batch: TrialBatch, expected: Values | None = None
    ) -> Values:
        """Compare an entry point that takes a batch. Returns the tested side's results, or else the expected ones.

        Unless they are given, those are the ``reference_results``.
        """
        if expected is None:
            expected = self.reference_results(entry, state, batch)
        if not self.tested.runs(entry, batch.dims):
            return expected
        found = self._require_match(Call(entry, state, batch.values), expected)
        if batch.dims not in self.sizes:
            self.sizes.append(batch.dims)
        return found

    def compare_step(self, state: StateArrays, batch: TrialBatch) -> Values:
        """Compare the gradients, and then the whole step given those gradients. Returns the results of the former."""
        results = self.compare_batch("gradients", state, batch)
        if not _all_finite({key: results["gradient", key] for key in self.subject.trained}):
            raise Refused("the gradients are not finite")
        updated = self.reference.run(Call("update", state, for_update(results)))
        self.compare_batch("step", state, batch, results | updated)
        self.steps += 1
        return results

    def compare_call(self, entry: str, state: StateArrays, batch: TrialBatch) -> None:
        """Compare any entry point that takes a batch: a step in its two halves, if it has them."""
        if entry == "step" and "gradients" in self.subject.graphs:
            self.compare_step(state, batch)
        else:
            self.compare_batch(entry, state, batch)

    def compare_update(self, state: StateArrays, handed: Values) -> StateArrays:
        """Compare an update on these gradients, completing any accumulation. Returns the state after it."""
        for entry, given in (("update", handed), ("flush", {})):
            if self.reference.runs(entry, {}):
                call = Call(entry, state, given)
                expected = self.reference.run(call)
                if self.tested.runs(entry, {}):
                    self._require_match(call, expected)
                state = state | with_role(expected, "state")
        return state

    def compare_in_a_row(self, state: StateArrays, batch: TrialBatch) -> None:
        """Compare the last of a few steps between which nothing writes the tested side's state, as in training.

        An attempt to explain a difference takes all the steps again: writing the state could hide the error.
        """
        outcome = self._last_in_a_row(state, batch)
        suspects = self._beyond_own_rounding(outcome, {each.port for each in outcome.differences})
        for attempt in range(TOLERANCES.nudges):
            if suspects:
                with contextlib.suppress(Refused):
                    again = self._last_in_a_row(states.nudged(self.subject, state, attempt), batch)
                    suspects = self._beyond_own_rounding(again, suspects)
        if errors := [each for each in outcome.differences if each.certain or each.port in suspects]:
            problem = f"in the last of {_STEPS_IN_A_ROW} steps in a row, {errors[0]}"
            raise Mismatch(problem, replace(outcome.call, continues=False), errors[0].port, outcome.agreeing())

    def _last_in_a_row(self, state: StateArrays, batch: TrialBatch) -> _Outcome:
        progress.count_trial()
        for number in range(_STEPS_IN_A_ROW - 1):
            state = state | with_role(self.tested.run(Call("step", state, batch.values, number > 0)), "state")
        call = Call("step", state, batch.values)
        expected = self.expected(self.reference, call)
        if not _all_finite(with_role(expected, "loss")) or not _all_finite(with_role(expected, "gradient")):
            raise Refused("training on this batch does not stay finite")
        return self._outcome(self.tested, self.reference, replace(call, continues=True), expected)

    def _outcome(self, tested: Side, reference: Side, call: Call, expected: Values) -> _Outcome:
        try:
            found = tested.run(call)
        except RefusedOnPurpose:
            raise
        except Refused as refusal:
            raise Mismatch(f"it fails on a batch that {reference.name} takes ({refusal})", call) from refusal
        judge = Judge(call, expected, self.subject.trained)
        differences = judge.differences(found)
        if differences and (slack := self.slack(tested, reference, call, expected)):
            differences = judge.differences(found, slack)
        return _Outcome(call, found, judge, differences)

    def _require_match(self, call: Call, expected: Values) -> Values:
        """The tested side's results. Raises Mismatch if they differ by more than rounding explains."""
        progress.count_trial()
        outcome = self._outcome(self.tested, self.reference, call, expected)
        errors = [each for each in outcome.differences if each.certain]
        if outcome.differences and not errors:
            unexplained = self._not_rounding(outcome)
            errors = [each for each in outcome.differences if each.port in unexplained]
        if errors:
            raise Mismatch(str(errors[0]), call, errors[0].port, outcome.agreeing())
        return outcome.found

    def _not_rounding(self, outcome: _Outcome) -> set[Port]:
        """The results whose differences rounding does not explain. Every attempt to explain them has the same batch."""
        if (suspects := self._differing_in_float64(outcome.call)) is not None:
            self.needed_float64 = True
            return suspects
        suspects = self._beyond_own_rounding(outcome, {each.port for each in outcome.differences})
        for attempt in range(TOLERANCES.nudges):
            if not suspects:
                break
            call = replace(outcome.call, state=states.nudged(self.subject, outcome.call.state, attempt))
            with contextlib.suppress(Refused):
                again = self._outcome(self.tested, self.reference, call, self.expected(self.reference, call))
                suspects = self._beyond_own_rounding(again, suspects)
        return suspects

    def _differing_in_float64(self, call: Call) -> set[Port] | None:
        """None unless both sides can run so. Some operators have no float64 kernel."""
        if (tested := self.tested.in_float64()) and (reference := self.reference.in_float64()):
            with contextlib.suppress(Refused, Mismatch):
                outcome = self._outcome(tested, reference, call, self.expected(reference, call))
                return {each.port for each in outcome.differences}
        return None

    def _beyond_own_rounding(self, outcome: _Outcome, suspects: set[Port]) -> set[Port]:
        """The suspects that are further from float64's results than the reference's own rounding makes likely."""
        doubts = [each for each in outcome.differences if each.port in suspects]
        if doubts and (precise := self.reference.in_float64()):
            with contextlib.suppress(Refused):
                exact = self.expected(precise, outcome.call)
                doubts = [each for each in doubts if not outcome.judge.is_rounding(each, outcome.found, exact)]
        return {each.port for each in doubts}
