"""Numbers as people write them in tables, with either decimal mark."""

import re
import unicodedata

_FLAGS = {"true": 1.0, "false": 0.0}
_OTHER = {".": ",", ",": "."}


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


def parse(cell: str, mark: str) -> float | None:
    """The cell's value if ``mark`` is the decimal mark, or None if it then is no number."""
    if _PLAIN[mark].fullmatch(cell):
        return float(cell.replace(",", "."))
    cell = tidy(cell)
    if not _PATTERNS[mark].fullmatch(cell):
        return _FLAGS.get(cell.lower())
    return float(re.sub(f"[{_OTHER[mark]} ']", "", cell).replace(",", "."))


def is_number(cell: str) -> bool:
    return any(parse(cell, mark) is not None for mark in _OTHER)
