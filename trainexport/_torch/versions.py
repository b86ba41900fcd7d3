"""The torch releases that trainexport supports, and the error for one that lacks a private name. Needs no torch."""

import contextlib
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

from trainexport.errors import Error, first_line

SUPPORTED = ("2.11", "2.13", "2.14", "2.16")

_PRIVATE_NAMES = Path(__file__).parent
_STANDARD_LIBRARY = Path(traceback.__file__).parent


def _is_standard(file: Path) -> bool:
    return file.name.startswith("<") or (file.is_relative_to(_STANDARD_LIBRARY) and "site-packages" not in file.parts)


def _is_missing_name(error: BaseException) -> bool:
    """Whether one of the files that hold torch's private names failed to find one."""
    if not isinstance(error, AttributeError | ImportError):
        return False
    files = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__) if frame.name != "__getattr__"]
    files = [file for file in files if not _is_standard(file)]
    return bool(files) and files[-1].is_relative_to(_PRIVATE_NAMES)


@contextlib.contextmanager
def explaining_missing_names(kind: type[Error]) -> Iterator[None]:
    """Raise ``kind``, with the supported versions, in place of any error that a missing private name caused."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and not _is_missing_name(cause):
            cause = cause.__cause__
        if cause is None or "torch" not in sys.modules:
            raise
        raise kind(
            f"torch {sys.modules['torch'].__version__} lacks something that trainexport relies on "
            f"({first_line(cause)}). trainexport supports torch {', '.join(SUPPORTED)}. Install one of those, "
            f"as with pip install 'torch=={SUPPORTED[-1]}.*', or upgrade trainexport."
        ) from cause
