"""An artifact inside a zip archive. Each file is unpacked to a temporary folder when it is first needed."""

import shutil
import tempfile
import weakref
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from trainexport.artifact import limits
from trainexport.artifact.manifest import MANIFEST
from trainexport.errors import ArtifactError, first_line

_BOUNDED = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)  # zipfile does not bound what other methods unpack to
_DAMAGE = (OSError, EOFError, ValueError, RuntimeError, NotImplementedError, zipfile.BadZipFile, zlib.error)


class Zipped:
    """An open zip. ``folder`` receives its files, and is removed with this object."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._archive = zipfile.ZipFile(path)
        except _DAMAGE as error:
            problem = first_line(error)
            raise ArtifactError(f"{path} is not an artifact's folder or a whole zip of one ({problem}).") from error
        weakref.finalize(self, self._archive.close)
        named = {PurePosixPath(member.filename.replace("\\", "/")): member for member in self._archive.infolist()}
        tops = [name.parent for name in named if name.name == MANIFEST and "__MACOSX" not in name.parts]
        if len(tops) != 1:
            raise ArtifactError(
                f"Expected the zip {path} to hold one artifact, and found {len(tops)} {MANIFEST} files."
            )
        self._members = {
            name.relative_to(tops[0]).as_posix(): m for name, m in named.items() if tops[0] in name.parents
        }
        unpacked, packed = sum(member.file_size for member in self._members.values()), path.stat().st_size
        if unpacked > limits.ZIP_EXPANSION * packed + limits.ZIP_ALLOWANCE:
            raise ArtifactError(
                f"{path} would unpack to {unpacked} bytes, over the limit of {limits.ZIP_EXPANSION} times its size."
            )
        self.folder = Path(tempfile.mkdtemp(prefix="trainexport-"))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)

    def unpack(self, name: str) -> None:
        """``name`` is the manifest's own, or one that it lists, which has been checked to stay inside the folder."""
        if (member := self._members.get(name)) is None or (self.folder / name).exists():
            return
        try:
            if member.compress_type not in _BOUNDED:
                raise ValueError("it is not stored or deflated")
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            with self._archive.open(member) as source, (self.folder / name).open("wb") as target:
                shutil.copyfileobj(source, target, 1 << 20)
        except _DAMAGE as error:
            raise ArtifactError(f"Cannot unpack {name} from {self._path}: {first_line(error)}.") from error
