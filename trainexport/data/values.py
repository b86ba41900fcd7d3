"""A file's values on their way into an input's dtype."""

import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from trainexport.data.arrays import mapped
from trainexport.errors import InputError

_SCAN_VALUES = 1 << 20
Where = Callable[[int, int], str]  # the place in a file of a row's nth value


def _chunks(array: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """A few flattened rows at a time, with the number of the first."""
    array = np.atleast_1d(array)
    width = math.prod(array.shape[1:])
    rows = max(1, _SCAN_VALUES // max(1, width))
    for start in range(0, len(array), rows):
        part = array[start : start + rows]
        yield start, part.reshape(len(part), width)


def require_convertible(array: np.ndarray, key: str, dtype: str, where: Where) -> None:
    """Rounding to a narrower float is expected. Losing a fraction, a sign or a magnitude is not."""
    if array.dtype.kind not in ("biufc" if dtype.startswith("complex") else "biuf"):
        raise InputError(f"{where(0, 0)}: cannot convert {array.dtype.name} to the {dtype} of the input {key!r}.")
    if dtype == "bfloat16" or np.can_cast(array.dtype, dtype, "safe"):
        return
    for start, values in _chunks(array):
        with np.errstate(all="ignore"):
            converted = values.astype(dtype)
            lost = (
                np.isfinite(values) & ~np.isfinite(converted) if converted.dtype.kind in "fc" else converted != values
            )
        if lost.any():
            row, column = map(int, np.argwhere(lost)[0])
            raise InputError(
                f"{where(start + row, column)}: {values[row, column]} does not fit the {dtype} of {key!r}."
            )


class Spool:
    """One input's rows, gathered in a temporary file so that they can be mapped."""

    def __init__(self, source: Path, key: str, dtype: str) -> None:
        self._source, self._key = source, key
        self._dtype = "float32" if dtype == "bfloat16" else dtype
        self.takes_whole_numbers = np.dtype(self._dtype).kind in "iu"
        self._rows, self._row_shape = 0, tuple[int, ...]()
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115

    def __enter__(self) -> "Spool":
        return self

    def __exit__(self, *error: object) -> None:
        self._file.close()

    def converted(self, values: np.ndarray, where: Where) -> np.ndarray:
        require_convertible(values, self._key, self._dtype, where)
        return values.astype(self._dtype)

    def append(self, rows: np.ndarray) -> None:
        """``rows`` come from ``converted``."""
        try:
            rows.tofile(self._file)
        except OSError as error:
            raise InputError(
                f"Cannot unpack {self._source} into {tempfile.gettempdir()} ({error}). Set TMPDIR to a larger disk."
            ) from None
        self._rows, self._row_shape = self._rows + len(rows), rows.shape[1:]

    def array(self) -> np.ndarray:
        if not self._rows:
            raise InputError(f"{self._source} has no rows.")
        return mapped(self._file, self._dtype, (self._rows, *self._row_shape))
