"""A backend as a side: the very code that a trainer would run."""

import contextlib
import functools
from collections.abc import Iterator

import numpy as np

from trainexport.artifact.reader import Artifact
from trainexport.backends import registry
from trainexport.backends.protocol import Array, Backend, Run, StateInDoubt
from trainexport.errors import Fault, first_line
from trainexport.verify.sides import Call, Dims, Refused, Values


def _as_array(value: Array) -> np.ndarray:
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    from trainexport.verify.tensors import as_array

    return as_array(value)


@contextlib.contextmanager
def computing_as_cpu() -> Iterator[None]:
    """On a GPU, torch would round factors to TF32, and fused attention would draw dropout masks of its own."""
    from trainexport._torch.switches import without_tf32
    from trainexport.backends.fx.lowering import same_masks_as_cpu

    with without_tf32(), same_masks_as_cpu():
        yield


class BackendSide:
    """One backend's runner, on one device."""

    def __init__(self, artifact: Artifact, backend: Backend, device: str) -> None:
        self.name = f"{backend.name} on {device}"
        self._artifact, self._runner = artifact, registry.open_runner(backend, artifact, device)
        self._has_own_code = functools.partial(backend.has_own_code, artifact.manifest, device)
        self._entry = functools.cache(self._prepared)
        self._is_torch_on_gpu = backend.framework == "pt" and device != "cpu"

    def _prepared(self, entry: str) -> Run:
        self._runner.prepare(entry)
        return self._runner.entry(entry)

    def runs(self, entry: str, dims: Dims) -> bool:
        """What a backend has no code for would run as on fx, and prove nothing."""
        return self._has_own_code(entry, dims)

    def in_float64(self) -> None:
        return None

    def run(self, call: Call) -> Values:
        with computing_as_cpu() if self._is_torch_on_gpu else contextlib.nullcontext():
            return self._results(call)

    def _results(self, call: Call) -> Values:
        runner, graph = self._runner, self._artifact.graph(call.entry)
        for port in graph.inputs:
            if port.role == "state" and port.key in call.state and not call.continues:
                runner.write(port.key, runner.accept(call.state[port.key], port.value.dtype))
        arguments = [runner.accept(call.given[port.role, port.key], port.value.dtype) for port in graph.arguments()]
        try:
            outputs = self._entry(call.entry)(*arguments)
        except Fault as fault:
            raise Refused(f"its guard {fault.number} fails") from None
        except (ArithmeticError, IndexError, RuntimeError, StateInDoubt) as error:
            raise Refused(first_line(error)) from error
        results: Values = {(p.role, p.key): _as_array(each) for p, each in zip(graph.returned(), outputs, strict=True)}
        if number := int(results.get(("fault", "fault"), 0)):
            raise Refused(f"its guard {number} fails")
        return results | {("state", p.key): _as_array(runner.read(p.key)) for p in graph.outputs if p.role == "state"}
