"""The two sides of a comparison, and what they are asked about."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from trainexport.artifact.signature import Signature
from trainexport.ir.graph import Graph

Port = tuple[str, str]  # a role and a key, as a graph's inputs and outputs have
Values = dict[Port, np.ndarray]
StateArrays = dict[str, np.ndarray]
Dims = dict[str, int]


class Refused(Exception):
    """A side does not take a batch, or gives nothing on it that could be compared."""


class RefusedOnPurpose(Refused):
    """A graph is stricter than eager by design, as when a first step takes only weights like those of the build."""


@dataclass(frozen=True)
class Call:
    """An entry point, the state to start from, and its other inputs.

    A call that ``continues`` starts from the state that its side's last call left, which need not be written again.
    """

    entry: str
    state: StateArrays
    given: Values
    continues: bool = False


class Side(Protocol):
    """One way to run the entry points. It holds the frozen weights itself, and is given all other state."""

    @property
    def name(self) -> str: ...

    def runs(self, entry: str, dims: Dims) -> bool:
        """Whether it has code of its own for an entry point at these sizes."""
        ...

    def run(self, call: Call) -> Values:
        """The entry point's outputs, with what it writes under the role "state". It changes nothing it is given."""
        ...

    def in_float64(self) -> "Side | None":
        """The same computation with no rounding to speak of, if this side can do that."""
        ...


@dataclass(frozen=True)
class Subject:
    """What is checked: the entry points, the batches that they take, and the state that training may change.

    ``trained`` has the parameters' keys, ``groups`` counts the optimizers' groups, and ``accumulate`` is the option.
    """

    graphs: Mapping[str, Graph]
    signature: Signature
    state: StateArrays
    trained: tuple[str, ...] = ()
    groups: int = 0
    accumulate: int = 1


def with_role(values: Values, role: str) -> StateArrays:
    """The values of one role, by key."""
    return {key: array for (own_role, key), array in values.items() if own_role == role}


def for_update(results: Values) -> Values:
    """What the entry point ``update`` takes from the results of ``gradients``."""
    handed = {port: array for port, array in results.items() if port[0] in ("gradient", "pending")}
    return handed | {("fault", "fault"): np.zeros((), np.int64)}
