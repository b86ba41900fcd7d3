"""A compiled step beside the graph that it was compiled from."""

from typing import Any

import torch
from torch import Tensor

from trainexport.artifact.manifest import slot_state
from trainexport.artifact.reader import Artifact
from trainexport.builder.check import batches, compare
from trainexport.errors import BuildError, Fault
from trainexport.runtime.fx import FxBackend
from trainexport.runtime.native import NativeBackend

_TRIES = 4
# An update magnifies rounding: Adam takes a full step on a gradient that is pure noise. So the weights' changes are
# compared loosely and all together, and the optimizer's averages, which follow the gradients, one by one.
_WEIGHT_CHANGES, _AVERAGES, _NOISE, _LOW_PRECISION = 0.1, 5e-3, 1e-4, 0.1


def _step(backend: FxBackend, run: Any, start: dict[str, Tensor], batch: list[Tensor]) -> list[Tensor] | None:
    for key, tensor in start.items():
        backend.write(key, tensor)
    try:
        return list(run(*batch))
    except (Fault, IndexError, RuntimeError):
        return None


def _problem(artifact: Artifact, start: dict[str, Tensor], found: FxBackend, expected: FxBackend, slack: float) -> str | None:
    trained = [key for key, state in artifact.manifest.state.items() if state.trained]
    moved = {key: compare.norm(expected.state[key].double() - start[key].double()) if not start[key].is_complex() else compare.norm(expected.state[key] - start[key]) for key in start}
    kinds = {key: key.split("/")[1] if key.startswith(slot_state("", "")[:10]) else key.rpartition("/")[0] for key in start}
    overall = {kind: sum(moved[key] ** 2 for key in start if kinds[key] == kind) ** 0.5 for kind in set(kinds.values())}
    gaps = sum(compare.norm(found.state[key] - expected.state[key]) ** 2 for key in trained) ** 0.5
    if not gaps <= max(_WEIGHT_CHANGES, 3 * slack) * sum(moved[key] ** 2 for key in trained) ** 0.5 + 1e-6:
        return "the updated weights differ"
    for key in start.keys() - set(trained):
        size = compare.norm(expected.state[key])
        allowed = slack * moved[key] + _NOISE * overall[kinds[key]] * bool(kinds[key]) + 1e-5 * size
        if problem := compare.difference(found.state[key], expected.state[key], allowed, size):
            return f"{key!r} {problem.replace('eager', 'the graph')}"
    return None


def against_graphs(artifact: Artifact, device: torch.device, example: dict[str, Tensor] | None) -> None:
    """Raise BuildError unless a step on both backends, from one state, agrees at each of two sizes.

    A ReLU or a maximum that is on its edge can flip with the order of a sum, so a size gets a few batches.
    """
    signature, graph = artifact.manifest.signatures["train"], artifact.graph("step")
    native, plain = NativeBackend(artifact, device), FxBackend(artifact, device)
    native.prepare("step")
    compiled, generated = native.entry("step"), plain.entry("step")
    start = {port.key: plain.state[port.key].clone() for port in graph.outputs if port.role == "state"}
    rounded = any(value.dtype in ("bfloat16", "float16") for value in graph.values().values())
    rounded = rounded or any(group.optimizer == "Muon" for group in artifact.manifest.recipe.groups)
    slack = _LOW_PRECISION if rounded else _AVERAGES
    loss = next(n for n, port in enumerate(graph.returned()) if port.role == "loss")
    for dims in (batches.example_dims(signature), *list(batches.other_dims(signature))[:1]):
        problem = None
        for attempt in range(_TRIES):
            rows = example if example is not None and not attempt else batches.made_up(signature, attempt)
            batch = [tensor.to(device).contiguous() for tensor in batches.resampled(signature, rows, dims).values()]
            expected = _step(plain, generated, start, batch)
            if expected is None or not expected[loss].isfinite():
                continue
            found = _step(native, compiled, start, batch)
            if found is None or not torch.allclose(found[loss], expected[loss], rtol=slack / 10, atol=1e-6):
                problem = "the loss differs" if found else "it fails on a batch that the graph takes"
            else:
                problem = _problem(artifact, start, native, plain, slack)
            if problem is None:
                break
        else:
            problem = problem or (None if dims != batches.example_dims(signature) else "no made-up batch suits the model, so it cannot be checked (build with native=True, which has the example)")
        if problem:
            raise BuildError(f"The compiled step cannot be trusted: {problem}. Use the fx backend for this model.")
