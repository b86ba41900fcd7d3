"""Reading an artifact. Every file is checked against the manifest before it is parsed."""

import hashlib
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from trainexport.artifact import limits, verifier, versions
from trainexport.artifact.manifest import MANIFEST, WEIGHTS, File, Manifest, graph_path
from trainexport.artifact.state import typed_state
from trainexport.artifact.tensors import TensorFile
from trainexport.errors import ArtifactError, first_line
from trainexport.ir.graph import Graph

T = TypeVar("T")
StrPath = str | os.PathLike[str]
_TEXT = (".json", ".py")


class _Header(msgspec.Struct):
    """The part of the manifest that every format version keeps."""

    format: object = None
    version: object = None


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
                if chunk.endswith(b"\r"):
                    chunk += file.read(1)
                chunk = chunk.replace(b"\r\n", b"\n")
            digest.update(chunk)
            size += len(chunk)
    return File(size, digest.hexdigest())


class Artifact:
    """An artifact on disk, as a folder or a zip. Opening it reads the manifest alone.

    Attributes:
        path: What the caller named.
        folder: Where the files are. For a zip it is a temporary folder.
        manifest: In the newest version's form, as the graphs are. Its ``version`` stays that of the files.
        stored_manifest: The manifest's file, as it is.
        state: The manifest's state, with what each key stands for.
    """

    def __init__(self, path: StrPath) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ArtifactError(f"Expected the path of an artifact, and found a {type(path).__name__}.")
        self.path = Path(path)
        self.folder, self._zipped = self.path.absolute(), None
        self._graphs: dict[str, Graph] = {}
        self._checked: set[str] = set()
        self._sound_entries: set[str] = set()
        self._kept: dict[str, bytes] = {}
        self._weights: dict[str, TensorFile] = {}
        remedy = "Expected the folder that `trainexport build` wrote."
        if not os.path.exists(self.folder):
            raise ArtifactError(f"{self.path} does not exist. {remedy}")
        if self.folder.is_file():
            from trainexport.artifact.zipped import Zipped

            self._zipped = Zipped(self.path)
            self.folder = self._zipped.folder
        if not os.path.isfile(self._locate(MANIFEST)):
            raise ArtifactError(f"{self.path} is not an artifact: it has no {MANIFEST}. {remedy}")
        self._require_within(MANIFEST, (self.folder / MANIFEST).stat().st_size, limits.MANIFEST_BYTES)
        self.stored_manifest = self._read(MANIFEST)
        self.manifest = self._parse_manifest(self.stored_manifest)
        self.state = typed_state(self.manifest)

    def _locate(self, name: str) -> Path:
        if self._zipped:
            self._zipped.unpack(name)
        return self.folder / name

    def damaged(self, name: str, problem: str) -> ArtifactError:
        """The error to raise for one of its files."""
        return ArtifactError(f"{self.path / name}: {problem}. Copy or build the artifact again.")

    def _parse_manifest(self, data: bytes) -> Manifest:
        header = self._decode(MANIFEST, data, _Header)
        if header.format != "trainexport":
            raise ArtifactError(f"{self.path / MANIFEST} is not a trainexport manifest.")
        if not isinstance(header.version, int) or header.version < versions.OLDEST_READABLE:
            raise self.damaged(MANIFEST, f"{header.version!r} is not a format version")
        if header.version > versions.NEWEST_READABLE:
            raise ArtifactError(
                f"{self.path / MANIFEST} has format version {header.version}, and this trainexport reads "
                f"versions up to {versions.NEWEST_READABLE}. Upgrade trainexport."
            )
        manifest = self._decode(MANIFEST, data, Manifest, versions.upgrades_from(header.version, "manifest"))
        try:
            verifier.check_manifest(manifest)
        except (ValueError, RecursionError) as error:
            raise self.damaged(MANIFEST, str(error)) from error
        return manifest

    def _require_within(self, name: str, size: int, limit: int) -> None:
        if size > limit:
            raise ArtifactError(f"{self.path / name} has {size} bytes, which is over the limit of {limit}.")

    def _read(self, name: str) -> bytes:
        try:
            return (self.folder / name).read_bytes()
        except OSError as error:
            raise self.damaged(name, f"cannot read it ({error.strerror})") from error

    def _decode(self, name: str, data: bytes, kind: type[T], upgrades: Sequence[versions.Upgrade] = ()) -> T:
        try:
            return msgspec.json.decode(versions.upgraded(data, upgrades), type=kind)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise self.damaged(name, f"it is not valid ({first_line(error)})") from error

    def checked_path(self, name: str) -> Path:
        """Where a file is, once its size and checksum have proved to be the manifest's."""
        path, expected = self._locate(name), self.manifest.files[name]
        try:
            if not path.is_file():
                raise self.damaged(name, "the file is missing")
            largest = 2 * expected.size if path.suffix in _TEXT else expected.size  # each LF may be a CRLF
            if not expected.size <= (size := path.stat().st_size) <= largest:
                raise self.damaged(name, f"expected {expected.size} bytes and found {size}")
            if describe_file(path) != expected:
                raise self.damaged(name, "its checksum is not the manifest's, so it was altered or damaged")
        except OSError as error:
            raise self.damaged(name, f"cannot read it ({error.strerror})") from error
        self._checked.add(name)
        return path

    def check_files(self) -> None:
        """Check every file that has not been read yet."""
        for name in self.manifest.files:
            if name not in self._checked:
                self.checked_path(name)

    def read(self, name: str) -> bytes:
        """A listed file's bytes, once it has proved to be whole."""
        if name in self._kept:
            return zlib.decompress(self._kept[name])
        self.checked_path(name)
        return self._read(name)

    def keep(self, name: str) -> None:
        """Hold a file in memory, compressed, so that ``read`` gives it even after the folder has been replaced."""
        if name not in self._kept:
            self._kept[name] = zlib.compress(self.read(name), level=1)

    def set_aside(self, entry: str) -> None:
        """Keep a graph's file in place of its objects, which take far more memory, until it is asked for."""
        self.keep(graph_path(entry))
        self._graphs.pop(entry, None)

    def graph(self, entry: str) -> Graph:
        """An entry point's graph, upgraded and checked against the manifest."""
        if entry not in self._graphs:
            if entry not in self.manifest.entry_points:
                why = next((text for name, text in self.manifest.unavailable.items() if name == entry), None)
                raise ArtifactError(f"{self.path} cannot {entry}: {why or 'it has no such graph.'}")
            name = graph_path(entry)
            self._require_within(name, self.manifest.files[name].size, limits.GRAPH_BYTES)
            graph = self._decode(name, self.read(name), Graph, versions.upgrades_from(self.manifest.version, "graph"))
            try:
                if entry not in self._sound_entries:
                    verifier.check_entry(entry, graph, self.manifest)
            except ValueError as error:
                raise self.damaged(name, str(error)) from error
            self._sound_entries.add(entry)
            self._graphs[entry] = graph
        return self._graphs[entry]

    def weights(self, framework: str) -> TensorFile:
        """The weights file, with every stored tensor known to be there and of the manifest's type. It stays open."""
        if framework not in self._weights:
            file = TensorFile(self.checked_path(WEIGHTS), framework)
            file.expect({key: state for key, state in self.manifest.state.items() if state.stored})
            self._weights[framework] = file
        return self._weights[framework]
