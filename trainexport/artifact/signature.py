"""How an entry point is called: its arguments' structure, their tensors' types, and what it returns."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from trainexport.ir import conditions
from trainexport.ir.graph import Count, DType, Int64, Name, Record, Shape

UNFIT_PACKING = "the batch_sizes do not fit the packed data"  # eager would leave the rest of the data out
# How the problem of a guard starts that an ONNX model has for the batch's sizes.
WRONG_SIZES = "The model does not take these sizes:"
# The same for one that holds a first step to the weights of the build.
OTHER_WEIGHTS = "The first step was traced for the build's own weights, and these take another branch at"


class Leaf(Record, frozen=True, tag_field="is", tag="tensor"):
    """A tensor.

    Attributes:
        key: The key of the graph's input or output for it.
    """

    key: str


class Fixed(Record, frozen=True, tag_field="is", tag="fixed"):
    """A Python value that was traced as a constant.

    Attributes:
        value: That value. A call may pass no other.
    """

    value: bool | Int64 | float | str | None


class Items(Record, frozen=True, tag_field="is", tag="sequence"):
    """A tuple or a list.

    Attributes:
        items: What it holds, in order.
    """

    items: "tuple[Tree, ...]"


class Fields(Record, frozen=True, tag_field="is", tag="mapping"):
    """A mapping or a dataclass.

    Attributes:
        fields: What it holds, by name.
    """

    fields: "dict[str, Tree]"


Tree = Leaf | Fixed | Items | Fields


class Parameter(Record, frozen=True):
    """One of the arguments of a call.

    Attributes:
        name: The keyword that passes it.
        tree: Its structure.
        positional: Whether it may also be passed by position.
        optional: Whether it may be left out. It is then a constant: its default, or a keyword given at the build.
    """

    name: str
    tree: Tree
    positional: bool = True
    optional: bool = False


class TensorType(Record, frozen=True):
    """What a tensor of the batch must be.

    Attributes:
        dtype: The type of its elements.
        shape: Its sizes, as integers or as expressions on the dimensions.
    """

    dtype: DType
    shape: Shape


class Dim(Record, frozen=True):
    """A dynamic dimension.

    Attributes:
        min: Its smallest size.
        example: Its size in the build's example.
        max: Its largest size, if it has one.
        note: Why size 1 is ruled out, if it is.
    """

    min: Count
    example: Count
    max: Count | None = None
    note: str = ""


class Guard(Record, frozen=True):
    """What it means when a graph's fault is this guard's number (counting from 1).

    Attributes:
        problem: What was wrong with the batch, in words.
        inputs: The keys of the batch's tensors that the bad value came from.
    """

    problem: str
    inputs: tuple[str, ...] = ()


class Signature(Record, frozen=True):
    """The batches that an entry point takes, and what it returns for them.

    Attributes:
        parameters: The arguments of a call, in order.
        tensors: The type of each tensor in them, by key, in the order of the graph's inputs.
        dims: The dynamic dimensions, by name.
        constraints: Expressions on the dimensions, which must all be true.
        guards: The checks that the graph makes on the batch's values, and then those of its ONNX model on sizes.
        target: The argument that goes to the loss, and not to the model.
        outputs: The structure of the model's outputs, if they are returned.
        static_note: What to tell a caller who passes another size where the artifact takes only one.
    """

    parameters: tuple[Parameter, ...]
    tensors: dict[str, TensorType]
    dims: dict[Name, Dim] = {}
    constraints: tuple[str, ...] = ()
    guards: tuple[Guard, ...] = ()
    target: str | None = None
    outputs: Tree | None = None
    static_note: str = ""


def children(tree: Tree | None) -> Iterable[Tree]:
    """What a sequence or a mapping holds. Any other tree holds nothing."""
    if isinstance(tree, Items):
        return tree.items
    return tree.fields.values() if isinstance(tree, Fields) else ()


def leaves(tree: Tree | None) -> Iterator[str]:
    """The keys of a tree's tensors, in order."""
    if isinstance(tree, Leaf):
        yield tree.key
    for child in children(tree):
        yield from leaves(child)


def fill(tree: Tree, tensor: Callable[[str], object]) -> Any:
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


def constraint_in_words(
    dims: Mapping[str, Dim], constraint: str, at: Mapping[str, int] | None = None, general: bool = False
) -> str:
    """What a constraint asks for. ``at`` are the sizes of a batch that breaks it. ``general`` words suit any batch."""
    least, example = {name: dim.min for name, dim in dims.items()}, {name: dim.example for name, dim in dims.items()}
    return conditions.in_words(constraint, least, at or example, general)


def fields_of(value: object) -> Mapping[Any, Any] | None:
    """A mapping's items or a dataclass's fields; None for anything else."""
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None
