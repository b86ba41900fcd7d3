"""Writing an artifact's folder: the same contents always give the same bytes."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace
from safetensors import SafetensorError

from trainexport.artifact import atomic, versions
from trainexport.artifact.manifest import MANIFEST, Manifest, identity
from trainexport.artifact.reader import Artifact, describe_file, is_artifact
from trainexport.errors import BuildError, some
from trainexport.ir.graph import Graph

_HARMLESS = {".DS_Store", "Thumbs.db", "__pycache__"}


def check_destination(out: Path) -> None:
    """Refuse a destination whose replacement would lose anything but an artifact."""
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if not is_artifact(out):
        raise BuildError(f"{out} exists and is not an artifact, so it is left alone. Choose another folder.")
    listed = msgspec.json.decode((out / MANIFEST).read_bytes()).get("files")
    own = {MANIFEST, *listed} if isinstance(listed, dict) else {MANIFEST}
    found = (path.relative_to(out) for path in out.rglob("*") if path.is_symlink() or not path.is_dir())
    foreign = sorted(p.as_posix() for p in found if p.as_posix() not in own and _HARMLESS.isdisjoint(p.parts))
    if foreign:
        raise BuildError(
            f"{out} holds files that are not part of its artifact ({some(foreign)}), and replacing the folder "
            "would lose them. Move them out, or choose another folder."
        )


@contextlib.contextmanager
def staging(out: Path) -> Iterator[Path]:
    """Yields an empty folder that becomes ``out`` if the block succeeds."""
    try:
        check_destination(out)
        with atomic.replacing_folder(out) as folder:
            yield folder
            check_destination(out)
    except (OSError, SafetensorError) as error:
        raise BuildError(f"Cannot write {out}: {error}. What was there before is unchanged.") from error


@contextlib.contextmanager
def amending(artifact: Artifact) -> Iterator[Path]:
    """Yields a copy of an artifact to add to, which takes its place if the block succeeds."""
    if artifact.path.is_file():
        raise BuildError(f"{artifact.path} is a zip, which cannot be added to. Unpack it first.")
    with staging(artifact.path) as folder:
        for name in artifact.manifest.files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(artifact.checked_path(name), folder / name)
        write_file(folder, MANIFEST, artifact.stored_manifest)
        yield folder


def write_file(folder: Path, name: str, data: bytes) -> None:
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(data)


def encode_graph(graph: Graph) -> bytes:
    """JSON with one input, node or output on each line."""
    sections = [
        b'"%s": [\n%s\n]' % (name.encode(), b",\n".join(map(msgspec.json.encode, getattr(graph, name))))
        for name in ("inputs", "nodes", "outputs")
    ]
    return b"{\n" + b",\n".join(sections) + b"\n}\n"


def _in_stored_version(folder: Path, manifest: Manifest) -> Manifest | dict[str, object]:
    """Adding a backend leaves an older artifact in its own version, so only the fields that changed are replaced."""
    if not versions.upgrades_from(manifest.version, "manifest") or not (folder / MANIFEST).exists():
        return manifest
    earlier = Artifact(folder)
    changed = {name: value for name, value in asdict(manifest).items() if value != getattr(earlier.manifest, name)}
    return msgspec.json.decode(earlier.stored_manifest, type=dict) | changed


def seal(folder: Path, manifest: Manifest) -> None:
    """Write the manifest, with its id, and with checksums for the folder's files that it does not list yet."""
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    files = {name: manifest.files.get(name) or describe_file(folder / name) for name in names if name != MANIFEST}
    manifest = replace(manifest, files=files)
    manifest = replace(manifest, id=identity(manifest))
    data = msgspec.json.encode(_in_stored_version(folder, manifest))
    write_file(folder, MANIFEST, msgspec.json.format(data, indent=1) + b"\n")
