"""The native backend: entry points compiled ahead of time by AOTInductor. It needs no compiler to load.

Entry points that were not compiled, and sizes that the compiler assumed away, run as on the fx backend,
over the same state.
"""

import functools
from collections.abc import Callable, Sequence

import torch

from trainexport._torch import running
from trainexport.artifact.reader import Artifact
from trainexport.backends import threads
from trainexport.backends.devices import find_device, gpu_capability
from trainexport.backends.fx.runner import FxRunner, on_threads
from trainexport.backends.native import calls, machine  # noqa: F401 (calls registers what a library calls back)
from trainexport.backends.protocol import DeviceLike, Run
from trainexport.errors import ArtifactError, first_line


class NativeRunner(FxRunner):
    """The fx backend's state, with a compiled library for each entry point and size that has one."""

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
        super().__init__(artifact, device)

    def channels_last_state(self) -> Sequence[str]:
        return self._native.channels_last

    def prepare(self, name: str) -> None:
        super().prepare(name)
        self.artifact.check_files()  # before any of its code is mapped
        for library in (library for library in self._native.libraries if library.entry == name):
            path = self.artifact.checked_path(library.file)
            try:
                index = self.device.index if self.device.type == "cuda" else -1
                self._loaded[library.file] = running.load_native(str(path), index).boxed_run
            except RuntimeError as error:
                raise ArtifactError(f"Cannot load {path}: {first_line(error)}. {self._remedy}") from error

    def entry(self, name: str) -> Run:
        if not any(library.entry == name for library in self._native.libraries):
            return super().entry(name)
        graph = self.artifact.graph(name)
        state = [self.state[port.key] for port in graph.inputs if port.role == "state"]
        generated = functools.cache(functools.partial(self.generated, name))
        autocast_is_on = running.autocast_is_on  # looked up once, as a tiny step feels it

        def choose(dims: dict[str, int], small: bool) -> Run:
            library = machine.library_for(self._native, name, dims)
            if library is None:
                return on_threads(generated(), small)
            compiled = self._loaded[library.file]

            def run(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
                if not autocast_is_on():  # no input needs a gradient, so autograd records nothing either
                    return compiled([*state, *tensors])
                with running.kernels_only():
                    return compiled([*state, *tensors])

            return on_threads(run, small)

        return threads.by_size(graph, self._on_cpu, choose)
