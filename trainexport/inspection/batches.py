"""Batches of other sizes, made from the example's own rows."""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from trainexport.artifact import sizes
from trainexport.artifact.signature import Signature
from trainexport.artifact.tensors import numpy_dtype
from trainexport.runtime.backend import Array

Dims = dict[str, int]
Tensors = dict[str, Array]
_MAX_GROWTH = 64  # a size this many times the example's is too costly to try


def example_dims(signature: Signature) -> Dims:
    return {name: dim.example for name, dim in signature.dims.items()}


def resampled(signature: Signature, example: Tensors, dims: Mapping[str, int], shift: int = 0) -> Tensors:
    """The example, cut or repeated to these dimensions, with its rows rotated by ``shift``."""
    found = {}
    for key, declared in signature.tensors.items():
        tensor = example[key]
        for axis, size in enumerate(declared.shape):
            if isinstance(size, str):
                wanted, had = int(sizes.evaluate(size, dims)), tensor.shape[axis]
                tensor = tensor[(*[slice(None)] * axis, [(n + (0 if axis else shift)) % had for n in range(wanted)])]
        found[key] = tensor.contiguous() if hasattr(tensor, "contiguous") else tensor
    return found


def in_range(signature: Signature, dims: Mapping[str, int]) -> bool:
    return all(max(dim.min, 2) <= dims[name] <= (dim.max or dims[name]) for name, dim in signature.dims.items())


def broken(signature: Signature, dims: Mapping[str, int]) -> list[str]:
    return [constraint for constraint in signature.constraints if not sizes.evaluate(constraint, dims)]


def other_dims(signature: Signature) -> Iterator[Dims]:
    """Allowed sizes near the example's. Dimensions that were equal there stay equal."""
    example = example_dims(signature)
    for change in (-1, 1, -2, 2, -4, 4, 8) if example else ():
        for dims in (
            {name: size + change for name, size in example.items()},
            example | {min(example): example[min(example)] + change},
        ):
            if in_range(signature, dims) and not broken(signature, dims):
                yield dims


def breaking(signature: Signature, constraint: str) -> Dims | None:
    """The sizes nearest to the example's at which this constraint, and no other that is an inequality, is false."""
    example = example_dims(signature)
    for change in itertools.chain.from_iterable((n, -n) for n in range(1, 4096)):
        for name in sorted(sizes.names(constraint)):
            dims = example | {name: example[name] + change}
            if in_range(signature, dims) and dims[name] <= _MAX_GROWTH * example[name]:
                failing = broken(signature, dims)
                if constraint in failing and all(is_exception(each) for each in failing):
                    return dims
    return None


def is_exception(constraint: str) -> bool:
    """Whether a constraint only rules out an equality, as those that torch's layout shortcuts add do."""
    return constraint.count("!=") == 1 and not any(sign in constraint for sign in ("<", ">", "==", " and ", " or "))


def made_up(signature: Signature, seed: int) -> Tensors:
    """A batch for when the example is gone. Its integers are 0 and 1, which suit labels, ids and masks alike."""
    generator, dims = np.random.RandomState(seed), example_dims(signature)
    found = {}
    for key, declared in signature.tensors.items():
        values = generator.random_sample([sizes.evaluate(size, dims) for size in declared.shape])
        is_whole = "float" not in declared.dtype and "complex" not in declared.dtype
        found[key] = np.asarray(values < 0.75 if is_whole else values).astype(numpy_dtype(declared.dtype))
    return found
