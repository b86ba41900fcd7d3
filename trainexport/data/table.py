"""What every kind of table has in common: its columns, and the spools that they are read into."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol

import numpy as np

from trainexport.data.arrays import Where, mapped, require_convertible
from trainexport.errors import InputError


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
