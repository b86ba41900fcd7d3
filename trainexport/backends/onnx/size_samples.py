"""Sizes that a signature allows, on which to try what a decomposition's trace has assumed.

torch assumes much that SymPy cannot prove, such as that ``max(1, n // 3)`` is ``n // 3``. Such an assumption holds at
every size. A real branch on sizes is a threshold or a remainder, and the samples lie on both sides of it.
"""

import random
from collections.abc import Collection, Iterator, Mapping, Sequence

from trainexport.artifact.signature import Signature, example_dims
from trainexport.ir import conditions, sizes

Dims = dict[str, int]
_SMALL, _LARGE = range(2, 40), (64, 257, 1024, 4099, 65536, 1000003)
_MIXED = 300
_FEWEST_VALUES = 3


def _candidates(example: Dims, ranges: Mapping[str, tuple[int, int | None]]) -> Iterator[Dims]:
    def choices(name: str) -> list[int]:
        (low, high), size = ranges.get(name, (2, None)), example[name]
        near = [*range(low, low + 8), *range(size - 8, size + 9), *(size * n for n in (2, 3, 16, 1024)), high or size]
        return [n for n in (*_SMALL, *_LARGE, *near) if max(low, 2) <= n <= (high or n)]

    options, generator = {name: choices(name) for name in example}, random.Random(0)
    for name, size in example.items():
        alike = [other for other in example if example[other] == size]  # constraints may tie them
        for chosen in options[name]:
            yield example | {name: chosen}
            yield example | {other: chosen for other in alike if chosen in options[other]}
    for _ in range(_MIXED):
        yield {name: generator.choice(options[name] or [size]) for name, size in example.items()}


def always_hold(assumptions: Sequence[str], signature: Signature, examples: Dims, axes: Collection[str]) -> bool:
    """Whether they hold wherever the signature does and none of the ``axes`` is shorter than 2.

    ``examples`` has a size for each dimension that they name, which may be one that the data decide.
    """
    ranges = {name: (dim.min, dim.max) for name, dim in signature.dims.items()}
    required = [*signature.constraints, *(f"({axis}) >= 2" for axis in axes)]
    candidates = _candidates(example_dims(signature) | examples, ranges)
    allowed = [dims for dims in candidates if all(conditions.holds(each, dims) for each in required)]
    named = {name for each in assumptions for name in sizes.names(each)}
    if any(len({dims[name] for dims in allowed}) < _FEWEST_VALUES for name in named):
        return False
    return all(conditions.holds(each, dims) for dims in allowed for each in assumptions)
