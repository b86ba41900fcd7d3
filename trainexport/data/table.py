"""A CSV file as people save it. It is read as a stream, and its numbers go to a temporary file that is mapped."""

import array
import codecs
import csv
import gzip
import itertools
import math
import re
import tempfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainexport.data import numbers
from trainexport.data.arrays import mapped
from trainexport.errors import InputError, first_line

Row = tuple[int, list[str]]  # with the number of its line
_SAMPLE_ROWS = 200
_DELIMITERS = "\t;|,"  # a comma comes last, because it may be a decimal mark
_MARKS = ((codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"))


def _filled(cells: Sequence[str]) -> set[int]:
    return {position for position, cell in enumerate(cells) if numbers.tidy(cell)}


class Table:
    """``names`` has each column's name, which is empty where the header gives none or there is no header.

    ``wordy`` has the columns with no number in the first rows.
    """

    def __init__(self, path: Path, decimal: str | None = None) -> None:
        self.path, self._decimal = path, decimal
        with path.open("rb") as file:
            self._open: Any = gzip.open if file.read(2) == b"\x1f\x8b" else open
        try:
            self._encoding = self._find_encoding()
            self._delimiter = max(_DELIMITERS, key=self._fitness)
            self._find_header(list(itertools.islice(self._rows(self._delimiter), _SAMPLE_ROWS)))
        except (csv.Error, UnicodeError, OSError, EOFError, zlib.error) as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: Exception) -> InputError:
        return InputError(f"Cannot read {self.path} as CSV, .npz, .npy or safetensors ({first_line(error)}).")

    def _find_encoding(self) -> str:
        with self._open(self.path, "rb") as file:
            start = file.read(1 << 16)
        if marked := next((name for mark, name in _MARKS if start.startswith(mark)), None):
            return marked
        if b"\0" in start:
            if b"\0" * 2 in start[:1000]:
                raise UnicodeError("it is not text")
            return "utf-16-le" if start.index(b"\0") % 2 else "utf-16-be"
        try:
            codecs.getincrementaldecoder("utf-8")().decode(start)
        except UnicodeDecodeError:
            return "cp1252"
        return "utf-8-sig"

    def _rows(self, delimiter: str) -> Iterator[Row]:
        with self._open(self.path, "rt", encoding=self._encoding, errors="replace", newline="") as file:
            reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
            yield from ((reader.line_num, cells) for cells in reader if numbers.tidy("".join(cells)).strip("\x1a"))

    def _fitness(self, delimiter: str) -> tuple[bool, float]:
        """Whether the delimiter splits most rows, and the share of their cells that are then numbers."""
        try:
            rows = [cells for _, cells in itertools.islice(self._rows(delimiter), 30)]
        except csv.Error:
            return False, 0.0
        split = [cells for cells in rows if len(cells) > 1]
        cells = [cell for row in (split if 2 * len(split) > len(rows) else rows) for cell in row[:50] if cell.strip()]
        return 2 * len(split) > len(rows), sum(map(numbers.is_number, cells)) / max(len(cells), 1)

    def _find_header(self, sample: list[Row]) -> None:
        """It is the first row that is as full as the rows of numbers. Titles and notes above it are passed over."""
        data = [frozenset(_filled(cells)) for _, cells in sample if any(map(numbers.is_number, cells))]
        if not data:
            raise InputError(
                f"{self.path} has no rows of numbers. Expected a header, and then one row for each example."
            )
        usual = max(Counter(data).items(), key=lambda item: (item[1], len(item[0])))[0]
        needed = usual - {0} if len(usual) > 2 else usual  # pandas leaves its index column unnamed
        line, cells = next(row for row in sample if _filled(row[1]) >= needed)
        following = next((row for number, row in sample if number > line and _filled(row) >= needed), cells)
        pairs = zip(cells, following, strict=False)
        counting = len(cells) > 2 and [cell.strip() for cell in cells] == [*map(str, range(len(cells)))]
        self.has_header = counting or any(numbers.is_number(b) and not numbers.is_number(a) for a, b in pairs)
        self.has_header = self.has_header or not any(map(numbers.is_number, cells))
        above = [row for number, row in sample if number < line and all(map(numbers.is_number, filter(None, row)))]
        self._header = cells if self.has_header else None
        self._first_line = line + 1 if self.has_header else 0 if above else line
        width = max(_filled(cells)) + 1
        self.names = [re.sub(r"^#\s*", "", numbers.tidy(cell)) if self.has_header else "" for cell in cells[:width]]
        below = [row for number, row in sample if number >= self._first_line]
        self.wordy = {n for n in range(width) if not any(n < len(row) and numbers.is_number(row[n]) for row in below)}

    def _data(self) -> Iterator[Row]:
        for line, cells in self._rows(self._delimiter):
            comment = cells[0].startswith("#") and len(_filled(cells)) == 1
            if line >= self._first_line and cells != self._header and not comment:
                yield line, cells

    def where(self, line: int, column: int) -> str:
        name = f" ({self.names[column]!r})" if column < len(self.names) and self.names[column] else ""
        return f"{self.path}, row {line}, column {column + 1}{name}"

    def _find_decimal_mark(self, columns: Sequence[int]) -> str:
        """The first number that reads with one mark only settles it. Numbers such as 1,234 read with both."""
        doubt = None
        for line, cells in self._data():
            for column in columns:
                if column < len(cells) and ("." in (cell := cells[column]) or "," in cell):
                    marks = [mark for mark in ".," if numbers.parse(cell, mark) is not None]
                    if len(marks) == 1 or (marks and "," not in cell and self._delimiter == ","):
                        return marks[0]
                    doubt = doubt or (marks and f"{self.where(line, column)}: {cell.strip()!r}")
        if doubt:
            raise InputError(
                f"{doubt} may have a decimal mark or a thousands separator. Pass --decimal . or --decimal ,"
            )
        return "."

    def _value(self, line: int, cells: list[str], column: int, mark: str) -> float:
        cell = cells[column] if column < len(cells) else ""
        value = numbers.parse(cell, mark)
        if value is not None and math.isfinite(value):
            return value
        problem = f"expected a number, and found {cell.strip()[:40]!r}"
        if not numbers.tidy(cell):
            problem = "the cell is empty. Fill it, or remove the row"
        elif value is None and numbers.is_number(cell):
            problem += f", but the file's decimal mark is {mark!r}"
        raise InputError(f"{self.where(line, column)}: {problem}.")

    def read(self, columns: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """These columns as float64, and the line of each row."""
        try:
            mark, count = self._decimal or self._find_decimal_mark(columns), 0
            with tempfile.TemporaryFile() as file:
                for count, (line, cells) in enumerate(self._data(), 1):  # noqa: B007
                    if extra := _filled(cells[len(self.names) :]):
                        raise InputError(
                            f"{self.where(line, len(self.names) + min(extra))}: the row has more cells than the "
                            f"{len(self.names)} columns. Is a number with a comma in it unquoted?"
                        )
                    file.write(array.array("d", [line, *(self._value(line, cells, each, mark) for each in columns)]))
                file.flush()
                values = mapped(file, np.float64, (count, len(columns) + 1))
        except (csv.Error, UnicodeError, OSError, EOFError, zlib.error) as error:
            raise self._unreadable(error) from None
        return values[:, 1:], values[:, 0]
