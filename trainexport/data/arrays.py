"""Named arrays from .npy, .npz and safetensors files, mapped into memory and checked against an input's dtype."""

import json
import math
import shutil
import struct
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Literal

import numpy as np
from numpy.lib import format as npy

from trainexport.artifact.tensors import DTYPES, TensorFile
from trainexport.errors import ArtifactError, InputError, first_line

Where = Callable[[int, int], str]  # the place in a file of a row's nth value
_SCAN_VALUES = 1 << 20
_BAD_ARCHIVE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)
_BAD_HEADER = (ValueError, SyntaxError, tokenize.TokenError, ArtifactError)


def mapped(
    file: IO[bytes], dtype: np.dtype | str, shape: tuple[int, ...], offset: int = 0, order: Literal["C", "F"] = "C"
) -> np.ndarray:
    """A read-only map of a file. Unlike ``np.memmap``, it takes an empty array and a scalar."""
    if not math.prod(shape):
        return np.empty(shape, dtype)
    return np.asarray(np.memmap(file, dtype, "r", offset, shape or (1,), order)).reshape(shape, order=order)


def _npy_at(file: IO[bytes], name: str) -> np.ndarray:
    """The array whose header starts at the file's position."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError(
            f"{name!r} has dtype object, so it is pickled, and pickles are never loaded. Convert it with "
            ".astype('float32') before saving, after padding any rows of unequal length"
        )
    return mapped(file, dtype, shape, file.tell(), "F" if fortran else "C")


def _npz(path: Path) -> dict[str, np.ndarray]:
    """A stored array is mapped where it lies, and a compressed one from a temporary file."""
    found = {}
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if name == member.filename or name.startswith("__MACOSX/"):
                continue
            with archive.open(member) as packed:
                if member.compress_type == zipfile.ZIP_STORED:
                    while packed.read(1 << 22):  # reading to the end checks the CRC
                        pass
                    file.seek(member.header_offset + 26)  # the lengths of the local header's name and extra field
                    file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
                    found[name] = _npy_at(file, name)
                else:
                    with tempfile.TemporaryFile() as unpacked:
                        shutil.copyfileobj(packed, unpacked)
                        unpacked.seek(0)
                        found[name] = _npy_at(unpacked, name)
    if not found:
        raise ValueError("it is a zip archive with no arrays in it")
    return found


def _safetensors(path: Path) -> dict[str, np.ndarray]:
    TensorFile(path, "numpy")  # the library checks the layout, but would copy each tensor
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(start - 8))
        entries.pop("__metadata__", None)
        found = {}
        for name, entry in entries.items():
            if (dtype := DTYPES.get(entry["dtype"])) is None or dtype == "bfloat16":
                raise ValueError(f"{name!r} is of type {entry['dtype']}, which NumPy lacks; save it as float32")
            found[name] = mapped(file, dtype, tuple(entry["shape"]), start + entry["data_offsets"][0])
    return found


def _npy(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as file:
        array = _npy_at(file, path.stem)
    return {name: array[name] for name in array.dtype.names} if array.dtype.names else {path.stem: array}


READERS = {"npy": _npy, "npz": _npz, "safetensors": _safetensors}


def read_arrays(path: Path, kind: str) -> dict[str, np.ndarray]:
    """A .npy file's one array has the file's name."""
    try:
        return READERS[kind](path)
    except (OSError, *_BAD_ARCHIVE, *_BAD_HEADER) as error:
        why = error.strerror if isinstance(error, OSError) and error.strerror else first_line(error).rstrip(".")
        raise InputError(f"Cannot read {path} as {kind}: {why}.") from error


def require_convertible(array: np.ndarray, key: str, dtype: str, where: Where) -> None:
    """Rounding to a narrower float is expected. Losing a fraction, a sign or a magnitude is not."""
    if array.dtype.kind not in ("biufc" if dtype.startswith("complex") else "biuf"):
        raise InputError(f"{where(0, 0)}: cannot convert {array.dtype.name} to the {dtype} of the input {key!r}.")
    if dtype == "bfloat16" or np.can_cast(array.dtype, dtype, "safe"):
        return
    array = np.atleast_1d(array)
    width = math.prod(array.shape[1:])
    rows = max(1, _SCAN_VALUES // max(1, width))
    for start in range(0, len(array), rows):
        values = array[start : start + rows]
        with np.errstate(all="ignore"):
            cast = values.astype(dtype)
            lost = np.isfinite(values) & ~np.isfinite(cast) if cast.dtype.kind in "fc" else cast != values
        if lost.any():
            row, nth = divmod(int(lost.argmax()), width)
            raise InputError(f"{where(start + row, nth)}: {values[lost][0]} does not fit the {dtype} of {key!r}.")
