"""A file's values on their way into an input's dtype, and what every kind of table has in common."""

import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol

import numpy as np

from trainexport.data.arrays import mapped
from trainexport.errors import InputError

_SCAN_VALUES = 1 << 20
Where = Callable[[int, int], str]  # the place in a file of a row's nth value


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


class Spool:
    """The rows of the input ``key``, from these ``columns`` of a table. They gather in a file, to be mapped."""

    def __init__(self, file: IO[bytes], source: Path, columns: Sequence[int], key: str, dtype: str) -> None:
        self._file, self._source, self.columns, self._key = file, source, columns, key
        self._dtype = "float32" if dtype == "bfloat16" else dtype
        self.takes_whole_numbers = np.dtype(self._dtype).kind in "iu"
        self._shape: tuple[int, ...] = (0,)

    def converted(self, values: np.ndarray, where: Where) -> np.ndarray:
        """The values in the input's dtype, unless that would change one."""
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
        self._shape = (self._shape[0] + len(rows), *rows.shape[1:])

    def array(self) -> np.ndarray:
        """All the rows. The map outlives the file."""
        if not self._shape[0]:
            raise InputError(f"{self._source} has no rows.")
        return mapped(self._file, self._dtype, self._shape)


@dataclass(frozen=True)
class Column:
    """``name`` is empty where the file gives none. A list column has ``list_size`` values in each row."""

    name: str
    numeric: bool = True
    list_size: int | None = None


class Table(Protocol):
    """A file of rows, whose ``columns`` are known as soon as it is opened."""

    path: Path
    columns: list[Column]
    warnings: list[str]  # about whatever was not taken as an example; complete after ``read``

    def read(self, spools: Sequence[Spool]) -> None:
        """Append each spool's columns to it, in one pass over the rows."""
