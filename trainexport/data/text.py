"""Users' text files, in whichever encoding they were saved."""

import io
from typing import IO

import chardet

_SAMPLE_BYTES = 1 << 16
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
DOS_END = "\x1a"


def as_text(file: IO[bytes]) -> IO[str]:
    """The file as a stream of text. Raises UnicodeError if it holds none."""
    sample = file.read(_SAMPLE_BYTES).rstrip(DOS_END.encode())
    file.seek(0)
    encoding = chardet.detect(sample, include_encodings=_ENCODINGS, prefer_superset=False)["encoding"]
    if encoding is None:
        raise UnicodeError("it is not text")
    return io.TextIOWrapper(file, encoding.replace("ascii", "utf-8"), errors="replace")
