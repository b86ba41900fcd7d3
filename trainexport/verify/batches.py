"""Batches to compare on: the example's rows at other sizes, and made-up rows where the example is gone."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from trainexport.artifact.signature import Signature, example_dims
from trainexport.artifact.tensors import numpy_dtype
from trainexport.ir import conditions, sizes
from trainexport.ir.graph import Graph, Value
from trainexport.verify.sides import Dims, Subject, Values

Rows = dict[str, np.ndarray]  # by input

SHIFTS = 3  # rotations to try at size 1: a single row may have no finite loss, as when its label is ignored
_MAX_GROWTH = 64  # a size this many times the example's is too costly to try
_FAR_ROWS = (37, 19)  # more than a vector's width, and a multiple of none
_FAR_ELEMENTS = 20_000_000  # of all tensors that grow with the batch: a larger trial would slow the build too much
_FEW_INTEGERS = 4


@dataclass(frozen=True)
class TrialBatch:
    """The inputs other than state: a batch's tensors and, for a stage, the gradients of its outputs."""

    dims: Dims
    values: Values


def resampled(subject: Subject, rows: Rows, dims: Dims, shift: int = 0) -> TrialBatch:
    """The rows, cut or repeated to these dimensions, and rotated by ``shift``."""
    values: Values = {}
    for key, declared in subject.signature.tensors.items():
        array = rows[key]
        for axis, size in enumerate(declared.shape):
            start = shift if axis == 0 and isinstance(size, str) else 0
            if (length := sizes.evaluate(size, dims)) != array.shape[axis] or start:
                array = array.take(np.arange(start, start + length), axis, mode="wrap")
        values["batch", key] = array
    generator = np.random.default_rng(shift)
    for port in (port for graph in subject.graphs.values() for port in graph.inputs if port.role == "tangent"):
        shape = [sizes.evaluate(size, dims) for size in port.value.dims]
        values["tangent", port.key] = np.asarray(generator.standard_normal(shape), numpy_dtype(port.value.dtype))
    return TrialBatch(dims, values)


def _broken(signature: Signature, dims: Dims) -> list[str]:
    """The constraints that do not hold at these sizes."""
    return [constraint for constraint in signature.constraints if not conditions.holds(constraint, dims)]


def _in_range(signature: Signature, dims: Dims, least: int = 1) -> bool:
    return all(max(dim.min, least) <= dims[name] <= (dim.max or dims[name]) for name, dim in signature.dims.items())


def is_allowed(signature: Signature, dims: Dims) -> bool:
    """Whether the artifact takes a batch of these sizes."""
    return _in_range(signature, dims) and not _broken(signature, dims)


def axis_of(signature: Signature, name: str) -> int:
    """The axis on which a dimension first appears."""
    return next(tensor.shape.index(name) for tensor in signature.tensors.values() if name in tensor.shape)


def _changed(signature: Signature, change: int) -> Iterator[Dims]:
    """The example's sizes, moved. Rows first move otherwise than lengths, so that a square example loses its shape."""
    example = example_dims(signature)
    is_rows = {name: axis_of(signature, name) == 0 for name in example}
    for of_rows, of_lengths in ((change, 2 * change), (change, change), (change, 0), (0, change)):
        yield {name: size + (of_rows if is_rows[name] else of_lengths) for name, size in example.items()}
    for name, size in example.items():
        yield example | {name: size + change}


def nearby_sizes(signature: Signature, direction: int) -> Iterator[Dims]:
    """Sizes a little below (-1) or above (1) the example's, none of them 1."""
    for change in (1, 2, 3, 4, 5, 7, 8, 14, 16, 32, 64, 128):
        for dims in _changed(signature, direction * change):
            if _in_range(signature, dims, least=2):
                yield dims


def with_rows(signature: Signature, rows: int) -> Dims:
    """The example's sizes, with this many rows."""
    return {name: rows if axis_of(signature, name) == 0 else size for name, size in example_dims(signature).items()}


def with_ones(signature: Signature) -> Iterator[Dims]:
    """The example's sizes with each dimension at 1, and then with all of them, as far as the artifact takes those."""
    example = example_dims(signature)
    names = [name for name, dim in signature.dims.items() if dim.min <= 1]
    for ones in dict.fromkeys([*((name,) for name in names), tuple(names)]):
        if ones and is_allowed(signature, dims := example | dict.fromkeys(ones, 1)):
            yield dims


