"""Recognising the rows with which a spreadsheet sums up the others."""

import re
from collections import Counter

import numpy as np

from trainexport.data import numbers

_TOTAL = re.compile(
    r"((sub|grand)[ -]?)?total(s|e|es|en)?\b.*|.* (sub)?total|sum|sums|somme|suma|soma|totaal|gesamt\w*|\w*summe"
    r"|ergebnis|итого|всего|合計|合计|总计",
)
_STATISTIC = re.compile(r"average|avg|mean|median|std|stdev|count|all|overall|mittelwert|durchschnitt|moyenne")
_ENOUGH_ROWS = 5
_ROUNDING = 0.01


class TotalsDetector:
    """Watches the rows go by. A row is suspect by its label, or by being the sum of all the others."""

    def __init__(self) -> None:
        self._suspect: tuple[int, str] | None = None
        self._statistics, self._statistic_lines = Counter[str](), dict[str, int]()
        self._rows = 0
        self._ends: list[tuple[int, np.ndarray]] = []
        self._sum, self._largest = np.zeros(1), np.zeros(1)

    def see_label(self, line: int, label: str) -> None:
        """``label`` is the row's first cell that no input takes."""
        word = numbers.tidy(label).casefold().strip(":.* ")
        if _STATISTIC.fullmatch(word):  # it may be a category instead, and then it comes again
            self._statistics[word] += 1
            self._statistic_lines[word] = line
        elif self._suspect is None and len(word) < 40 and _TOTAL.fullmatch(word):
            self._suspect = line, f"it is labelled {label.strip()!r}"

    def see_values(self, lines: list[int], values: np.ndarray) -> None:
        """Takes the next rows. Only the file's two ``_ends`` may be sums; ``_largest`` is over the rows between."""
        first = self._ends[0] if self._ends else (lines[0], values[0])
        others = values if self._ends else values[1:]
        if len(self._ends) > 1:
            others = np.vstack([self._ends[1][1], others])
        self._largest = np.maximum(self._largest, np.abs(others[:-1]).max(0, initial=0))
        self._ends = [first, (lines[-1], values[-1])]
        self._sum, self._rows = self._sum + values.sum(0), self._rows + len(values)

    def _is_sum(self, row: np.ndarray) -> bool:
        others = self._sum - row
        telling = (row != 0) | (others != 0)
        equal = telling & (np.abs(row - others) <= _ROUNDING * np.abs(row))
        stands_out = (equal & (np.abs(row) > self._largest)).any()
        return bool(stands_out and equal.sum() >= max(2, 0.6 * telling.sum()))

    def suspect(self) -> tuple[int, str] | None:
        """A line, and why it may be no example."""
        if self._suspect:
            return self._suspect
        for line, row in self._ends if self._rows >= _ENOUGH_ROWS else ():
            if self._is_sum(row):
                return line, "its numbers are the sums of the other rows"
        once = (word for word, count in self._statistics.items() if count == 1)
        return next(((self._statistic_lines[word], f"it is labelled {word!r}") for word in once), None)
