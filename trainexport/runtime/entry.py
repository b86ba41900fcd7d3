"""One entry point, ready to call: checks before the graph runs, and a clear error if it reports a fault."""

import functools
import re
from collections.abc import Mapping, Sequence

from trainexport._torch.versions import explaining_missing_names
from trainexport.artifact.manifest import SEED, signature_name, takes_batch
from trainexport.artifact.reader import Artifact
from trainexport.backends.protocol import Array, Run, Runner, StateInDoubt
from trainexport.errors import ArtifactError, Fault, InputError, first_line
from trainexport.ir.graph import Graph
from trainexport.runtime.inputs import InputChecker
from trainexport.runtime.result import Layout

# How torch and ONNX Runtime word a failure of the GPU or of one of its libraries, and a lack of memory.
_DEVICE_FAILURE = re.compile(
    r"(cuda|cuda driver|cublas|cudnn|cufft|curand|cusolver|cusparse|nccl|nvrtc)\w*[ _](error|failure|status)"
    r"|cudnn (algorithm|frontend)|unable to find an engine",
    re.IGNORECASE,
)
_NO_MEMORY = re.compile(r"memory|bad.alloc", re.IGNORECASE)


class Entry:
    """One entry point on one runner.

    ``check`` turns a call's arguments into tensors, ``run`` runs the graph on them, and ``layout`` names the results.
    ``draws`` says whether the graph makes random draws. ``left_in_doubt`` says that a call has failed which may have
    written a part of the state.
    """

    def __init__(self, artifact: Artifact, runner: Runner, name: str) -> None:
        graph = artifact.graph(name)  # it says why, if there is none
        self._artifact, self._runner, self._name = artifact, runner, name
        self.signature = artifact.manifest.signatures[signature_name(name)]
        self.check = InputChecker(self.signature, runner.accept)
        positions: dict[str, dict[str, int]] = {}
        for position, port in enumerate(graph.returned()):
            positions.setdefault(port.role, {})[port.key] = position
        writes_state = any(port.role == "state" for port in graph.outputs)
        self.layout = Layout(positions, self.signature.outputs, writes_state)
        self.draws = any(port.role == "state" and port.key == SEED for port in graph.inputs)
        self._fault = positions.get("fault", {}).get("fault")
        self.left_in_doubt = False

    @property
    def graph(self) -> Graph:
        return self._artifact.graph(self._name)

    @functools.cached_property
    def _run(self) -> Run:
        """Made at the first call. Lowering runs a graph's constant parts, and loading must run nothing."""
        with explaining_missing_names(ArtifactError):
            run = self._runner.entry(self._name)
        self._artifact.set_aside(self._name)
        return run

    def __call__(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Sequence[Array]:
        """Run the graph on a caller's batch."""
        return self.checked_run(self.check(args, kwargs))

    def run(self, *tensors: Array) -> Sequence[Array]:
        """Run the graph on tensors that need no check."""
        run = self._run
        try:
            return run(*tensors)
        except (RuntimeError, StateInDoubt) as error:
            self._raise_if_in_doubt(error)
            raise

    def _raise_if_in_doubt(self, error: Exception) -> None:
        """A GPU reports a failure late, so it may come from any kernel, one that writes the state included."""
        if isinstance(error, StateInDoubt):
            problem = str(error)
        elif _DEVICE_FAILURE.search(str(error)):
            problem = f"The device failed: {first_line(error).rstrip('.')}."
        else:
            return
        self.left_in_doubt = True
        raise StateInDoubt(f"{problem} The state may be half updated, so go on from a checkpoint.") from error

    def checked_run(self, tensors: Sequence[Array]) -> Sequence[Array]:
        """``run``, with an InputError if the graph reports a fault."""
        run = self._run
        try:
            results = run(*tensors)
            number = 0 if self._fault is None else results[self._fault].item()  # a GPU may report its failure here
        except Fault as fault:
            raise self._explain(fault.number, tensors) from None
        except (ArithmeticError, IndexError, RuntimeError, StateInDoubt) as error:
            self._raise_if_in_doubt(error)
            if _NO_MEMORY.search(str(error)):
                raise
            raise InputError(f"The model failed on this batch: {first_line(error)}") from error
        if number:
            raise self._explain(int(number), tensors)
        return results

    def _explain(self, number: int, tensors: Sequence[Array]) -> InputError:
        """The error for the guard of this number, with the range of each input that it tests."""
        if not 0 < number <= len(self.signature.guards):
            return InputError("The graph refused this batch. Nothing has changed.")
        guard = self.signature.guards[number - 1]
        batch = dict(zip(self.signature.tensors, tensors, strict=False)) if takes_batch(self._name) else {}
        ranges = [
            f"{key!r} holds values from {batch[key].min().item():g} to {batch[key].max().item():g}"
            for key in guard.inputs
            if key in batch and 0 not in batch[key].shape
        ]
        found = f" In this batch {', and '.join(ranges)}." if ranges else ""
        return InputError(f"{guard.problem}{found} Nothing has changed.")
