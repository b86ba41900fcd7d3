"""What kind of file this is, from its first bytes. A kind that we do not read is refused by its name."""

import contextlib
import csv
import gzip
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Literal, cast

from trainexport.data.text import as_text
from trainexport.errors import InputError, first_line

_READ = "trainexport reads .npz, .npy, safetensors, CSV, Parquet and JSON Lines."
_LONGEST_LINE = 1 << 23  # characters
_LONGEST_ONLY_LINE = 1 << 18
_BY_START = {
    rb"\x80[\x02-\x05]": "a pickle",
    rb"\x89HDF\r\n": "an HDF5 file",
    rb"MATLAB \d\.\d MAT-file": "a MATLAB file",
    rb"SQLite format 3\0": "an SQLite database",
    rb"ARROW1\0|FEA1\0|\xff\xff\xff\xff": "an Arrow or Feather file",
    rb"Obj\x01": "an Avro file",
    rb"ORC[\0-\x08\x11]": "an ORC file",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook (.xls) or another Office document",
    rb"%PDF-": "a PDF document",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\0|MM\0\*": "an image",
    rb"BZh\d1AY": "compressed with bzip2",
    rb"\xfd7zXZ": "compressed with xz",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    rb"7z\xbc\xaf": "a 7-Zip archive",
    rb"(?s:.{257})ustar[\0 ]": "a tar archive",
}
_BY_MEMBER = {
    r"xl/workbook\.\w+": "an Excel workbook",
    r"content\.xml": "an OpenDocument file",
    r".*/data\.pkl": "a torch.save file",
}
_BY_TEXT = {
    r'\[\s*([{\["]|\]\s*$|-?[\d.]+\s*,)': "a JSON array",
    r"<(\?xml|!doctype|html|table)": "XML or HTML",
    r"version https://git-lfs": "a Git LFS pointer to a file that has not been fetched",
    r"[-+\d.]+( \d+:[-+\d.e]+){2}": "in LIBSVM's sparse format",
}


def _refusal(path: Path, kind: str) -> InputError:
    return InputError(f"{path} is {kind}. {_READ}")


@contextlib.contextmanager
def _unpacked(path: Path) -> Iterator[IO[bytes]]:
    """The file's bytes, out of gzip if need be. A failure to read them becomes an InputError."""
    try:
        with path.open("rb") as file:
            packed = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if packed else file
    except UnicodeError as error:
        raise _refusal(path, "a binary file of an unknown format") from error
    except (OSError, EOFError, zlib.error, csv.Error) as error:
        why = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"Cannot read {path}: {why}.") from error


def lines(path: Path) -> Iterator[str]:
    """The lines of a text file, which may be gzipped, with their ends."""
    with _unpacked(path) as file, as_text(file) as text:
        for number, line in enumerate(iter(lambda: text.readline(_LONGEST_LINE), ""), 1):
            if len(line) == _LONGEST_LINE:
                raise InputError(
                    f"{path}, line {number}: a single line has over {_LONGEST_LINE:,} characters. "
                    "Expected one line for each example; save larger examples as .npz or Parquet."
                )
            yield line


def _refuse_archive(path: Path) -> None:
    with contextlib.suppress(zipfile.BadZipFile, ValueError, NotImplementedError), zipfile.ZipFile(path) as archive:
        for pattern, kind in _BY_MEMBER.items():
            if any(re.fullmatch(pattern, name) for name in archive.namelist()):
                raise _refusal(path, kind)


def _text_format(path: Path) -> Literal["csv", "jsonl"]:
    with _unpacked(path) as file, as_text(file) as text:
        start = text.read(_LONGEST_LINE).strip()
    for pattern, kind in _BY_TEXT.items():
        if re.match(pattern, start, re.IGNORECASE):
            raise _refusal(path, kind)
    first, _, others = start.partition("\n")
    if re.match(r'\{\s*["}]', start):
        named_so = not {".jsonl", ".ndjson"}.isdisjoint(suffix.lower() for suffix in path.suffixes)
        one_record = named_so and len(first) <= _LONGEST_ONLY_LINE
        if first.rstrip().endswith("}") and (others or one_record):
            return "jsonl"
        raise _refusal(path, "one JSON document, where JSON Lines has an object on each line")
    if re.match(r'((#|//|```).*\n+){1,20}\{\s*"', start):  # the reader will object to the comment
        return "jsonl"
    if not others and len(first) > _LONGEST_ONLY_LINE:
        raise _refusal(path, f"a single line of over {_LONGEST_ONLY_LINE:,} characters, not a line for each example")
    return "csv"


def identify(path: Path) -> Literal["npy", "npz", "safetensors", "parquet", "jsonl", "csv"]:
    """The content decides. The name does only for a damaged file, so that the error is about the right format."""
    with _unpacked(path) as file:
        start, gzipped = file.read(512), isinstance(file, gzip.GzipFile)
    for pattern, kind in _BY_START.items():
        if re.match(pattern, start) and start[6:9] != b"\0\0{":  # safetensors starts with a length, of any value
            raise _refusal(path, kind)
    if gzipped and start.startswith((b"\x93NUMPY", b"PK\x03\x04", b"PAR1\x15")):
        raise _refusal(path, "a binary file inside gzip, so unpack it first")
    suffix = path.suffix.lower()
    if start.startswith(b"\x93NUMPY"):
        return "npy"
    if start.startswith(b"PAR1\x15") or suffix == ".parquet":
        return "parquet"
    if start.startswith(b"PK\x03\x04") or suffix == ".npz":
        _refuse_archive(path)
        return "npz"
    if start[6:9] == b"\0\0{" or suffix == ".safetensors":
        return "safetensors"
    return "npy" if suffix == ".npy" else _text_format(path)
