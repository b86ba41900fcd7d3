"""The table of rules. A rule takes the emitter and an operator's arguments in its schema's order."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from onnxscript import ir

Rule = Callable[..., ir.Value | Sequence[ir.Value]]
R = TypeVar("R", bound=Rule)
RULES: dict[str, Rule] = {}


def translates(*names: str) -> Callable[[R], R]:
    """A name stands for all of an operator's overloads; NAME.OVERLOAD for one."""

    def register(rule: R) -> R:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def find(op: str) -> Rule | None:
    name = op.partition(".")[2]
    return RULES.get(name) or RULES.get(name.partition(".")[0])
