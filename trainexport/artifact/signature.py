"""How an entry point is called: its arguments' structure, their tensors' types, and what it returns."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from trainexport.ir.graph import Count, DType, Int64, Name, Record, Shape


class Leaf(Record, frozen=True, tag_field="is", tag="tensor"):
    key: str


class Fixed(Record, frozen=True, tag_field="is", tag="fixed"):
    """A Python value that was traced as a constant."""

    value: bool | Int64 | float | str | None


class Items(Record, frozen=True, tag_field="is", tag="sequence"):
    items: "tuple[Tree, ...]"


class Fields(Record, frozen=True, tag_field="is", tag="mapping"):
    fields: "dict[str, Tree]"


Tree = Leaf | Fixed | Items | Fields


class Parameter(Record, frozen=True):
    """One of the model's arguments. An optional one is a constant: its default, or a keyword given at build time."""

    name: str
    tree: Tree
    positional: bool = True
    optional: bool = False


class TensorType(Record, frozen=True):
    dtype: DType
    shape: Shape


class Dim(Record, frozen=True):
    """A dynamic dimension: its range, its size in the build's example, and why size 1 is ruled out, if it is."""

    min: Count
    example: Count
    max: Count | None = None
    note: str = ""


class Guard(Record, frozen=True):
    """What it means when a graph's fault is this guard's number (counting from 1)."""

    problem: str
    inputs: tuple[str, ...] = ()


class Signature(Record, frozen=True):
    parameters: tuple[Parameter, ...]
    tensors: dict[str, TensorType]
    dims: dict[Name, Dim] = {}
    constraints: tuple[str, ...] = ()
    guards: tuple[Guard, ...] = ()
    target: str | None = None
    outputs: Tree | None = None
    static_note: str = ""


def leaves(tree: Tree | None) -> Iterator[str]:
    """The keys of a tree's tensors, in order."""
    if isinstance(tree, Leaf):
        yield tree.key
    elif isinstance(tree, Items | Fields):
        for child in tree.items if isinstance(tree, Items) else tree.fields.values():
            yield from leaves(child)


def fill(tree: Tree, tensor: Callable[[str], Any]) -> Any:
    """The tree as plain tuples and dicts, with ``tensor(key)`` at each leaf."""
    if isinstance(tree, Leaf):
        return tensor(tree.key)
    if isinstance(tree, Items):
        return tuple(fill(item, tensor) for item in tree.items)
    if isinstance(tree, Fields):
        return {name: fill(field, tensor) for name, field in tree.fields.items()}
    return tree.value


def example_dims(signature: Signature) -> dict[str, int]:
    """The size of each dynamic dimension in the build's example."""
    return {name: dim.example for name, dim in signature.dims.items()}


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """A mapping's items or a dataclass's fields; None for anything else."""
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None
