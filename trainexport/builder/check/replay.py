"""The check itself: stored graphs, lowered as the fx backend lowers them, beside the oracle."""

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from msgspec.structs import replace
from torch import Tensor

from trainexport.artifact import sizes
from trainexport.artifact.graph import Graph
from trainexport.artifact.signature import Signature
from trainexport.builder.capture.batch import Tensors
from trainexport.builder.capture.encode import Port
from trainexport.builder.capture.probe import explained
from trainexport.builder.check import compare
from trainexport.builder.check.oracle import EagerUpdate, Oracle
from trainexport.builder.check.precision import InFloat64, widen
from trainexport.builder.recipe.plan import Plan
from trainexport.errors import BuildError, Fault, first_line
from trainexport.inspection import batches
from trainexport.lowering import pipeline
from trainexport.lowering.torch_internals import kernels_only

STEPS = 3
_SMALL = 5
_CPU = torch.device("cpu")
_FAILURES = (ArithmeticError, Fault, IndexError, RuntimeError)


class Mismatch(BuildError):
    """The graph and the oracle disagree."""


class Replay:
    """One graph on the given state, called with whichever of the given values it takes."""

    def __init__(self, graph: Graph, state: Mapping[str, Tensor]) -> None:
        self._graph = graph
        with kernels_only():
            self._run = pipeline.for_fx(graph, state, _CPU)

    def __call__(self, given: Mapping[Port, Tensor]) -> dict[Port, Tensor]:
        with kernels_only():
            results = self._run(*(given[port.role, port.key] for port in self._graph.arguments()))
        return {(port.role, port.key): tensor for port, tensor in zip(self._graph.returned(), results, strict=True)}


@dataclass
class Comparison:
    """A graph that writes nothing, and the oracle, both on ``state``. It keeps a record of what it compared."""

    graph: Graph
    signature: Signature
    example: Tensors
    oracle: Oracle
    state: Tensors
    compared: list[batches.Dims] = field(default_factory=list)
    needed_float64: bool = False

    def __post_init__(self) -> None:
        self._replay = Replay(self.graph, self.state)

    def given(self, dims: batches.Dims, shift: int = 0) -> dict[Port, Tensor]:
        batch = batches.resampled(self.signature, self.example, dims, shift)
        found: dict[Port, Tensor] = {("batch", key): tensor for key, tensor in batch.items()}
        for port in (port for port in self.graph.inputs if port.role == "tangent"):
            shape = [sizes.evaluate(size, dims) for size in port.value.dims]
            found["tangent", port.key] = torch.randn(shape, dtype=getattr(torch, port.value.dtype))
        return found

    def eager(self, given: Mapping[Port, Tensor]) -> dict[Port, Tensor] | None:
        """None if the model itself does not take this made-up batch, or has no finite loss on it."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                expected = self.oracle.observe(self.state, given)
        except Exception:
            return None
        # A program's BatchNorm takes a single row, which the model's own refuses, and its variance turns to NaN.
        changed = ((tensor, self.state[key]) for (role, key), tensor in expected.items() if role == "pending")
        poisoned = any(new.sum().isnan() and not old.sum().isnan() for new, old in changed)
        return expected if expected.get(("loss", "loss"), torch.zeros(())).isfinite() and not poisoned else None

    def _mismatch(
        self, found: Mapping[Port, Tensor], expected: Mapping[Port, Tensor], state: Tensors, precise: bool
    ) -> str | None:
        found = {port: tensor for port, tensor in found.items() if port[0] != "fault"}
        expected = {
            (role, key): tensor
            for (role, key), tensor in expected.items()
            if (role, key) in found or role == "gradient" or (role == "pending" and not _same(tensor, state[key]))
        }
        unchanged = {port: state[port[1]] for port in expected if port[0] == "pending"}
        return compare.first_mismatch(unchanged | found, expected, precise)

    def require_match(
        self, dims: batches.Dims, given: Mapping[Port, Tensor], expected: Mapping[Port, Tensor]
    ) -> dict[Port, Tensor]:
        """The graph's results. Raises Mismatch unless they are eager's, as they are or in float64."""
        try:
            found = self._replay(given)
        except Fault as fault:
            raise Mismatch(
                f"the graph refuses a batch that eager takes. {self.signature.guards[fault.number - 1].problem}"
            ) from None
        except _FAILURES as error:
            raise Mismatch(f"the graph fails on a batch that eager takes: {first_line(error)}") from error
        if problem := self._mismatch(found, expected, self.state, precise=False):
            if not self._matches_in_float64(given):
                raise Mismatch(problem)
            self.needed_float64 = True
        self.compared += [dims] * (dims not in self.compared)
        return found

    def _matches_in_float64(self, given: Mapping[Port, Tensor]) -> bool:
        state = {key: widen(tensor) for key, tensor in self.state.items()}
        given = {port: widen(tensor) for port, tensor in given.items()}
        with contextlib.suppress(Exception), InFloat64():  # some operators have no float64 kernel
            return not self._mismatch(
                Replay(self.graph, state)(given), self.oracle.observe(state, given), state, precise=True
            )
        return False

    def step(self, number: int) -> tuple[dict[Port, Tensor], dict[Port, Tensor]] | None:
        """Compare one batch: the example, then one of another size, then the example's rows in another order."""
        example = batches.example_dims(self.signature)
        if number == 0:
            with explained():
                given = self.given(example)
                expected = self.oracle.observe(self.state, given)
            return given, self.require_match(example, given, expected)
        tried = [*list(batches.other_dims(self.signature))[:2]] if number == 1 else []
        for dims, shift in [*((dims, number) for dims in (*tried, example)), (example, 0)]:
            if (wanted := self.eager(given := self.given(dims, shift))) is not None:
                return given, self.require_match(dims, given, wanted)
        return None

    def _verdict(self, dims: batches.Dims) -> str | None:
        """Why the graph must not be used at these sizes, or None if it matches there."""
        runs = ((given, self.eager(given)) for given in (self.given(dims, shift) for shift in range(3)))
        given, expected = next((run for run in runs if run[1] is not None), ({}, None))
        if expected is None:
            return "The model itself does not run at size 1."
        try:
            self.require_match(dims, given, expected)
        except Mismatch:
            return (
                "The model takes another path at size 1 (a squeeze() or a branch on the size), which the graph lacks."
            )
        return None

    def settled_signature(self, floors: Mapping[str, int], unverifiable: Mapping[str, str]) -> Signature:
        """The signature, allowing the sizes that tracing assumed away only where the graph proves right."""
        signature, example = self.signature, batches.example_dims(self.signature)
        dims, constraints = dict(signature.dims), list(signature.constraints)
        for name in dims:  # a slice such as x[:, 1:] makes tracing assume that size 2 away as well
            while floors[name] < dims[name].min <= _SMALL and dims[name].min > 2:
                group = [other for other, size in example.items() if size == example[name]]
                if self._verdict(example | dict.fromkeys(group, dims[name].min - 1)):
                    break
                dims[name] = replace(dims[name], min=floors[name] if dims[name].min == 3 else dims[name].min - 1)
        doubtful = [name for name, dim in dims.items() if dim.min < 2]
        for size in dict.fromkeys(example[name] for name in doubtful):
            # Dimensions that are equal in the example probably shrink together, even if tracing never tied them.
            group = [name for name in doubtful if example[name] == size]
            together = next((unverifiable[name] for name in group if name in unverifiable), None)
            together = together or self._verdict(example | dict.fromkeys(group, 1))
            alone = {
                n: unverifiable.get(n) or self._verdict(example | {n: 1}) if group[1:] else together for n in group
            }
            if together:
                dims |= {name: replace(dims[name], min=2, note=note) for name, note in alone.items() if note}
            elif any(alone.values()):
                constraints += [f"({group[0]} == 1) == ({name} == 1)" for name in group[1:]]
        ones = [name for name, dim in dims.items() if dim.min < 2]
        if len(ones) > 1 and self._verdict(example | dict.fromkeys(ones, 1)):
            constraints.append(" or ".join(f"{name} > 1" for name in ones))
        for constraint in filter(batches.is_exception, signature.constraints):
            if (at := batches.breaking(signature, constraint)) and not self._verdict(at):
                constraints.remove(constraint)
        return replace(signature, dims=dims, constraints=tuple(constraints))


