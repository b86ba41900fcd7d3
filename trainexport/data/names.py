"""What the names of arrays and columns say."""

import re
import unicodedata
from collections.abc import Sequence

from trainexport.errors import InputError, some, suggest

TARGETS = frozenset({"y", "label", "labels", "target", "targets", "class", "classes"})
_ALSO_FEATURES = frozenset({"y", "class", "classes"})
_QUALIFIERS = frozenset("train training test val valid validation dev eval true id ids idx index value values".split())


def simple(name: str) -> str:
    """A name without its letter case, and with one spelling of its word breaks."""
    return re.sub(r"[\s_.-]+", "_", unicodedata.normalize("NFKC", name).casefold()).strip("_")


def mentions_target(name: str) -> bool:
    return not TARGETS.isdisjoint(simple(name).split("_"))


def means_target(name: str) -> bool:
    """As 'y_train' and 'class label' do, and 'ticket class' does not."""
    return mentions_target(name) and set(simple(name).split("_")) <= TARGETS | _QUALIFIERS


def could_be_feature(name: str) -> bool:
    """A 'y' may be a coordinate, and a 'class' a passenger's."""
    return set(re.findall(r"[^\W\d_]+", simple(name))) & TARGETS <= _ALSO_FEATURES


def is_index(name: str) -> bool:
    """Whether it is what pandas calls an index that has no name."""
    return bool(re.fullmatch(r"|unnamed:_0|index_level_\d+", simple(name)))


def only(candidates: list[int], names: Sequence[str], key: str) -> list[int]:
    """The candidates for the input ``key``, unless there are several."""
    if len(candidates) > 1:
        listed = some(names[position] for position in candidates)
        raise InputError(f"The input {key!r} could be any of {listed}. Choose with --map {key}=NAME.")
    return candidates


def named(wanted: str, names: Sequence[str], key: str) -> list[int]:
    """The position of that name, if there is one."""
    exact = [position for position, name in enumerate(names) if name == wanted]
    return only(exact or [n for n, name in enumerate(names) if simple(name) == simple(wanted)], names, key)


def selected(text: str, names: Sequence[str], key: str) -> list[int]:
    """A name, or a column's number, or FIRST:LAST; or several of those with commas between."""

    def one(part: str) -> int:
        if not part.strip():
            raise InputError(f"--map {key}={text} lacks a name or a number.")
        if found := named(part, names, key):
            return found[0]
        if part.strip().isdecimal() and 1 <= int(part) <= len(names):
            return int(part) - 1
        held = some(filter(None, names), 12) or f"{len(names)} columns and no header"
        raise InputError(f"The data has no {part!r}.{suggest(part, names)} It has {held}.")

    if text.strip() and (whole := named(text, names, key)):
        return whole
    positions: list[int] = []
    for part in text.split(","):
        ends = named(part, names, key) if ":" in part else []
        ends = ends or [one(end) for end in part.split(":", 1)]
        if ends[0] > ends[-1]:
            raise InputError(f"--map {key}={text}: the range {part!r} runs backwards in this file.")
        positions += range(ends[0], ends[-1] + 1)
    return positions


def numbered(stem: str, names: Sequence[str], free: Sequence[int], key: str) -> list[int]:
    """The columns STEM0, STEM1 and so on, in the order of their numbers."""
    matches = ((re.fullmatch(rf"{re.escape(stem)}_?\[?(\d+)\]?", simple(names[n])), n) for n in free)
    found = sorted((int(match[1]), position) for match, position in matches if match)
    if len(dict(found)) < len(found):
        raise InputError(f"Two of the columns for {key!r} have the same number. Rename one, or pass --map.")
    return [position for _, position in found]


def in_order(names: Sequence[str], columns: list[int]) -> list[int]:
    """Columns that differ in a number alone go by that number; any others stay as the file has them.

    A dash may be a minus sign, as in t-2, t-1. A number that comes again, as in 0, 1, 0, 1, starts another series.
    """
    matches = {column: re.fullmatch(r"(\D*)(\d+)", simple(names[column])) for column in columns}
    numbers = {column: int(match[2]) for column, match in matches.items() if match}
    stems = {match[1] for match in matches.values() if match}
    has_dash = any(re.search(r"-\d", names[column]) for column in columns)
    if len(set(numbers.values())) == len(columns) and len(stems) == 1 and not has_dash:
        return sorted(columns, key=numbers.__getitem__)
    return columns
