"""A checkpoint: one safetensors file with the state that training changes, and a header in its metadata."""

import hashlib
import os
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, Literal

import msgspec
from safetensors import SafetensorError

from trainexport.artifact import atomic
from trainexport.artifact.manifest import MANIFEST, WEIGHTS, Manifest, Sha256
from trainexport.artifact.tensors import TensorFile
from trainexport.errors import ArtifactError, InputError, first_line
from trainexport.ir.graph import Record

KEY = "trainexport"  # of the header, in the file's metadata
VERSION = 1  # of the checkpoint's own layout, whatever the artifact's version is
_UNSEALED = "0" * 64
_OPENING_ATTEMPTS = 100


class Header(Record, frozen=True):
    """What a checkpoint says about itself.

    Attributes:
        format: Marks the file as a checkpoint.
        version: The version of the checkpoint format, which is apart from that of the artifact.
        artifact: The ``id`` of the artifact whose state this is.
        sha256: The digest of the whole file as it was while this field held 64 zeros.
        notes: Any JSON that the caller saved with it, such as a position in the data.
    """

    format: Literal["trainexport-checkpoint"]
    version: int
    artifact: Sha256
    sha256: Sha256
    notes: dict[str, Any] = {}


def changing_keys(manifest: Manifest) -> list[str]:
    """The state that every checkpoint holds. It may also hold frozen weights that were replaced."""
    return [key for key, state in manifest.state.items() if state.written or state.role in ("optimizer", "random")]


def _digest(file: BinaryIO, recorded: str) -> tuple[str, int]:
    """The digest with zeros in place of the recorded one, and where that stands."""
    start = file.read(8)
    start += file.read(int.from_bytes(start, "little"))
    at = max(start.find(recorded.encode(), start.find(b"sha256")), 0)
    digest = hashlib.sha256(start[:at] + _UNSEALED.encode() + start[at + 64 :])
    while chunk := file.read(1 << 20):
        digest.update(chunk)
    return digest.hexdigest(), at


def check_destination(path: Path) -> None:
    """Refuse a folder, and a file that belongs to an artifact."""
    if path.is_dir():
        raise InputError(f"Expected the path of a file to write, and {path} is a folder.")
    if path.name in (WEIGHTS, MANIFEST) and (path.parent / MANIFEST).exists():
        raise InputError(f"{path} is part of an artifact, which writing there would destroy. Choose another path.")


def write_safetensors(path: Path, save: Callable[[Path], None]) -> None:
    """``save`` writes a file, which then takes the path's place."""
    check_destination(path)
    try:
        with atomic.replacing_file(path) as file:
            save(file)
    except (OSError, SafetensorError) as error:
        raise ArtifactError(f"Cannot write {path}: {first_line(error)}. What was there before is unchanged.") from error


def write(
    path: Path, manifest: Manifest, notes: Mapping[str, object], save: Callable[[Path, dict[str, str]], None]
) -> None:
    """``save`` writes the tensors to a path, with the given metadata."""
    try:
        header = msgspec.json.encode(Header("trainexport-checkpoint", VERSION, manifest.id, _UNSEALED, {**notes}))
        msgspec.json.decode(header, type=Header)
    except (TypeError, msgspec.MsgspecError) as error:
        raise InputError(f"Expected the notes to be a mapping that JSON can hold: {first_line(error)}.") from error

    def sealed(file: Path) -> None:
        save(file, {KEY: header.decode()})
        with file.open("r+b") as opened:
            digest, at = _digest(opened, _UNSEALED)
            opened.seek(at)
            opened.write(digest.encode())

    write_safetensors(path, sealed)


def _read_header(file: TensorFile) -> Header:
    if KEY not in file.metadata:
        raise ArtifactError(f"{file.path} is not a checkpoint. If it holds plain weights, use load_state_dict.")
    try:
        version = msgspec.json.decode(file.metadata[KEY], type=dict).get("version")
        if isinstance(version, int) and version > VERSION:
            raise ArtifactError(f"{file.path} has format version {version}, which is newer. Upgrade trainexport.")
        return msgspec.json.decode(file.metadata[KEY], type=Header)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ArtifactError(f"{file.path} has a damaged header ({first_line(error)}).") from error


def read_any(path: Path, framework: str) -> tuple[TensorFile, Header]:
    """A checkpoint of any artifact, once it has proved to be whole. A run may replace it at any moment."""
    if not path.is_file():
        raise ArtifactError(f"{path} does not exist or is not a file.")
    try:
        for _ in range(_OPENING_ATTEMPTS):
            with path.open("rb") as raw:
                file = TensorFile(path, framework)  # safetensors opens by path only
                if not os.path.samestat(os.fstat(raw.fileno()), path.stat()):
                    continue  # a save came between the two openings
                header = _read_header(file)
                if _digest(raw, header.sha256)[0] != header.sha256:
                    raise ArtifactError(f"{path} does not match its own checksum, so it was altered or damaged.")
                return file, header
    except OSError as error:
        raise ArtifactError(f"Cannot read {path}: {first_line(error)}.") from error
    raise ArtifactError(f"{path} was replaced each time that it was opened. Copy it, and read the copy.")


def read(path: Path, manifest: Manifest, framework: str) -> tuple[TensorFile, Header]:
    """The file, once it has proved to be whole and to belong to this artifact."""
    file, header = read_any(path, framework)
    if header.artifact != manifest.id:
        raise ArtifactError(
            f"{path} is a checkpoint of another artifact (id {header.artifact[:12]}, not {manifest.id[:12]}). "
            "If that was an earlier build of the same model, take its weights with "
            f"`trainexport weights ARTIFACT --checkpoint {shlex.quote(str(path))} -o trained.safetensors`, "
            "and pass those to load_state_dict."
        )
    expect_state(file, manifest)
    return file, header


def expect_state(file: TensorFile, manifest: Manifest) -> None:
    """Raise ArtifactError unless the file has the tensors of a checkpoint of this artifact."""
    replaced = [key for key in file.keys if key in manifest.state and manifest.state[key].keys]
    file.expect({key: manifest.state[key] for key in (*changing_keys(manifest), *replaced)})
