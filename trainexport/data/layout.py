"""Where a CSV file's examples start, and whether the row before them names the columns."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainexport.data import numbers
from trainexport.data.records import SPACES, Row
from trainexport.errors import InputError, some

_ENOUGH_ROWS = 5  # to tell what a column's numbers usually look like


@dataclass(frozen=True)
class Layout:
    """``names`` is empty for a column with none. ``full`` has the columns that usually hold a number.

    ``header_is_distinct`` says that no example could have the header's cells.
    """

    header: Row | None
    names: list[str]
    first_line: int
    full: frozenset[int]
    header_is_distinct: bool = True


def is_comment(row: Row, delimiter: str) -> bool:
    """A line such as np.savetxt's header and footer. A row whose first cell is #12 or #N/A is none."""
    first = row.cells[0]
    if not first.startswith("#") or numbers.is_missing(first):
        return False
    return (delimiter == SPACES and not first[1:2].isdigit()) or not row.numeric()


def _integers(row: Row, columns: Sequence[int]) -> list[int] | None:
    """The row's cells in these columns, if all of them are whole numbers that could be labels."""
    cells = [row.cell(column).strip() for column in columns]
    return [*map(int, cells)] if all(re.fullmatch("[0-9]{1,9}", cell) for cell in cells) else None


def _counts_up(labels: Sequence[int] | None) -> bool:
    """As 0,1,2,3,0 and 2021,2022,2023 do."""
    if labels is None or len(labels) < 3:
        return False
    pairs = list(itertools.pairwise(labels))
    return 2 * sum(b == a + 1 for a, b in pairs) >= len(pairs) and all(b in (0, a + 1) for a, b in pairs)


def _stands_above_fractions(first: Row, below: Sequence[Row], columns: Sequence[int]) -> bool:
    """Whether at least half of these columns have no whole number in any of the rows below."""
    others = [row for row in below if row.cells != first.cells]
    fractional = [column for column in columns if all(_integers(row, [column]) is None for row in others)]
    return len(others) >= _ENOUGH_ROWS and 2 * len(fractional) >= len(columns)


def _numbers_are_names(first: Row, below: Sequence[Row], columns: Sequence[int]) -> bool | None:
    """Pandas calls unnamed columns 0, 1, 2, and people call them by years. None if the row could be either."""
    labels = _integers(first, columns)
    if labels is None:
        return False
    unlike_the_rest = _stands_above_fractions(first, below, columns)
    if not all(b == 0 or b > a for a, b in itertools.pairwise(labels)):
        return None if unlike_the_rest and len(set(labels)) == len(labels) else False
    from_zero = len(labels) > 2 and labels == [*range(len(labels))]
    if from_zero and unlike_the_rest:
        return True
    counting_is_usual = 4 * sum(_counts_up(_integers(row, columns)) for row in below) > len(below)
    counts_alone = _counts_up(labels) and any(a + 2 == c for a, c in zip(labels, labels[2:], strict=False))
    return None if from_zero or unlike_the_rest or (counts_alone and not counting_is_usual) else False


def _is_header(first: Row, below: Sequence[Row], full: frozenset[int], known: Callable[[str], bool]) -> bool | None:
    """Judged by the cells that stand above numbers. None if there is a doubt."""
    numeric = first.numeric()
    words = [first.cells[n] for n in sorted((first.filled() - numeric) & full)]
    if any(not numbers.is_missing(word) for word in words):
        return True if not numeric & full or any(known(numbers.tidy(word)) for word in words) else None
    if words:
        return False
    return _numbers_are_names(first, below, sorted(numeric)) if numeric else True


def _name(cell: str) -> str:
    return re.sub(r"^#\s*", "", numbers.tidy(cell))


def _header_above(above: Sequence[Row], width: int, delimiter: str) -> tuple[Row | None, list[str]]:
    """A header that is less full than the examples: one with a name missing, or np.savetxt's comment."""
    if above and delimiter == SPACES and is_comment(above[-1], delimiter):
        names = re.findall(r"[^\s,;]+", _name(above[-1].lines[0]))
        if len(names) == width:
            return above[-1], names
    elif above and not above[-1].numeric() and 2 * len(above[-1].filled()) > width:
        return above[-1], [_name(cell) for cell in above[-1].cells]
    return None, []


def _refuse_second_header(path: Path, below: Sequence[Row]) -> None:
    """Pandas writes one for columns with two levels of names."""
    columns = sorted(below[0].numeric()) if below else []
    if columns and _counts_up(_integers(below[0], columns)) and _stands_above_fractions(below[0], below, columns):
        raise InputError(
            f"{path}, row {below[0].line}: {some(below[0].cells, 6)} look like a second row of names. "
            "Remove the row, or pass --header if the header is the one row above it."
        )


def find_layout(
    path: Path, sample: Sequence[Row], delimiter: str, header: bool | None, known: Callable[[str], bool]
) -> Layout:
    """The table starts at the first row that is as full as most. ``known`` says if a word is a name that we seek."""
    rows = [row for row in sample if delimiter != SPACES or not is_comment(row, delimiter)]
    numeric = [(row, columns) for row in rows if (columns := row.numeric())]
    if not numeric:
        raise InputError(f"{path} has no rows of numbers. Expected a header, and then one row for each example.")
    shapes = Counter(frozenset(row.filled()) for row, _ in numeric)
    usual = max(shapes, key=lambda shape: (shapes[shape], len(shape)))
    counts = Counter(column for _, columns in numeric for column in columns)
    full = frozenset(column for column, count in counts.items() if 2 * count >= len(numeric))
    needed = usual - {0} if len(usual) > 2 else usual  # pandas leaves its index column unnamed
    first = next(row for row in rows if row.filled() >= needed)
    above = [row for row in sample if row.line < first.line]
    below = [row for row, _ in numeric if row.line > first.line]
    width = max(first.filled() | usual) + 1

    earlier, names = _header_above(above, width, delimiter)
    is_header = _is_header(first, below, full, known)
    if is_header is None and earlier and is_comment(earlier, delimiter):
        is_header = False  # np.savetxt has named the columns
    if is_header is None and header is None:
        raise InputError(
            f"{path}, row {first.line}: cannot tell whether {some(first.cells, 6)} are the columns' names or an "
            "example. Pass --header or --no-header."
        )
    if header is not None and not (earlier and is_header is False):
        is_header = header
    if is_header:
        if header is None:
            _refuse_second_header(path, below)
        labels = sorted(first.numeric())
        distinct = bool(first.filled().difference(labels)) or _stands_above_fractions(first, below, labels)
        return Layout(first, [_name(cell) for cell in first.cells[:width]], first.line + 1, full, distinct)
    if earlier and header is not False:
        if len(names) < width:
            raise InputError(
                f"{path}, row {earlier.line}: the header has {len(names)} names, and the rows have {width} cells. "
                "Name every column, or pass --no-header and choose the columns by number with --map."
            )
        return Layout(earlier, names[: max(width, len(earlier.filled()))], earlier.line + 1, full)
    incomplete = (
        row.line
        for row, columns in numeric
        if row.line < first.line and (columns == row.filled() or 2 * len(columns & full) > len(full))
    )
    return Layout(None, [""] * width, next(incomplete, first.line), full)
