"""Graphs as data: straight-line, functional programs over named values."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from trainexport.ir import sizes

DType = Literal[
    "bool", "uint8", "int8", "int16", "int32", "int64",
    "float16", "bfloat16", "float32", "float64", "complex64", "complex128",
]  # fmt: skip
ITEM_SIZE: dict[str, int] = {
    "bool": 1, "uint8": 1, "int8": 1, "int16": 2, "int32": 4, "int64": 8,
    "float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "complex64": 8, "complex128": 16,
}  # fmt: skip

Name = Annotated[str, Meta(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$", max_length=256)]
Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Shape = Annotated[tuple[Count | str, ...], Meta(max_length=64)]
Phase = Literal["forward", "backward", "update"]


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Base of everything that is stored as JSON."""


class Value(Record, frozen=True):
    """A tensor. Without a shape it is a number that was read from a tensor, which size expressions may name."""

    name: Name
    dtype: DType
    shape: Shape | None = None

    @property
    def dims(self) -> tuple[int | str, ...]:
        return self.shape or ()

    @property
    def type(self) -> tuple[DType, Shape | None]:
        return self.dtype, self.shape

    def size(self, dims: Mapping[str, int]) -> int:
        """The number of elements, at the given dimensions."""
        return math.prod(int(sizes.evaluate(size, dims)) for size in self.dims)

    def bytes(self, dims: Mapping[str, int]) -> int:
        return self.size(dims) * ITEM_SIZE[self.dtype]


class Ref(Record, frozen=True, tag_field="is", tag="value"):
    """An argument that is an earlier value."""

    name: Name


class Size(Record, frozen=True, tag_field="is", tag="size"):
    """An argument computed from dimensions."""

    expression: str


class Special(Record, frozen=True, tag_field="is", tag="special"):
    """An argument that JSON has no literal for: a dtype, an infinity, NaN or a complex number."""

    kind: Literal["dtype", "float", "complex"]
    text: str


Constant = None | bool | Int64 | float | str | Special
Atom = None | bool | Int64 | float | str | Ref | Size | Special
Argument = Atom | tuple[Atom, ...]


class Node(Record, frozen=True):
    """One operator call. Arguments go by their schema names; those left at their default are left out."""

    op: str
    args: dict[str, Argument]
    results: tuple[Value | None, ...]
    phase: Phase
    layer: str = ""

    @property
    def result(self) -> Value:
        first = self.results[0]
        assert first is not None
        return first

    def values(self) -> list[Value]:
        return [value for value in self.results if value is not None]

    def ref(self, argument: str) -> str:
        """The name of the value passed as ``argument``."""
        found = self.args[argument]
        assert isinstance(found, Ref), (self.op, argument)
        return found.name

    def integers(self, argument: str) -> tuple[int, ...]:
        """The list of fixed integers passed as ``argument``. Empty if that is None or left out."""
        found = self.args.get(argument) or ()
        assert isinstance(found, tuple), (self.op, argument)
        numbers = tuple(item for item in found if isinstance(item, int))
        assert numbers == found, (self.op, argument)
        return numbers

    def atoms(self) -> Iterator[Atom]:
        for argument in self.args.values():
            yield from argument if isinstance(argument, tuple) else (argument,)

    def reads(self) -> list[str]:
        """The values and dimensions that the arguments name."""
        found: list[str] = []
        for argument in self.args.values():  # not through ``atoms``: every pass calls this for every node
            for atom in argument if type(argument) is tuple else (argument,):
                if type(atom) is Ref:
                    found.append(atom.name)
                elif type(atom) is Size:
                    found += sorted(sizes.names(atom.expression))
        return found


Role = Literal["state", "batch", "loss", "output", "gradient", "pending", "fault", "metric", "saved", "tangent"]


class Input(Record, frozen=True):
    role: Role
    key: str
    value: Value


class Output(Record, frozen=True):
    role: Role
    key: str
    value: Name


class Graph(Record, frozen=True):
    """An entry point. A bare name in a shape defines that dimension where it first appears."""

    inputs: tuple[Input, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Output, ...]

    def values(self) -> dict[str, Value]:
        found = {port.value.name: port.value for port in self.inputs}
        found.update((value.name, value) for node in self.nodes for value in node.values())
        return found

    def producers(self) -> dict[str, Node]:
        return {value.name: node for node in self.nodes for value in node.values()}

    def arguments(self) -> list[Input]:
        """The inputs that a caller passes: all but state."""
        return [port for port in self.inputs if port.role != "state"]

    def returned(self) -> list[Output]:
        """The outputs that a caller gets: all but state."""
        return [port for port in self.outputs if port.role != "state"]


def bare_dims(value: Value) -> tuple[tuple[int, str], ...]:
    """The axes whose size is a dimension's name alone, with that name."""
    return _bare_dims(value.shape or ())


@functools.lru_cache(maxsize=4096)
def _bare_dims(shape: tuple[int | str, ...]) -> tuple[tuple[int, str], ...]:
    return tuple((axis, size) for axis, size in enumerate(shape) if isinstance(size, str) and size.isidentifier())


def shape_argument(shape: tuple[int | str, ...]) -> tuple[Atom, ...]:
    return tuple(size if isinstance(size, int) else Size(size) for size in shape)


def shape_text(shape: tuple[int | str, ...]) -> str:
    return f"[{', '.join(map(str, shape))}]"
