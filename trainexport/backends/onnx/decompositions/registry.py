"""The table of decompositions. Each takes the operator's arguments in its schema's order."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor

Decomposition = Callable[..., Tensor | Sequence[Tensor]]
D = TypeVar("D", bound=Decomposition)
Table = dict[str, Decomposition]
OF_REALS: Table = {}
OF_COMPLEX: Table = {}  # for a node that takes or gives complex numbers


def decomposes(*names: str, table: Table = OF_REALS) -> Callable[[D], D]:
    """A name stands for all of an operator's overloads; NAME.OVERLOAD for one."""

    def register(function: D) -> D:
        table.update(dict.fromkeys(names, function))
        return function

    return register


def look_up(table: Table, op: str) -> Decomposition | None:
    return table.get(op.partition(".")[2]) or table.get(op.split(".")[1])