def _grows_with(value: Value, dims: Dims) -> bool:
    """Whether a value's size depends on these dimensions, and on nothing else."""
    names = {name for size in value.dims if isinstance(size, str) for name in sizes.names(size)}
    return bool(names) and names <= dims.keys()


def is_affordable(graph: Graph, dims: Dims) -> bool:
    """Whether a trial at these sizes is small enough not to slow the build much."""
    return sum(value.size(dims) for value in graph.values().values() if _grows_with(value, dims)) <= _FAR_ELEMENTS


def far_more_rows(signature: Signature, graph: Graph) -> Iterator[Dims]:
    """Where loops are vectorised or shared among threads, and where a rounded size has changed."""
    example = example_dims(signature)
    rows = max((size for name, size in example.items() if axis_of(signature, name) == 0), default=0)
    for count in sorted({*_FAR_ROWS, 2 * rows + 1, 2 * rows - 1}, reverse=True):
        dims = with_rows(signature, count)
        if count > rows + 1 and is_affordable(graph, dims):
            yield dims


def breaking(signature: Signature, constraint: str) -> Dims | None:
    """The sizes nearest to the example's at which this constraint, and no other that is an inequality, is false.

    A dimension moves alone, or with one that equals it in the example, as a target's height follows an image's.
    """
    example, names = example_dims(signature), sorted(sizes.names(constraint))
    pairs = [(name, other) for name in names for other in example if other != name and example[other] == example[name]]
    groups = [*((name,) for name in names), *pairs]
    for change in itertools.chain.from_iterable((n, -n) for n in range(1, 4096)):
        for group in groups:
            usual = example[group[0]]
            dims = example | dict.fromkeys(group, usual + change)
            if _in_range(signature, dims, least=2) and usual + change <= _MAX_GROWTH * usual:
                failing = _broken(signature, dims)
                if constraint in failing and all(is_exception(each) for each in failing):
                    return dims
    return None


def is_exception(constraint: str) -> bool:
    """Whether a constraint only rules out an equality, as those that torch's layout shortcuts add do."""
    return constraint.count("!=") == 1 and not any(sign in constraint for sign in ("<", ">", "==", " and ", " or "))


def _index_limits(subject: Subject, key: str) -> list[int]:
    """The bounds of the indices that are made from an input, largest first."""
    graph = subject.graphs.get("gradients") or next(iter(subject.graphs.values()))
    producers, limits = graph.producers(), set()
    flags = [name for node in graph.nodes if node.op == "trainexport.first_fault" for name in node.reads()]
    for flag, guard in zip(flags, subject.signature.guards, strict=False):
        high = producers[flag].args.get("high") if flag in producers else None
        if key in guard.inputs and isinstance(high, int) and high > 2:
            limits.add(high)
    return sorted(limits, reverse=True)


def _draws(subject: Subject, key: str, generator: np.random.Generator) -> list[np.ndarray]:
    """Values for one input. The first suit almost any model, and the others follow from the boldest down."""
    declared = subject.signature.tensors[key]
    shape = [sizes.evaluate(size, example_dims(subject.signature)) for size in declared.shape]
    draws: list[np.ndarray]
    if "float" in declared.dtype or "complex" in declared.dtype:
        draws = [generator.random(shape), generator.standard_normal(shape)]
    else:
        flags = generator.random(shape) < 0.75  # zeros stay common, for a mask or padding
        most = 2 if declared.dtype == "bool" else np.iinfo(declared.dtype).max
        limits = [limit for limit in (*_index_limits(subject, key), _FEW_INTEGERS) if limit <= most]
        draws = [flags, *(flags * generator.integers(1, limit, shape) for limit in limits)]
    return [np.asarray(each).astype(numpy_dtype(declared.dtype)) for each in draws]


def made_up(subject: Subject, suits: Callable[[Rows], bool]) -> Rows | None:
    """Rows that ``suits`` accepts, with each input over as wide a range as it allows: ids over the whole vocabulary."""
    for seed in range(4):
        generator = np.random.default_rng(seed)
        draws = {key: _draws(subject, key, generator) for key in subject.signature.tensors}
        rows = {key: choices[0] for key, choices in draws.items()}
        if suits(rows):
            for key, choices in draws.items():
                rows[key] = next((each for each in choices[1:] if suits(rows | {key: each})), rows[key])
            return rows
    return None
