"""What a backend gives the Trainer: a home for the state, and graphs that run on it."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from trainexport._torch.versions import explaining_missing_names
from trainexport.artifact.reader import Artifact
from trainexport.errors import ArtifactError, InputError, suggest

Array = Any  # a torch.Tensor, or a NumPy array for a backend without torch
Run = Callable[..., Sequence[Array]]

BACKENDS = ("fx", "native", "onnx")


class Backend(Protocol):
    framework: str  # as safetensors names it

    def prepare(self, name: str) -> None:
        """Read and check whatever ``entry(name)`` will need from the artifact's files."""
        ...

    def entry(self, name: str) -> Run:
        """The entry point as a function of its arguments. It updates the state and returns its other outputs."""
        ...

    def accept(self, value: Any, dtype: str) -> Array:
        """A caller's tensor or array as the backend's own. Raises TypeError, saying what it is, if not ``dtype``."""
        ...

    def zeros(self, shape: Sequence[int], dtype: str) -> Array: ...

    def read(self, key: str) -> Array:
        """A copy of one piece of state, contiguous and on the host."""
        ...

    def write(self, key: str, value: Array | float) -> None: ...

    def save(self, keys: Mapping[str, str], path: Path, metadata: dict[str, str]) -> None:
        """Write a safetensors file that has the state ``keys[name]`` under each name."""
        ...


@explaining_missing_names(ArtifactError)
def open_backend(artifact: Artifact, name: str, device: Any) -> Backend:
    if name in ("fx", "native") and importlib.util.find_spec("torch") is None:
        raise ArtifactError(f"The {name} backend needs torch, which is not installed. The onnx backend does not.")
    if name == "fx":
        from trainexport.backends.fx.runner import FxBackend

        return FxBackend(artifact, device)
    if name == "native":
        from trainexport.backends.native.runner import NativeBackend

        return NativeBackend(artifact, device)
    if name == "onnx":
        from trainexport.backends.onnx.runner import OnnxBackend

        return OnnxBackend(artifact, device)
    raise InputError(f"Expected the backend to be one of {BACKENDS}, and found {name!r}.{suggest(str(name), BACKENDS)}")
