"""Replacing a file or a folder so that a kill at any moment leaves the old one or the new one, whole."""

import contextlib
import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except (OSError, OverflowError):
        pass
    return True


@contextlib.contextmanager
def _scratch_beside(destination: Path) -> Iterator[Path]:
    """A new folder on the destination's file system. Those that killed writers left there are removed."""
    prefix = f".{destination.name[:100]}.partial-"
    destination.parent.mkdir(parents=True, exist_ok=True)
    for left in destination.parent.iterdir() if os.name == "posix" else ():
        pid = left.name.removeprefix(prefix).partition("-")[0]
        if left.name.startswith(prefix) and pid.isdecimal() and not _is_running(int(pid)):
            shutil.rmtree(left, ignore_errors=True)
    scratch = destination.with_name(f"{prefix}{os.getpid()}-{os.urandom(4).hex()}")
    scratch.mkdir()
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _settle(file: Path) -> None:
    """Flush a file, and give it the mode that the umask asks for (safetensors makes its files private)."""
    file.chmod(file.parent.stat().st_mode & 0o666)
    _sync(file)


@contextlib.contextmanager
def replacing_file(destination: Path) -> Iterator[Path]:
    """Yields a path to write; on success that file takes the destination's place."""
    destination = destination.resolve()
    with _scratch_beside(destination) as scratch:
        file = scratch / "new"
        yield file
        _settle(file)
        file.replace(destination)
        _sync(destination.parent)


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
            (_sync if path.is_dir() else _settle)(path)
        if not destination.exists():
            folder.rename(destination)
        elif not _exchange(folder, destination):
            # The old folder waits outside the scratch folder, where a kill between the renames cannot lose it.
            old = destination.rename(scratch.with_name(scratch.name.replace(".partial-", ".previous-")))
            try:
                folder.rename(destination)
            except BaseException:
                old.rename(destination)
                raise
            shutil.rmtree(old, ignore_errors=True)
        _sync(destination.parent)
