"""Replacing a file or a folder so that a kill at any moment leaves the old one or the new one, whole."""

import contextlib
import ctypes
import errno
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

_CANNOT_SYNC = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _sync_folder(folder: Path) -> None:
    """Windows and many network or FUSE file systems refuse this. The files are whole without it."""
    with contextlib.suppress(OSError):
        _sync(folder)


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except (OSError, OverflowError):
        pass
    return True


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """Remove the scratch folders that killed writers left."""
    with contextlib.suppress(PermissionError):  # a folder may take files and yet not be listed
        for left in folder.iterdir():
            pid = left.name.removeprefix(prefix).partition("-")[0]
            if left.name.startswith(prefix) and pid.isdecimal() and not _is_running(int(pid)):
                shutil.rmtree(left, ignore_errors=True)


@contextlib.contextmanager
def _scratch_beside(destination: Path) -> Iterator[Path]:
    """A new folder on the destination's file system."""
    prefix = f".{destination.name[:100]}.partial-"
    destination.parent.mkdir(parents=True, exist_ok=True)
    if os.name == "posix":
        _remove_abandoned(destination.parent, prefix)
    scratch = destination.with_name(f"{prefix}{os.getpid()}-{os.urandom(4).hex()}")
    scratch.mkdir()
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _settle(file: Path) -> None:
    """Flush a file, and give it the mode that the umask asks for (safetensors makes its files private)."""
    with contextlib.suppress(OSError):  # FAT, SMB and mounted buckets have no modes
        file.chmod(file.parent.stat().st_mode & 0o666)
    try:
        _sync(file)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:  # any other error means that the data may not have arrived
            raise


@contextlib.contextmanager
def replacing_file(destination: Path) -> Iterator[Path]:
    """Yields a path to write; on success that file takes the destination's place."""
    destination = destination.resolve()
    with _scratch_beside(destination) as scratch:
        file = scratch / "new"
        yield file
        _settle(file)
        file.replace(destination)
        _sync_folder(destination.parent)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one system call, where the system and the file system can."""
    if sys.platform != "linux" or not hasattr(libc := ctypes.CDLL(None), "renameat2"):
        return False
    at_cwd, rename_exchange = -100, 2
    return bool(libc.renameat2(at_cwd, os.fsencode(first), at_cwd, os.fsencode(second), rename_exchange) == 0)


@contextlib.contextmanager
def replacing_folder(destination: Path) -> Iterator[Path]:
    """Yields an empty folder to fill; on success it takes the destination's place."""
    destination = destination.resolve()
    with _scratch_beside(destination) as scratch:
        folder = scratch / "new"
        folder.mkdir()
        yield folder
        for path in (*folder.rglob("*"), folder):
            (_sync_folder if path.is_dir() else _settle)(path)
        if not destination.exists():
            folder.rename(destination)
        elif not _exchange(folder, destination):
            # The old folder waits outside the scratch folder, where a kill between the renames cannot lose it.
            old = scratch.with_name(scratch.name.replace(".partial-", ".previous-"))
            try:
                destination.rename(old)
                folder.rename(destination)
            except BaseException:
                if not destination.exists():
                    old.rename(destination)
                raise
            shutil.rmtree(old, ignore_errors=True)
        _sync_folder(destination.parent)
