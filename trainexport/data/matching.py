"""Which array, or which columns, each of an artifact's inputs reads. An ambiguity is an error, never a guess."""

import math
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence

from trainexport.artifact.graph import shape_text
from trainexport.artifact.signature import Signature
from trainexport.errors import InputError, some, suggest

_TARGETS = frozenset({"y", "label", "labels", "target", "targets", "class", "classes"})


def simple(name: str) -> str:
    """A name without its letter case, and with one spelling of its word breaks."""
    return re.sub(r"[\s_.-]+", "_", unicodedata.normalize("NFKC", name).casefold()).strip("_")


def _is_target(name: str) -> bool:
    return not _TARGETS.isdisjoint(simple(name).split("_"))


def _only(candidates: list[int], names: Sequence[str], key: str) -> list[int]:
    if len(candidates) > 1:
        listed = some(names[position] for position in candidates)
        raise InputError(f"The input {key!r} could be any of {listed}. Choose with --map {key}=NAME.")
    return candidates


def _named(wanted: str, names: Sequence[str], key: str) -> list[int]:
    exact = [position for position, name in enumerate(names) if name == wanted]
    return _only(exact or [n for n, name in enumerate(names) if simple(name) == simple(wanted)], names, key)


def _chosen(text: str, names: Sequence[str], key: str) -> list[int]:
    """A name, or a column's number, or FIRST:LAST; or several of those with commas between."""

    def one(part: str) -> int:
        if found := _named(part, names, key):
            return found[0]
        if part.isdecimal() and 1 <= int(part) <= len(names):
            return int(part) - 1
        raise InputError(f"The data has no {part!r}.{suggest(part, names)} It has {some(filter(None, names), 12)}.")

    ends = ([one(end) for end in part.split(":", 1)] for part in text.split(","))
    return _named(text, names, key) or [position for pair in ends for position in range(pair[0], pair[-1] + 1)]


def _by_name(signature: Signature, names: Sequence[str], chosen: Mapping[str, str]) -> dict[str, list[int]]:
    if unknown := [key for key in chosen if key not in signature.tensors]:
        raise InputError(f"The artifact has no input {unknown[0]!r}. Its inputs are {some(signature.tensors, 20)}.")
    found = {key: _chosen(text, names, key) for key, text in chosen.items()}
    for key in signature.tensors:
        if key not in found and (same := _named(key, names, key) or _named(key.rpartition(".")[2], names, key)):
            found[key] = same
    return found


def _free(names: Sequence[str], found: Mapping[str, list[int]]) -> list[int]:
    taken = {position for positions in found.values() for position in positions}
    return [position for position in range(len(names)) if position not in taken]


def _add_target(signature: Signature, names: Sequence[str], found: dict[str, list[int]]) -> None:
    targets = [key for key in signature.tensors if key not in found and (key == signature.target or _is_target(key))]
    if len(targets) == 1:
        free = _free(names, found)
        usual = [n for n in free if simple(names[n]) in _TARGETS] or [n for n in free if _is_target(names[n])]
        found |= {targets[0]: _only(usual, names, targets[0])} if usual else {}


def _unmatched(signature: Signature, key: str, names: Sequence[str], what: str, example: str) -> InputError:
    tensor = signature.tensors[key]
    held = f"The data has {some(filter(None, names), 12)}" if any(names) else "The file has no header"
    return InputError(
        f"Cannot tell which {what} the input {key!r} ({tensor.dtype}{shape_text(tensor.shape)}). {held}. "
        f"Use the input's name in the file, or pass --map {key}={example}."
    )


def match_arrays(signature: Signature, names: Sequence[str], chosen: Mapping[str, str]) -> dict[str, str]:
    """By name; the target by a usual name; a last input by the last array; and np.savez's arr_N by order."""
    if not chosen and list(names) == [f"arr_{n}" for n in range(len(signature.tensors))]:
        return dict(zip(signature.tensors, names, strict=True))
    found = _by_name(signature, names, chosen)
    _add_target(signature, names, found)
    missing = [key for key in signature.tensors if len(found.get(key, ())) != 1]
    if len(missing) == 1 and missing[0] not in found and len(free := _free(names, found)) == 1:
        found[missing.pop()] = free
    if missing:
        raise _unmatched(signature, missing[0], names, "array is", "ARRAY")
    return {key: names[found[key][0]] for key in signature.tensors}


