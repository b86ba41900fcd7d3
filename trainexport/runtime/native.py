"""The native backend: entry points compiled ahead of time by AOTInductor. It needs no compiler to load.

The entry points that were not compiled run as on the fx backend, over the same state.
"""

from collections.abc import Sequence
from typing import Any

import torch

from trainexport.artifact.reader import Artifact
from trainexport.errors import ArtifactError, first_line
from trainexport.lowering import torch_internals
from trainexport.runtime import machine
from trainexport.runtime.backend import Run
from trainexport.runtime.fx import FxBackend, find_device


def gpu_capability(device: torch.device) -> str | None:
    return ".".join(map(str, torch.cuda.get_device_capability(device))) if device.type == "cuda" else None


class NativeBackend(FxBackend):
    def __init__(self, artifact: Artifact, device: Any) -> None:
        device = find_device(device)
        native = artifact.manifest.native.get(device.type)
        option = " --device cuda" if device.type == "cuda" else ""
        remedy = f"Run `trainexport compile {artifact.path}{option}` on this machine, or use backend='fx'."
        if native is None:
            raise ArtifactError(f"{artifact.path} has no native library for {device.type}. {remedy}")
        if why := machine.why_unusable(native, str(torch.__version__), gpu_capability(device)):
            raise ArtifactError(f"Cannot load the native library of {artifact.path}: {why}. {remedy}")
        self._files: dict[str, str] = dict(native.files.items())
        self._libraries: dict[str, Any] = {}
        self._remedy = remedy
        super().__init__(artifact, device)

    def prepare(self, name: str) -> None:
        super().prepare(name)
        if name not in self._files:
            return
        path = self.artifact.checked_path(self._files[name])
        try:
            self._libraries[name] = torch_internals.load_native(
                str(path), self.device.index if self.device.type == "cuda" else -1
            )
        except RuntimeError as error:
            raise ArtifactError(f"Cannot load {path}: {first_line(error)}. {self._remedy}") from error

    def entry(self, name: str) -> Run:
        if name not in self._libraries:
            return super().entry(name)
        library = self._libraries[name]
        state = [self.state[port.key] for port in self.artifact.graph(name).inputs if port.role == "state"]

        def run(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
            with torch_internals.kernels_only():
                results: Sequence[torch.Tensor] = library.boxed_run([*state, *tensors])
                return results

        return run