def _same(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and torch.equal(first, second)


def _require_same_update(
    found: Mapping[str, Tensor], expected: Mapping[str, Tensor], before: Mapping[str, Tensor]
) -> None:
    for key, wanted in expected.items():
        if key not in found:
            raise Mismatch(f"the optimizer keeps {key!r}, which the graph lacks")
        size, rounding = compare.norm(wanted), 4 * torch.finfo(wanted.dtype).eps
        moved = compare.norm(wanted - before[key]) if key in before else size
        allowed = max(compare.RELATIVE, rounding) * moved + rounding * size + 1e-30
        if problem := compare.difference(found[key], wanted, allowed, size):
            raise Mismatch(f"given the same gradients, {key!r} after the update {problem}")


def check_training(comparison: Comparison, plan: Plan, per_batch: Sequence[Graph], flush: Graph | None) -> int:
    """Take steps with the graphs that write state, starting eager from the same state each time. Returns how many."""
    state, eager = comparison.state, EagerUpdate(plan)
    replays = [Replay(graph, state) for graph in per_batch]
    for number in range(STEPS):
        if (compared := comparison.step(number)) is None:
            return number
        given, found = compared
        pending = {key: tensor for (role, key), tensor in found.items() if role == "pending"}
        grads = {key: found["gradient", key] for key in plan.trained}
        if not all(grad.sum().isfinite() for grad in grads.values()):
            if number:
                return number
            raise BuildError(
                "The example's gradients are not finite, so the update cannot be checked. Use another batch."
            )
        before = {key: pending[key] if key in pending else state[key].clone() for key in plan.trained}
        for replay in replays:
            given |= replay(given)
        due = eager.add(grads)
        if flush is not None and (plan.is_stage or (number == STEPS - 1 and not due)):
            Replay(flush, state)({})
            due = True
        for key, tensor in pending.items():
            if key not in before and (
                problem := compare.difference(state[key], tensor, 1e-5 * compare.norm(tensor), 0.0)
            ):
                raise Mismatch(f"{key!r} after the step {problem}")
        _require_same_update(state, eager.apply(before) if due else before, before)
    return STEPS
