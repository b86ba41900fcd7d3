"""The one protocol for building and running: a ``Backend`` describes itself, and opens a ``Runner``.

docs/contributing/backend.md shows how to add one.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

from trainexport.artifact.manifest import Manifest
from trainexport.artifact.reader import Artifact
from trainexport.errors import Error

if TYPE_CHECKING:
    import torch

Array = Any  # a torch.Tensor, or a NumPy array for a backend without torch
Run = Callable[..., Sequence[Array]]
INFERENCE, HALVES = ("evaluate", "predict"), ("gradients", "update")  # the entry points that an export may leave out
DeviceLike: TypeAlias = "str | torch.device"


class StateInDoubt(Error):
    """A call failed where it may have written a part of the state. Such a state is never saved."""


class Runner(Protocol):
    """An artifact's state on one device, and its entry points as functions that run on that state."""

    def prepare(self, name: str) -> None:
        """Read and check whatever ``entry(name)`` will need from the artifact's files, which may go away later."""

    def entry(self, name: str) -> Run:
        """The entry point as a function of its arguments. It updates the state and returns its other outputs.

        A call that fails or is interrupted must leave the state as it was before the call, or as it is after it.
        Where it cannot know that, it raises StateInDoubt.
        """

    def accept(self, value: object, dtype: str) -> Array:
        """A caller's tensor or array as the runner's own. Raises TypeError, saying what it is, if not ``dtype``."""

    def zeros(self, shape: Sequence[int], dtype: str) -> Array:
        """A new tensor of zeros that an entry point can take."""

    def read(self, key: str) -> Array:
        """A copy of one piece of state, contiguous and on the host."""

    def write(self, key: str, value: Array | float) -> None:
        """Replace the values of one piece of state. A number fills it."""

    def save(self, keys: Mapping[str, str], path: Path, metadata: dict[str, str]) -> None:
        """Write a safetensors file that has the state ``keys[name]`` under each name."""


class Backend(ABC):
    """One way to run an artifact, as its folder's ``__init__.py`` describes it.

    Every command imports every description. So a description imports its runner only inside ``open``, its exporter
    only inside ``export``, and nothing else that is slow or may be missing.
    """

    name: str
    """Its folder's name, and what ``load(backend=)`` calls it. In an artifact, its files are under this name too."""

    needs: str
    """The package that must be installed for it to run."""

    framework: Literal["pt", "numpy"]
    """Whether its runner works on torch's tensors or on NumPy's arrays, as safetensors names the two."""

    adds: str = ""
    """What ``export`` adds, in the plural. With this, the command ``trainexport NAME ARTIFACT`` adds them."""

    runs_artifact_code: bool = False
    """Whether its files are code. Such a backend is never chosen unasked, and ``verify --no-native`` skips it."""

    stage_refusal: str = "A stage runs on the fx backend, and takes no other."
    """The error for an attempt to add it to a stage."""

    @abstractmethod
    def open(self, artifact: Artifact, device: DeviceLike) -> Runner:
        """A runner that holds the artifact's initial state. Raises ArtifactError if it cannot run here."""

    def is_in(self, manifest: Manifest) -> bool:
        """Whether the artifact has what ``export`` adds."""
        return not self.adds or any(file.startswith(f"{self.name}/") for file in manifest.files)

    def why_not(self, manifest: Manifest, device: str) -> str:
        """Why it cannot run this artifact here even with its files and its package, or an empty text if it can."""
        return ""

    def has_own_code(self, manifest: Manifest, device: str, entry: str, dims: Mapping[str, int]) -> bool:
        """Whether it runs the entry point itself at these sizes. The check chooses only batches at which it does."""
        return entry in manifest.entry_points

    def fallbacks(self, manifest: Manifest, device: str) -> dict[str, str]:
        """For each entry point that it sometimes has no code for, when: "always", or "unless" and a condition."""
        return {}

    def without_code_for(self, manifest: Manifest, device: str, entry: str, dims: Mapping[str, int]) -> Manifest | None:
        """The manifest by which a call that failed the check falls back, or None if the backend is no use without it.

        A file that it no longer lists is removed.
        """
        return None

    def require_tools(self) -> None:  # noqa: B027  (most exporters need nothing)
        """Raise BuildError if ``export`` needs something that this machine lacks. It is asked before any work."""

    def require_cuda_tools(self) -> None:  # noqa: B027
        """As ``require_tools``, for what an export for CUDA needs on top of those."""

    def export_folder(self, device: str) -> str:
        """The folder in an artifact that an export for this device fills. It is removed first."""
        return f"{self.name}/"

    def export(self, artifact: Artifact, device: str, optional: Collection[str]) -> Manifest:
        """Write its files under ``artifact.folder``, and return the manifest.

        If it keeps a record in the manifest, that is the field of its own name. ``device`` is "cpu" or "cuda:N".
        The caller lists the new files in the manifest, and checks the result against the stored graphs. ``optional``
        names the entry points beside ``step`` that are wanted from a backend which does not export them all.
        """
        return artifact.manifest
