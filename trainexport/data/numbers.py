"""Numbers as people write them in tables, with either decimal mark."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

_FLAGS = {"true": "1", "false": "0"}
_OTHER = {".": ",", ",": "."}
_POWER = re.compile("[\u00b2\u00b3\u00b9\u2070-\u2089]")
_MISSING = re.compile(r"[+-]?(nan|inf|infinity)|n/?a|null|none|[-?.]*|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)


def _pattern(mark: str) -> re.Pattern[str]:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{_OTHER[mark]} ']\d{{3}})+)"
    return re.compile(rf"[+-]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?", re.ASCII)


_PATTERNS = {mark: _pattern(mark) for mark in _OTHER}
_PLAIN = {mark: re.compile(rf"[+-]?\d+(?:[{mark}]\d+)?(?:[eE][+-]?\d+)?", re.ASCII) for mark in _OTHER}


def tidy(cell: str) -> str:
    """Without padding, invisible characters and typographic signs."""
    if not cell.isascii():
        cell = "".join(each for each in unicodedata.normalize("NFKC", cell) if unicodedata.category(each) != "Cf")
        cell = cell.replace("\N{MINUS SIGN}", "-").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return cell.strip()


def spelling(cell: str, mark: str) -> str | None:
    """The cell as Python spells it if ``mark`` is the decimal mark, or None if it then is no number."""
    if _PLAIN[mark].fullmatch(cell):
        return cell.replace(",", ".")
    if _POWER.search(cell):  # tidying would make 102 of ten squared
        return None
    cell = tidy(cell)
    if not _PATTERNS[mark].fullmatch(cell):
        return _FLAGS.get(cell.lower())
    return re.sub(f"[{_OTHER[mark]} ']", "", cell).replace(",", ".")


def plain_values(cells: Sequence[str], mark: str) -> np.ndarray | None:
    """Many cells at once, which is faster. None unless every one is a finite number with nothing to tidy."""
    if not re.fullmatch(f"[-+0-9eE{mark}]*", "".join(cells)):
        return None
    try:
        values = np.array([float(cell.replace(",", ".")) for cell in cells])
    except ValueError:
        return None
    return values if np.isfinite(values).all() else None


def is_number(cell: str) -> bool:
    return spelling(cell, ".") is not None or spelling(cell, ",") is not None


def is_missing(cell: str) -> bool:
    """Whether the cell says what programs write in place of a number."""
    return bool(_MISSING.fullmatch(tidy(cell)))
