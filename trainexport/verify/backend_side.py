"""A backend as a side: the very code that a trainer would run."""

import functools

import numpy as np

from trainexport.artifact.reader import Artifact
from trainexport.backends.protocol import Array, Run, open_backend
from trainexport.errors import Fault, first_line
from trainexport.ir import sizes
from trainexport.verify.sides import Call, Dims, Refused, Values


def _as_array(value: Array) -> np.ndarray:
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    from trainexport.verify.tensors import as_array

    return as_array(value)


class BackendSide:
    def __init__(self, artifact: Artifact, backend: str, device: str) -> None:
        self.name = f"{backend} on {device}"
        self._artifact, self._backend = artifact, open_backend(artifact, backend, device)
        self._native = None
        if backend == "native":
            self._native = artifact.manifest.native["cpu" if device == "cpu" else "cuda"]
        self._entry = functools.cache(self._prepared)

    def _prepared(self, entry: str) -> Run:
        self._backend.prepare(entry)
        return self._backend.entry(entry)

    def runs(self, entry: str, dims: Dims) -> bool:
        """What the native library does not cover would run as on fx, and prove nothing."""
        if self._native is None:
            return entry in self._artifact.manifest.entry_points
        libraries = (library for library in self._native.libraries if library.entry == entry)
        return any(all(sizes.evaluate(each, dims) for each in library.conditions) for library in libraries)

    def in_float64(self) -> None:
        return None

    def run(self, call: Call) -> Values:
        backend, graph = self._backend, self._artifact.graph(call.entry)
        for port in graph.inputs:
            if port.role == "state" and port.key in call.state:
                backend.write(port.key, backend.accept(call.state[port.key], port.value.dtype))
        arguments = [backend.accept(call.given[port.role, port.key], port.value.dtype) for port in graph.arguments()]
        try:
            outputs = self._entry(call.entry)(*arguments)
        except Fault as fault:
            raise Refused(f"its guard {fault.number} fails") from None
        except (ArithmeticError, IndexError, RuntimeError) as error:
            raise Refused(first_line(error)) from error
        results: Values = {(p.role, p.key): _as_array(each) for p, each in zip(graph.returned(), outputs, strict=True)}
        if number := int(results.get(("fault", "fault"), 0)):
            raise Refused(f"its guard {number} fails")
        return results | {("state", p.key): _as_array(backend.read(p.key)) for p in graph.outputs if p.role == "state"}
