"""A CSV file as people save it, read as a stream. Whatever is not taken as an example is reported."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import numpy as np

from trainexport.data import numbers, records
from trainexport.data.layout import find_layout, is_comment
from trainexport.data.records import SPACES, Row
from trainexport.data.table import Column, Spool
from trainexport.data.totals import TotalsDetector
from trainexport.errors import InputError

_SAMPLE_ROWS = 200
_BLOCK_VALUES = 1 << 16


@dataclass(frozen=True)
class CsvOptions:
    """The user's answers to the doubts that a file can raise. None leaves it to the file."""

    decimal: str | None = None
    header: bool | None = None
    quotes: bool | None = None
    keep_totals: bool = False


class CsvTable:
    """A ``Table`` of delimited text. ``known`` says whether a word is a name that we seek, and so marks a header."""

    def __init__(self, path: Path, options: CsvOptions, known: Callable[[str], bool]) -> None:
        self.path, self._options = path, options
        self.warnings: list[str] = []
        self._quotes = options.quotes is not False
        self._delimiter = records.find_delimiter(path, self._quotes)
        sample = records.sample(path, self._delimiter, self._quotes, _SAMPLE_ROWS)
        if sample and len(sample[-1].lines) > 1 and not any(row.numeric() for row in sample):
            raise records.stray_quote(path, sample[-1])
        self._layout = layout = find_layout(path, sample, self._delimiter, options.header, known)
        below = [row for row in sample if row.line >= layout.first_line]
        numeric = {column for row in below for column in row.numeric()}
        self.columns = [Column(name, position in numeric) for position, name in enumerate(layout.names)]
        self._shortest = len(self.columns) if self._delimiter == SPACES else max(layout.full, default=-1) + 1
        self._longest = len(layout.header.cells) if layout.header else math.inf
        for row in sample:
            self._check_quotes(row)
        if layout.header and layout.header.numeric() and options.header is None:
            self.warnings.append(
                f"{path}: row {layout.header.line} has numbers, and was taken as the header. "
                "If it is an example, pass --no-header."
            )

    def _where(self, line: int, column: int) -> str:
        name = self.columns[column].name if column < len(self.columns) else ""
        return f"{self.path}, row {line}, column {column + 1}" + (f" ({name!r})" if name else "")

    def _check_quotes(self, row: Row) -> None:
        """A cell may have line breaks, but one that holds whole rows more likely starts at a stray quote."""
        if len(row.lines) == 1 or self._options.quotes:
            return
        separator = None if self._delimiter == SPACES else self._delimiter
        first, *others = (line.replace('"', "").split(separator) for line in row.lines)
        swallowed = sum(
            len(cells) >= self._shortest and 2 * sum(map(numbers.is_number, cells)) >= len(self._layout.full)
            for cells in others
        )
        if swallowed + (len(first) >= self._shortest) > 1:
            raise InputError(f"{records.stray_quote(self.path, row)} If the cell is meant so, pass --quotes.")

    def _check_length(self, row: Row) -> None:
        """A cell too many or too few moves those after it into other columns."""
        cells, width = row.cells, len(self.columns)
        if len(cells) > width:
            extra = [n for n in range(width, len(cells)) if numbers.tidy(cells[n])]
            number_in_notes = width - 1 not in self._layout.full and numbers.is_number(cells[width - 1])
            if extra or (number_in_notes and len(cells) > self._longest):
                raise InputError(
                    f"{self._where(row.line, min(extra, default=width))}: the row has more cells than the "
                    f"{width} columns. Is a number with a comma in it unquoted?"
                )
        elif len(cells) < self._shortest:
            raise InputError(
                f"{self.path}, row {row.line}: the row has {len(cells)} cells for {width} columns, so which is "
                "missing is unknown. Complete the row, or remove it."
            )

    def _why_no_example(self, row: Row) -> str | None:
        header = self._layout.header
        if row.is_blank():
            return "with empty cells only"
        if header and self._layout.header_is_distinct and row.cells == header.cells:
            return "that repeat the header"
        if is_comment(row, self._delimiter):
            return "that are comments"
        return "above the table" if row.line < self._layout.first_line else None

    def _examples(self, left_out: Callable[[str, int], None]) -> Iterator[Row]:
        """The rows that are examples. ``left_out`` is told of each other row, with the reason and its line."""
        header_line = self._layout.header.line if self._layout.header else None
        for row in records.rows(self.path, self._delimiter, self._quotes):
            self._check_quotes(row)
            only_spacing = len(self.columns) > 1 and len(row.cells) <= 1 and row.is_blank()
            if row.line == header_line or only_spacing:
                continue
            if why := self._why_no_example(row):
                left_out(why, row.line)
            else:
                yield row

    def _find_decimal_mark(self, columns: Sequence[int]) -> str:
        """The first number that reads with one mark only settles it. Numbers such as 1,234 read with both."""
        doubt = None
        for row in self._examples(lambda why, line: None):
            for column in columns:
                if "." in (cell := row.cell(column)) or "," in cell:
                    marks = [mark for mark in ".," if numbers.spelling(cell, mark) is not None]
                    if len(marks) == 1 or (marks and "," not in cell and self._delimiter in (",", SPACES)):
                        return marks[0]
                    if marks and not doubt:
                        doubt = f"{self._where(row.line, column)}: {cell.strip()!r}"
        if doubt:
            raise InputError(
                f"{doubt} may have a decimal mark or a thousands separator. Pass --decimal . or --decimal ,"
            )
        return "."

    def _number(self, row: Row, column: int, mark: str, whole: bool) -> float:
        """With ``whole``, an exact int."""
        cell = row.cell(column)
        text = numbers.spelling(cell, mark)
        if text is not None and math.isfinite(value := float(text)):
            if not whole:
                return value
            if value.is_integer() and abs(value) < 2**53:
                return int(value)
            if value.is_integer() and -(2**63) <= (exact := Decimal(text)) < 2**63 and exact == int(exact):
                return int(exact)
            problem = f"{cell.strip()[:40]} does not fit the int64 that an input of whole numbers is read as"
        elif not numbers.tidy(cell):
            problem = "the cell is empty. Fill it, or remove the row"
        else:
            problem = f"expected a number, and found {cell.strip()[:40]!r}"
            if text is None and numbers.is_number(cell):
                problem += f", but the file's decimal mark is {mark!r}"
        raise InputError(f"{self._where(row.line, column)}: {problem}.")

    def _blocks(self) -> Iterator[list[Row]]:
        """The examples, some at a time. After the last, ``warnings`` tells of the rows that were left out."""
        first, counts = defaultdict[str, list[int]](list), defaultdict[str, int](int)

        def left_out(why: str, line: int) -> None:
            counts[why] += 1
            if len(first[why]) < 5:
                first[why].append(line)

        examples, size = self._examples(left_out), math.ceil(_BLOCK_VALUES / (len(self.columns) + 8))
        while block := list(itertools.islice(examples, size)):
            yield block
        for why, lines in first.items():
            more = f" and {counts[why] - len(lines)} more" if counts[why] > len(lines) else ""
            self.warnings.append(f"{self.path}: left out the rows {why}: {', '.join(map(str, lines))}{more}.")

    def _values(self, block: Sequence[Row], spool: Spool, mark: str) -> np.ndarray:
        """A block's cells in a spool's columns. Only if some are not plain is each one read by itself."""
        columns, whole = spool.columns, spool.takes_whole_numbers
        cells = [row.cells[column] if column < len(row.cells) else "" for row in block for column in columns]
        values = numbers.plain_values(cells, mark)
        if values is None or (whole and np.abs(values).max() >= 2**53):
            exact = [self._number(row, column, mark, whole) for row in block for column in columns]
            values = np.array(exact, np.int64 if whole else np.float64)
        values = values.reshape(len(block), len(columns))
        return spool.converted(values, lambda row, n: self._where(block[row].line, columns[n]))

    def read(self, spools: Sequence[Spool]) -> None:
        used = sorted({column for spool in spools for column in spool.columns})
        unused = sorted(set(range(len(self.columns))).difference(used))
        mark, totals = self._options.decimal or self._find_decimal_mark(used), TotalsDetector()
        for block in self._blocks():
            for row in block:
                self._check_length(row)
                totals.see_label(row.line, next(filter(str.strip, map(row.cell, unused)), ""))
            parts = [self._values(block, spool, mark) for spool in spools]
            for spool, values in zip(spools, parts, strict=True):
                spool.append(values)
            totals.see_values([row.line for row in block], np.hstack(parts).real.astype(np.float64))
        if not self._options.keep_totals and (suspect := totals.suspect()):
            raise InputError(
                f"{self.path}, row {suspect[0]} looks like a row of totals: {suspect[1]}. "
                "Remove the row, or pass --keep-totals if it is an example."
            )
