"""Looking operators up: the rows of ``table.txt``, and the kernels that backends declare."""

import functools
from collections.abc import Iterable
from pathlib import Path

from trainexport.ops.row import Cost, Operator, parse_row

_TEXT = Path(__file__).with_suffix(".txt").read_text(encoding="utf-8")
# A row is parsed when it is first asked for, as a graph uses few of them.
_LINES = {line.partition("(")[0].split()[-1]: line for line in _TEXT.splitlines() if line and line[0] != "#"}
_parse = functools.cache(parse_row)
_KERNELS: dict[str, Operator] = {}


def is_storable(op: str) -> bool:
    """Whether a stored graph may call it. A kernel is not storable."""
    return op in _LINES


def describe(op: str) -> Operator:
    """The row of a storable operator or a kernel. KeyError for any other."""
    return _KERNELS.get(op) or _parse(_LINES[op])


def traits(op: str) -> Operator:
    """As ``describe``, for a graph whose operators may not have been checked. An unknown one has no traits."""
    return describe(op) if op in _LINES or op in _KERNELS else Operator(op)


def rows(namespace: str = "") -> list[Operator]:
    """The storable operators, or those of ``aten`` or ``trainexport`` alone, in the table's order."""
    return [describe(op) for op in _LINES if op.startswith(namespace)]


def lowest_version(ops: Iterable[str]) -> int:
    """The lowest format version that can hold all these operators."""
    return max((describe(op).since for op in ops), default=1)


def declare_kernel(
    name: str, *, view_of: str | None = None, fresh: bool = False, factory: bool = False, cost: Cost = "elements"
) -> str:
    """Declare an operator that a backend's passes may put into a graph, and give its name in nodes.

    ``execution.operators.implements`` gives it its function. The traits mean what they do in the table.
    """
    op = f"kernel.{name}"
    _KERNELS[op] = Operator(op, cost=cost, view_of=view_of, fresh=fresh, factory=factory)
    return op
