"""Whether two backends take the same step from the same state. The fx backend on the CPU is the reference."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from trainexport.artifact.manifest import SIGNATURE_OF
from trainexport.artifact.reader import Artifact
from trainexport.errors import Fault, InputError, first_line
from trainexport.inspection import batches
from trainexport.runtime.backend import Array, Backend
from trainexport.runtime.inputs import dimensions

Port = tuple[str, str]
_TRIES = 4
_RELATIVE, _LOW_PRECISION = 5e-4, 0.1
_GRADIENT_NOISE = 2e-6  # of the norm of all gradients: some are rounding noise alone
# A whole step magnifies rounding, so there the weights' changes are compared all together, and more loosely.
_WEIGHT_CHANGES, _AVERAGES, _AVERAGE_NOISE = 0.02, 5e-3, 1e-4


def as_numpy(array: Array) -> np.ndarray:
    if isinstance(array, np.ndarray | np.generic):
        return np.array(array, np.float32 if array.dtype.name == "bfloat16" else None)
    return np.array((array.float() if "bfloat16" in str(array.dtype) else array).cpu().resolve_conj().numpy())


def _norm(array: np.ndarray) -> float:
    values = np.abs(array[np.isfinite(array)]).astype(np.float64)
    return math.sqrt(float(values @ values))


def _gap(found: np.ndarray, expected: np.ndarray) -> float:
    if found.shape != expected.shape or not np.array_equal(np.isfinite(found), np.isfinite(expected)):
        return math.inf
    with np.errstate(invalid="ignore"):
        return (
            _norm(np.asarray(found - expected))
            if expected.dtype.kind in "fc"
            else math.inf
            if (found != expected).any()
            else 0.0
        )


def _total(norms: Iterable[float]) -> float:
    return math.hypot(*norms)


def _above_noise(gradients: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Adam takes a full step on a gradient that is pure rounding noise, so such weights cannot be compared."""
    typical = _total(map(_norm, gradients.values())) / math.sqrt(sum(each.size for each in gradients.values()) or 1)
    return {key: np.abs(gradient) > 1e-3 * typical for key, gradient in gradients.items()}


class Refused(Exception):
    """A backend does not take the batch."""


