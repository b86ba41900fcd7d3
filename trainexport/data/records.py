"""Delimited text cut into cells."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from trainexport.data import formats, numbers
from trainexport.data.text import DOS_END
from trainexport.errors import InputError, first_line

SPACES = " "
_DELIMITERS = "\t;|,"  # a comma comes last, because it may be a decimal mark
_SAMPLE_CHARACTERS = 1 << 17


class Row(NamedTuple):
    """One record of a file. ``filled`` and ``numeric`` give the positions of its cells that are so."""

    line: int  # the first, if a quoted cell has line breaks
    cells: list[str]
    lines: Sequence[str]  # as the file has them

    def cell(self, position: int) -> str:
        """A cell beyond the row's end is empty."""
        return self.cells[position] if position < len(self.cells) else ""

    def filled(self) -> set[int]:
        return {position for position, cell in enumerate(self.cells) if numbers.tidy(cell)}

    def numeric(self) -> set[int]:
        return {position for position, cell in enumerate(self.cells) if numbers.is_number(cell)}

    def is_blank(self) -> bool:
        return not numbers.tidy("".join(self.cells)).strip(DOS_END)


def stray_quote(path: Path, row: Row) -> InputError:
    return InputError(
        f"{path}, row {row.line}: a quote opens a cell that swallows the lines up to {row.line + len(row.lines) - 1}. "
        "Close the quote, or pass --no-quotes if quotes are ordinary characters in this file."
    )


def rows(path: Path, delimiter: str, quotes: bool) -> Iterator[Row]:
    """Every row of the file, blank ones too."""
    taken: list[str] = []

    def feed() -> Iterator[str]:
        for line in formats.lines(path):
            taken.append(line)
            yield line.replace("\t", " ").strip() + "\n" if delimiter == SPACES else line

    quote = '"' if quotes else None
    reader, line = csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, quotechar=quote), 1
    try:
        for cells in reader:
            yield Row(line, cells, taken.copy())
            line += len(taken)
            taken.clear()
    except csv.Error as error:
        if len(taken) > 1:
            raise stray_quote(path, Row(line, [], taken)) from error
        raise InputError(f"{path}, row {line}: {first_line(error)}.") from error


def sample(path: Path, delimiter: str, quotes: bool, count: int) -> list[Row]:
    """The first rows that are not blank: ``count`` of them, or fewer if they are long."""
    found, size = [], 0
    for row in itertools.islice((row for row in rows(path, delimiter, quotes) if not row.is_blank()), count):
        found.append(row)
        size += sum(map(len, row.lines))
        if size > _SAMPLE_CHARACTERS and len(found) >= 8:
            break
    return found


def _fitness(path: Path, delimiter: str, quotes: bool) -> tuple[bool, float]:
    """A stray quote can swallow the sample, and must not also hide the delimiter."""
    try:
        first = sample(path, delimiter, quotes, 30)
    except InputError:
        first = []
    if quotes and (not first or any(len(row.lines) > 1 for row in first)):
        return max(_score(first), _fitness(path, delimiter, False))
    return _score(first)


def _score(first: Sequence[Row]) -> tuple[bool, float]:
    """Whether most rows are split, and the share of their cells that are numbers."""
    table = [row.cells for row in first if not row.cells[0].startswith("#")] or [row.cells for row in first]
    several = [cells for cells in table if len(cells) > 1]
    splits = 2 * len(several) > len(table)
    cells = [cell for row in (several if splits else table) for cell in row[:50] if cell.strip()]
    return splits, sum(map(numbers.is_number, cells)) / max(len(cells), 1)


def find_delimiter(path: Path, quotes: bool) -> str:
    """Spaces also stand inside cells, so they must do clearly better than any other."""
    fitness = {delimiter: _fitness(path, delimiter, quotes) for delimiter in _DELIMITERS}
    best = max(_DELIMITERS, key=fitness.__getitem__)
    splits, share = fitness[best]
    if splits and share > 0.5:
        return best
    spaces_split, spaces_share = _fitness(path, SPACES, quotes)
    return SPACES if spaces_split and spaces_share > share + (0.4 if splits else 0) else best
