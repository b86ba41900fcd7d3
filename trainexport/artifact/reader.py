"""Reading an artifact. Every file is checked against the manifest before it is parsed."""

import hashlib
import os
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from trainexport.artifact import limits, verifier
from trainexport.artifact.manifest import FORMAT_VERSION, MANIFEST, WEIGHTS, File, Manifest, graph_path
from trainexport.artifact.state import typed_state
from trainexport.artifact.tensors import TensorFile
from trainexport.errors import ArtifactError, first_line
from trainexport.ir.graph import Graph

T = TypeVar("T")
StrPath = str | os.PathLike[str]
_TEXT = (".json", ".py")


class _Header(msgspec.Struct):
    """The part of the manifest that every format version keeps."""

    format: Any = None
    version: Any = None


def is_artifact(folder: Path) -> bool:
    """Whether a folder has a trainexport manifest, of any version."""
    try:
        return msgspec.json.decode((folder / MANIFEST).read_bytes(), type=_Header).format == "trainexport"
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        return False


def describe_file(path: Path) -> File:
    """Text is measured with Unix line ends, so that a git checkout which changed them still matches."""
    digest, size = hashlib.sha256(), 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            if path.suffix in _TEXT:
                chunk = (chunk + file.read(chunk.endswith(b"\r"))).replace(b"\r\n", b"\n")
            digest.update(chunk)
            size += len(chunk)
    return File(size, digest.hexdigest())


class Artifact:
    """An artifact on disk, as a folder or a zip. Opening it reads the manifest alone."""

    def __init__(self, path: StrPath) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ArtifactError(f"Expected the path of an artifact, and found a {type(path).__name__}.")
        self.path = Path(path)
        self.folder, self._zipped = self.path.absolute(), None
        self._graphs: dict[str, Graph] = {}
        self._checked: set[str] = set()
        remedy = "Expected the folder that `trainexport build` wrote."
        if not os.path.exists(self.folder):
            raise ArtifactError(f"{self.path} does not exist. {remedy}")
        if self.folder.is_file():
            from trainexport.artifact.zipped import Zipped

            self._zipped = Zipped(self.path)
            self.folder = self._zipped.folder
        if not os.path.isfile(self._locate(MANIFEST)):
            raise ArtifactError(f"{self.path} is not an artifact: it has no {MANIFEST}. {remedy}")
        self.manifest = self._read_manifest()
        self.state = typed_state(self.manifest)

    def _locate(self, name: str) -> Path:
        if self._zipped:
            self._zipped.unpack(name)
        return self.folder / name

    def damaged(self, name: str, problem: str) -> ArtifactError:
        return ArtifactError(f"{self.path / name}: {problem}. Copy or build the artifact again.")

    def _read_manifest(self) -> Manifest:
        self._require_within(MANIFEST, (self.folder / MANIFEST).stat().st_size, limits.MANIFEST_BYTES)
        data = self._read(MANIFEST)
        header = self._decode(MANIFEST, data, _Header)
        if header.format != "trainexport":
            raise ArtifactError(f"{self.path / MANIFEST} is not a trainexport manifest.")
        if isinstance(header.version, int) and header.version > FORMAT_VERSION:
            raise ArtifactError(
                f"{self.path / MANIFEST} has format version {header.version}, and this trainexport reads "
                f"versions up to {FORMAT_VERSION}. Upgrade trainexport."
            )
        if header.version != FORMAT_VERSION:
            raise self.damaged(MANIFEST, f"{header.version!r} is not a format version")
        manifest = self._decode(MANIFEST, data, Manifest)
        try:
            verifier.check_manifest(manifest)
        except (ValueError, RecursionError) as error:
            raise self.damaged(MANIFEST, str(error)) from None
        return manifest

    def _require_within(self, name: str, size: int, limit: int) -> None:
        if size > limit:
            raise ArtifactError(f"{self.path / name} has {size} bytes, which is over the limit of {limit}.")

    def _read(self, name: str) -> bytes:
        try:
            return (self.folder / name).read_bytes()
        except OSError as error:
            raise self.damaged(name, f"cannot read it ({error.strerror})") from None

    def _decode(self, name: str, data: bytes, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(data, type=kind)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise self.damaged(name, f"it is not valid ({first_line(error)})") from None

    def checked_path(self, name: str) -> Path:
        """Where a file is, once its size and checksum have proved to be the manifest's."""
        path, expected = self._locate(name), self.manifest.files[name]
        try:
            if not path.is_file():
                raise self.damaged(name, "the file is missing")
            if not expected.size <= (size := path.stat().st_size) <= expected.size * (1 + (path.suffix in _TEXT)):
                raise self.damaged(name, f"expected {expected.size} bytes and found {size}")
            if describe_file(path) != expected:
                raise self.damaged(name, "its checksum is not the manifest's, so it was altered or damaged")
        except OSError as error:
            raise self.damaged(name, f"cannot read it ({error.strerror})") from None
        self._checked.add(name)
        return path

    def check_files(self) -> None:
        """Check every file that has not been read yet."""
        for name in self.manifest.files:
            if name not in self._checked:
                self.checked_path(name)

    def read(self, name: str) -> bytes:
        self.checked_path(name)
        return self._read(name)

    def graph(self, entry: str) -> Graph:
        if entry not in self._graphs:
            if entry not in self.manifest.entry_points:
                why = next((text for name, text in self.manifest.unavailable.items() if name == entry), None)
                raise ArtifactError(f"{self.path} cannot {entry}: {why or 'it has no such graph.'}")
            name = graph_path(entry)
            self._require_within(name, self.manifest.files[name].size, limits.GRAPH_BYTES)
            graph = self._decode(name, self.read(name), Graph)
            try:
                verifier.check_entry(entry, graph, self.manifest)
            except ValueError as error:
                raise self.damaged(name, str(error)) from None
            self._graphs[entry] = graph
        return self._graphs[entry]

    def weights(self, framework: str) -> TensorFile:
        """The weights file, with every stored tensor known to be there and of the manifest's type."""
        self.checked_path(WEIGHTS)
        file = TensorFile(self.folder / WEIGHTS, framework)
        file.expect({key: state for key, state in self.manifest.state.items() if state.stored})
        return file