class Pair:
    """Each method returns the first difference in words, or None. Both backends are left in the starting state."""

    def __init__(self, artifact: Artifact, found: Backend, expected: Backend) -> None:
        self.artifact, self.found, self.expected = artifact, found, expected
        manifest = artifact.manifest
        self._start = {key: expected.read(key) for key, state in manifest.state.items() if state.written}
        self._entry: Callable[..., Any] = functools.cache(self._prepared)
        graph = artifact.graph("step")
        self._rounded = any(value.dtype in ("bfloat16", "float16") for value in graph.values().values())
        self._rough_update = any(group.optimizer == "Muon" for group in manifest.recipe.groups)

    @staticmethod
    def _prepared(backend: Backend, name: str) -> Any:
        backend.prepare(name)
        return backend.entry(name)

    def _run(self, backend: Backend, names: Iterable[str], given: Mapping[Port, Array]) -> dict[Port, Array]:
        """The outputs of these entry points in turn, with the state after them."""
        known = dict(given)
        results: dict[Port, Array] = {}
        try:
            for name in names:
                graph = self.artifact.graph(name)
                arguments = [backend.accept(known[port.role, port.key], port.value.dtype) for port in graph.arguments()]
                run = self._entry(backend, name)
                try:
                    outputs = run(*arguments)
                except (Fault, ArithmeticError, IndexError, RuntimeError) as error:
                    raise Refused(first_line(error)) from None
                results |= {(port.role, port.key): array for port, array in zip(graph.returned(), outputs, strict=True)}
                if results.get(("fault", "fault"), 0):
                    raise Refused("a guard failed")
                known |= results
                results |= {("state", p.key): backend.read(p.key) for p in graph.outputs if p.role == "state"}
        finally:
            for key, value in self._start.items():
                backend.write(key, backend.accept(value, self.artifact.manifest.state[key].dtype))
        return results

    def _both(self, names: Iterable[str], given: Mapping[Port, Array]) -> tuple[dict[Port, Any], dict[Port, Any]] | str:
        """Raises Refused if the reference has no finite loss for the batch."""
        expected = {port: as_numpy(array) for port, array in self._run(self.expected, names, given).items()}
        if not np.isfinite(expected.get(("loss", "loss"), 0.0)):
            raise Refused("the loss is not finite")
        try:
            return {port: as_numpy(array) for port, array in self._run(self.found, names, given).items()}, expected
        except Refused as error:
            return f"it fails on a batch that the graph takes ({error})"

    def outputs(self, name: str, given: Mapping[Port, Array]) -> str | None:
        """For an entry point that writes nothing."""
        if isinstance(both := self._both([name], given), str):
            return both
        found, expected = both
        norms = {port: _norm(array) for port, array in expected.items()}
        overall = _total(norm for (role, _), norm in norms.items() if role == "gradient")
        relative, noise = (_LOW_PRECISION, 1e-2) if self._rounded else (_RELATIVE, _GRADIENT_NOISE)
        for port, norm in norms.items():
            if not (gap := _gap(found[port], expected[port])) <= relative * norm + noise * (
                overall if port[0] == "gradient" else 0.1
            ):
                return f"in {name}, the {port[0]} {port[1]!r} is off by {gap:.3g}, where its norm is {norm:.3g}"
        return None

    def update(self, given: Mapping[Port, Array]) -> str | None:
        """The update alone, on the reference's own gradients, so that it can be held to rounding."""
        if isinstance(both := self._both(["update"], self._run(self.expected, ["gradients"], given)), str):
            return both
        relative = _LOW_PRECISION if self._rough_update else _RELATIVE
        for (role, key), expected in both[1].items():
            norm = _norm(expected)
            moved = (
                _gap(expected, as_numpy(self._start[key])) if role == "state" and expected.dtype.kind in "fc" else norm
            )
            rounding = 1e-2 if role == "state" and "float16" in self.artifact.manifest.state[key].dtype else 5e-7
            if not (gap := _gap(both[0][role, key], expected)) <= relative * min(moved, 1e30) + rounding * norm:
                return f"given the same gradients, {key!r} after the update is off by {gap:.3g}"
        return None

    def step(self, batch: Mapping[str, Array], in_halves: bool = False) -> str | None:
        given = {("batch", key): array for key, array in batch.items()}
        if isinstance(both := self._both(["gradients", "update"] if in_halves else ["step"], given), str):
            return both
        (found, expected), states = both, self.artifact.manifest.state
        slack = _LOW_PRECISION if self._rounded or self._rough_update else _AVERAGES
        if (
            not _gap(found["loss", "loss"], expected["loss", "loss"])
            <= slack / 10 * abs(expected["loss", "loss"]) + 1e-6
        ):
            return f"the loss is {found['loss', 'loss']:.6g}, where the graph's is {expected['loss', 'loss']:.6g}"
        keys = [key for role, key in expected if role == "state"]
        gaps = {key: _gap(found["state", key], expected["state", key]) for key in keys}
        moved = {key: _gap(expected["state", key], as_numpy(self._start[key])) for key in keys}
        moved = {key: distance if distance < math.inf else 0.0 for key, distance in moved.items()}
        gradients = self._run(self.expected, ["gradients"], given)
        counted = _above_noise({key: as_numpy(array) for (role, key), array in gradients.items() if role == "gradient"})
        new = {key: expected["state", key][real] for key, real in counted.items()}
        off = _total(_gap(found["state", key][real], new[key]) for key, real in counted.items())
        distance = _total(_gap(as_numpy(self._start[key])[real], new[key]) for key, real in counted.items())
        if not off <= max(_WEIGHT_CHANGES, 3 * slack) * distance + 1e-6:
            return "the updated weights differ"
        kinds = {key: key.split("/")[1] if states[key].role in ("optimizer", "accumulator") else "" for key in keys}
        overall = {
            kind: _total(moved[key] for key in keys if kind and kinds[key] == kind) for kind in {*kinds.values()}
        }
        for key in (key for key in keys if not states[key].trained):
            norm = _norm(expected["state", key])
            noise = _AVERAGE_NOISE * overall[kinds[key]] if kinds[key] else 0.1 * _GRADIENT_NOISE
            if not gaps[key] <= slack * moved[key] + noise + 1e-5 * norm:
                return f"{key!r} after the step is off by {gaps[key]:.3g}, where its norm is {norm:.3g}"
        return None

    def everything(self, batch: Mapping[str, Array]) -> str | None:
        given = {("batch", key): array for key, array in batch.items()}
        manifest, problem = self.artifact.manifest, None
        for name in ("gradients", "evaluate", "predict"):
            if name in manifest.entry_points and not problem and _takes(self.artifact, name, batch):
                problem = self.outputs(name, given)
        return problem or self.update(given) or self.step(batch)


def _takes(artifact: Artifact, name: str, batch: Mapping[str, Array]) -> bool:
    signature = artifact.manifest.signatures[SIGNATURE_OF[name]]
    try:
        dimensions(signature, [batch[key].shape for key in signature.tensors])
    except InputError:
        return False
    return True


def at_two_sizes(
    artifact: Artifact, compare: Callable[[Any], str | None], example: Mapping[str, Array] | None
) -> str | None:
    """What ``compare(batch)`` finds at the example's size and at another, on made-up rows if there is no example.

    A ReLU or a maximum that is on its edge can flip with the order of a sum, so a size gets a few batches.
    """
    signature = artifact.manifest.signatures["train"]
    usual = batches.example_dims(signature)
    for dims in (usual, *list(batches.other_dims(signature))[:1]):
        unchecked = "no made-up batch suits the model, so it cannot be checked (add it at build time, with the example)"
        problem = unchecked if dims == usual else None
        for attempt in range(_TRIES):
            rows = dict(example) if example is not None and not attempt else batches.made_up(signature, attempt)
            try:
                if (problem := compare(batches.resampled(signature, rows, dims))) is None:
                    break
            except Refused:
                continue
        if problem:
            return problem
    return None
