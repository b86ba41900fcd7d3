"""A condition on sizes, in words. Tracing writes long ones, so this goes by where one holds, not by its form."""

import ast
import itertools
from collections.abc import Mapping, Sequence

from trainexport.ir import sizes

Dims = Mapping[str, int]
Run = tuple[int, int]  # its first size and its last

_FAR = 2048  # sizes are tried this far beyond twice the one at hand
_LONGEST_PERIOD = 256
_FEW, _SHORT = 3, 40
_COMPARISONS = {
    ast.Eq: "must equal", ast.NotEq: "cannot equal", ast.Lt: "must be less than", ast.LtE: "cannot be more than",
    ast.Gt: "must be more than", ast.GtE: "cannot be less than",
}  # fmt: skip


def holds(condition: str, dims: Dims) -> bool:
    """It does not at sizes for which it cannot be computed."""
    try:
        return bool(sizes.evaluate(condition, dims))
    except (ArithmeticError, TypeError, ValueError):
        return False


def _listed(items: Sequence[object], conjunction: str) -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} {conjunction} {last}" if others else last


class _Line:
    """Where a condition holds as one dimension goes from its least size upwards, and the others stay."""

    def __init__(self, condition: str, name: str, at: Dims, least: int) -> None:
        self.name, self.at, self.sizes = name, at[name], range(least, min(2 * at[name], 2**16) + _FAR)
        self.good = [size for size in self.sizes if holds(condition, {**at, name: size})]
        edges = [self.sizes.start - 1, *self.good, self.sizes.stop]
        self.bad: list[Run] = [(low + 1, high - 1) for low, high in itertools.pairwise(edges) if high > low + 1]

    def run_in_words(self, run: Run) -> str:
        first, last = run
        if first == last:
            return str(first)
        if last == self.sizes[-1]:
            return f"{first} or more"
        return f"{last} or less" if first == self.sizes[0] else f"from {first} to {last}"

    def in_words(self) -> str:
        if len(self.bad) <= _FEW:
            return f"{self.name} cannot be {', nor '.join(map(self.run_in_words, self.bad))}"
        for period in range(2, _LONGEST_PERIOD + 1):
            rests = {size % period for size in self.good}
            if len(rests) <= _FEW and self.good == [size for size in self.sizes if size % period in rests]:
                above = "" if rests == {0} else f"{_listed(sorted(rests), 'or')} more than "
                return f"{self.name} must be {above}a multiple of {period}"
        nearest = sorted(sorted(self.good, key=lambda size: abs(size - self.at))[:4])
        return f"{self.name} can only have some sizes, such as {_listed(nearest, 'or')}"


def _as_box(condition: str, lines: Sequence[_Line]) -> str | None:
    """The words for a condition that fails just where each dimension is within one run of sizes."""
    if any(len(line.bad) != 1 for line in lines):
        return None
    tried = []
    for line in lines:
        first, last = line.bad[0]
        near = {line.sizes[0], first - 1, first, (first + last) // 2, last, last + 1, 2 * last + 3, line.sizes[-1]}
        tried.append([size for size in near if size in line.sizes])
    for point in itertools.product(*tried):
        is_inside = all(line.bad[0][0] <= size <= line.bad[0][1] for line, size in zip(lines, point, strict=True))
        if holds(condition, {line.name: size for line, size in zip(lines, point, strict=True)}) == is_inside:
            return None
    runs = {line.name: line.run_in_words(line.bad[0]) for line in lines if line.good}
    (name, words), *others = runs.items()
    if others and all(other == words for _, other in others):
        return f"{_listed(list(runs), 'and')} cannot {'both' if len(runs) == 2 else 'all'} be {words}"
    return f"{name} cannot be {words}" + "".join(f" while {other} is {its}" for other, its in others)


def _as_comparison(condition: str) -> str | None:
    match sizes.tree(condition):
        case ast.Compare(left, [comparison], [right]) if len(condition) <= _SHORT:
            return f"{ast.unparse(left)} {_COMPARISONS[type(comparison)]} {ast.unparse(right)}"
    return None


def _failing_point(condition: str, least: Dims, usual: Dims) -> Dims | None:
    tried = [
        [size + 1, size - 1, *range(least[name], least[name] + 8), 2 * size + 1, 16 * size]
        for name, size in usual.items()
    ]
    points = (dict(zip(usual, point, strict=True)) for point in itertools.islice(itertools.product(*tried), 2000))
    return next((at for at in points if all(at[n] >= least[n] for n in at) and not holds(condition, at)), None)


def _decides_alone(condition: str, line: _Line, least: Dims, at: Dims) -> bool:
    """Whether the line is the same at several sizes of the other dimensions."""
    elsewhere = [
        {name: least[name] for name in at},
        *({n: size + more for n, size in at.items()} for more in (1, 2, 29)),
    ]
    same = {line.name: line.at}
    return all(_Line(condition, line.name, {**each, **same}, least[line.name]).good == line.good for each in elsewhere)


def in_words(condition: str, least: Dims, at: Dims, general: bool = False) -> str:
    """``least`` has each dimension's smallest size. The words are best if the condition fails ``at`` the given ones.

    If they must be ``general``, they do not speak of those sizes.
    """
    given = {name: size for name, size in at.items() if name in sizes.names(condition)}
    failing = _failing_point(condition, least, given) if holds(condition, given) else given
    lines = [_Line(condition, name, failing, least[name]) for name in failing] if failing and len(given) <= 4 else []
    vague = f"{_listed(list(given) or ['the sizes'], 'and')} must fit the model{' together' * (len(given) != 1)}"
    if not (deciding := [line for line in lines if line.good and line.bad]):
        return _as_comparison(condition) or vague
    assert failing is not None
    if len(lines) == 1 or _decides_alone(condition, deciding[0], least, failing):
        return deciding[0].in_words()
    others = [f"{name} is {size}" for name, size in failing.items() if name != deciding[0].name]
    return (
        _as_box(condition, lines)
        or _as_comparison(condition)
        or (vague if general else f"where {_listed(others, 'and')}, {deciding[0].in_words()}")
    )
