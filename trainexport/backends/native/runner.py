"""The native backend: entry points compiled ahead of time by AOTInductor. It needs no compiler to load.

Entry points that were not compiled, and sizes that the compiler assumed away, run as on the fx backend,
over the same state, and the log says so.
"""

import contextlib
import functools
import logging
import signal
import threading
from collections.abc import Callable, Mapping, Sequence

import torch

from trainexport._torch import running
from trainexport.artifact.reader import Artifact
from trainexport.backends import threads
from trainexport.backends.devices import find_device, gpu_capability
from trainexport.backends.fx import lowering
from trainexport.backends.fx.runner import FxRunner, on_gpu, on_threads
from trainexport.backends.graphs import runnable_graph
from trainexport.backends.native import calls, machine  # noqa: F401 (calls registers what a library calls back)
from trainexport.backends.protocol import INFERENCE, DeviceLike, Run, StateInDoubt
from trainexport.errors import ArtifactError, Fault, first_line

_log = logging.getLogger("trainexport.native")


def _holding_ctrl_c(run: Run) -> Run:
    """Ctrl-C waits for the call's end. Raised in a kernel that is called back in Python, it would fail the library."""

    def held(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        handler, pressed = signal.getsignal(signal.SIGINT), []
        if not callable(handler) or threading.current_thread() is not threading.main_thread():
            return run(*tensors)
        try:
            signal.signal(signal.SIGINT, lambda number, frame: pressed.append(frame))
            results = run(*tensors)
        finally:
            signal.signal(signal.SIGINT, handler)
        if pressed:
            handler(signal.SIGINT, pressed[0])
        return results

    return held


class NativeRunner(FxRunner):
    """The fx backend's state, with a compiled library for each entry point and size that has one."""

    keeps_scalars_on_host = False  # a library is compiled for inputs that are all on its device

    def __init__(self, artifact: Artifact, device: DeviceLike) -> None:
        device = find_device(device)
        native = machine.compiled_for(artifact.manifest, device.type)
        option = " --device cuda" if device.type == "cuda" else ""
        remedy = f"Run `trainexport compile {artifact.path}{option}` on this machine, or use backend='fx'."
        if native is None:
            raise ArtifactError(f"{artifact.path} has no native library for {device.type}. {remedy}")
        if why := machine.why_unusable(native, str(torch.__version__), gpu_capability(device)):
            raise ArtifactError(f"Cannot load the native library of {artifact.path}: {why}. {remedy}")
        self._native = native
        self._loaded: dict[str, Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]] = {}
        self._remedy = remedy
        self._told: set[str] = set()
        super().__init__(artifact, device)

    def channels_last_state(self) -> Sequence[str]:
        return self._native.channels_last

    def prepare(self, name: str) -> None:
        super().prepare(name)
        self.artifact.check_files()  # before any of its code is mapped
        for library in (library for library in self._native.libraries if library.entry == name):
            path = self.artifact.checked_path(library.file)
            try:
                self._loaded[library.file] = self._load(str(path))
            except RuntimeError as error:
                raise ArtifactError(f"Cannot load {path}: {first_line(error)}. {self._remedy}") from error

    def _load(self, path: str) -> Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]:
        if self._on_cpu:
            return running.load_native(path, -1).boxed_run
        with torch.cuda.device(self.device):  # a library makes its device the current one as it loads
            return running.load_native(path, self.device.index).boxed_run

    def _failing_guard(self, name: str, tensors: Sequence[torch.Tensor]) -> int:
        """The number of the guard that refuses these arguments, or 0. It runs as on fx, on a copy of the state."""
        graph = runnable_graph(self.artifact, name)
        written = {port.key for port in graph.outputs if port.role == "state"}
        try:
            with running.kernels_only():
                copies = self.state | {key: self.state[key].clone() for key in written}
                results = lowering.lower(graph, copies, self.device)(*tensors)
        except Fault as fault:
            return fault.number
        return next(
            (int(each) for port, each in zip(graph.returned(), results, strict=True) if port.role == "fault"), 0
        )

    def _explain(self, error: RuntimeError, name: str, tensors: Sequence[torch.Tensor]) -> Exception:
        """A library does not say why it failed, or how far it came. But it writes nothing if a guard fails."""
        with contextlib.suppress(Exception, KeyboardInterrupt):  # whatever ends the search, the doubt remains
            if number := self._failing_guard(name, tensors):
                return Fault(number)
        return StateInDoubt(
            f"The native library failed, perhaps for lack of memory ({first_line(error)}). "
            "The fx backend would name the cause."
        )

    def _tell_of_fallback(self, name: str, dims: Mapping[str, int]) -> None:
        """Once for each entry point. It is a warning where compiling could have covered the call."""
        if name in self._told:
            return
        self._told.add(name)
        if dims:
            sizes = ", ".join(f"{dim} = {size}" for dim, size in dims.items())
            why = f"With {sizes}, {name} runs as on fx, as it does {machine.fallbacks(self._native, [name])[name]}"
        else:
            why = f"The native library has no {name}, so that runs as on fx"
        remedy = " `trainexport compile --parallel` adds it." if name == "update" else ""
        level = logging.WARNING if name in ("step", "update", *INFERENCE) else logging.INFO
        _log.log(level, "%s. The results are right, at fx's speed.%s", why, remedy)

    def entry(self, name: str) -> Run:
        if not any(library.entry == name for library in self._native.libraries):
            self._tell_of_fallback(name, {})
            return super().entry(name)
        graph = self.artifact.graph(name)
        state = [self.state[port.key] for port in graph.inputs if port.role == "state"]
        generated = functools.cache(functools.partial(self.generated, name))
        autocast_is_on = running.autocast_is_on  # looked up once, as a tiny step feels it

        def choose(dims: dict[str, int], small: bool) -> Run:
            library = machine.library_for(self._native, name, dims)
            if library is None:
                self._tell_of_fallback(name, dims)
                return on_threads(generated(), small)
            compiled = self._loaded[library.file]

            def run(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
                try:
                    if not autocast_is_on():  # no input needs a gradient, so autograd records nothing either
                        return compiled([*state, *tensors])
                    with running.kernels_only():
                        return compiled([*state, *tensors])
                except RuntimeError as error:
                    raise self._explain(error, name, tensors) from error

            if small:  # such a step would feel the cost of holding Ctrl-C
                return on_threads(run, small)
            return _holding_ctrl_c(run if self._on_cpu else on_gpu(run, self.device))

        return threads.by_size(graph, self._on_cpu, choose)
