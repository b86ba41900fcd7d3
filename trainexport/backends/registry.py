"""The list of backends, and all that follows from it. It imports their descriptions, but no runner or exporter."""

from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec

from trainexport._torch.versions import explaining_missing_names
from trainexport.artifact.manifest import Manifest
from trainexport.artifact.reader import Artifact
from trainexport.backends.protocol import Backend, DeviceLike, Runner
from trainexport.errors import ArtifactError, InputError, suggest

# The folders beside this file. Each one's ``__init__.py`` has a ``BACKEND``.
_FOLDERS = (
    "fx",
    "native",
    "onnx",
)

BACKENDS: tuple[Backend, ...] = tuple(import_module(f"trainexport.backends.{name}").BACKEND for name in _FOLDERS)
DEFAULT = "fx"  # it runs every artifact, and it alone runs a stage


def find(name: str) -> Backend:
    """The backend of this name. Raises InputError if there is none."""
    for backend in BACKENDS:
        if backend.name == name:
            return backend
    names = tuple(backend.name for backend in BACKENDS)
    raise InputError(f"Expected the backend to be one of {names}, and found {name!r}.{suggest(str(name), names)}")


def in_words(backends: Iterable[Backend]) -> str:
    """Their names as a choice, such as "fx, native or onnx"."""
    *others, last = (backend.name for backend in backends)
    return f"{', '.join(others)} or {last}" if others else last


def is_installed(package: str) -> bool:
    return find_spec(package) is not None


def why_not(backend: Backend, manifest: Manifest, device: str = "cpu") -> str:
    """Why a backend cannot run an artifact here, or an empty text if it can. A GPU's own kind is checked at load."""
    if manifest.kind == "stage" and backend.name != DEFAULT:
        return f"a stage runs on the {DEFAULT} backend"
    if reason := backend.why_not(manifest, device):
        return reason
    return "" if is_installed(backend.needs) else f"{backend.needs} is not installed"


def first_usable(artifact: Artifact) -> Backend:
    """The first backend that can run an artifact on this CPU without running code from it."""
    reasons = {each: why_not(each, artifact.manifest) for each in BACKENDS if not each.runs_artifact_code}
    for backend, reason in reasons.items():
        if not reason:
            return backend
    raise ArtifactError(f"No backend can run {artifact.path} here: {', and '.join(reasons.values())}.")


@explaining_missing_names(ArtifactError)
def open_runner(backend: Backend, artifact: Artifact, device: DeviceLike) -> Runner:
    """The backend's runner for an artifact, or an ArtifactError that says what is missing."""
    try:
        return backend.open(artifact, device)
    except ImportError as error:
        if is_installed(backend.needs):
            raise
        others = "".join(f" The {each.name} backend does not." for each in BACKENDS if each.needs != backend.needs)
        raise ArtifactError(
            f"The {backend.name} backend needs {backend.needs}, which is not installed.{others}"
        ) from error