def _numbered(key: str, names: Sequence[str], free: Sequence[int]) -> list[int]:
    """The columns KEY0, KEY1 and so on, in the order of their numbers."""
    stems = [simple(key), *(sorted(_TARGETS) if _is_target(key) else ())]
    for stem in stems:
        matches = ((re.fullmatch(rf"{re.escape(stem)}_?\[?(\d+)\]?", simple(names[n])), n) for n in free)
        if found := sorted((int(match[1]), position) for match, position in matches if match):
            if len(dict(found)) < len(found):
                raise InputError(f"Two of the columns for {key!r} have the same number. Rename one, or pass --map.")
            return [position for _, position in found]
    return []


def _in_order(names: Sequence[str], columns: list[int]) -> list[int]:
    """Columns that differ in a number alone go by that number; any others stay as the file has them.

    A dash may be a minus sign, as in t-2, t-1.
    """
    parts = [re.fullmatch(r"(\D*)(\d+)", simple(names[column])) for column in columns]
    if (
        all(parts)
        and not any(re.search(r"-\d", names[column]) for column in columns)
        and len({part[1] for part in parts if part}) == 1
    ):
        return [
            column for _, column in sorted((int(part[2]), c) for part, c in zip(parts, columns, strict=True) if part)
        ]
    return columns


def as_before(names: Sequence[str], columns: list[int], earlier: Sequence[str]) -> list[int]:
    """The same columns as in an earlier file keep that file's order, which is the one that the weights have learnt."""
    own, wanted = {simple(names[column]): column for column in columns}, [simple(name) for name in earlier]
    return [own[name] for name in wanted] if len(own) == len(columns) and sorted(own) == sorted(wanted) else columns


def match_columns(
    signature: Signature, names: Sequence[str], chosen: Mapping[str, str], wordy: Collection[int] = ()
) -> dict[str, list[int]]:
    """As for arrays. An input with several values a row takes KEY0, KEY1, ..., or else all the columns left.

    If those are too many, the ``wordy`` ones are left out.
    """
    widths = {
        key: None if any(isinstance(size, str) for size in tensor.shape[1:]) else math.prod(map(int, tensor.shape[1:]))
        for key, tensor in signature.tensors.items()
    }
    found = {k: columns for k, columns in _by_name(signature, names, chosen).items() if k in chosen or widths[k] == 1}
    for key in widths:
        if key not in found and (columns := _numbered(key, names, _free(names, found))):
            found |= {key: columns} if widths[key] in (None, len(columns)) else {}
    if [widths[key] for key in widths if key not in found and (key == signature.target or _is_target(key))] == [1]:
        _add_target(signature, names, found)
    missing = [key for key in widths if key not in found]
    if len(missing) == 1:  # a column with no name under a header is an index or padding
        rest = [
            n for n in _free(names, found) if not any(names) or not re.fullmatch(r"(unnamed:_0)?", simple(names[n]))
        ]
        numeric = [n for n in rest if n not in wordy]
        key = missing.pop()
        found[key] = _in_order(names, numeric if len(numeric) == widths[key] else rest)
    if missing:
        raise _unmatched(signature, missing[-1], names, "columns make", "COLUMN (a name or a number)")
    for key, columns in found.items():
        if not columns:
            raise _unmatched(signature, key, names, "columns make", "COLUMN (a name or a number)")
        if widths[key] not in (None, len(columns)):
            listed = some((names[n] or n + 1 for n in columns), 6)
            raise InputError(
                f"The input {key!r} needs {widths[key]} columns, and {len(columns)} are there for it "
                f"({listed}). Name them with --map {key}=FIRST:LAST or --map {key}=A,B,C."
            )
    return found
