"""One thread for a call whose tensors are all small: waking a second costs more than such an operator does."""

import functools
from collections.abc import Callable, Mapping

from trainexport.backends.protocol import Run
from trainexport.ir import sizes
from trainexport.ir.graph import Graph, bare_dims

_SMALL = 8192  # elements


def smallness(graph: Graph, most: int = _SMALL) -> Callable[[Mapping[str, int]], bool]:
    """A test of whether, at given dimensions, no tensor has over ``most`` elements or is sized by the data."""
    given = {dim for port in graph.arguments() for _, dim in bare_dims(port.value)}
    values = {value.shape: value for value in graph.values().values()}.values()  # one of each shape
    known = all(isinstance(size, int) or sizes.names(size) <= given for value in values for size in value.dims)
    return lambda dims: known and all(value.size(dims) <= most for value in values)


def by_size(graph: Graph, on_cpu: bool, choose: Callable[[dict[str, int], bool], Run]) -> Run:
    """Calls ``choose(dims, is_small)`` once for each size of batch, and runs what it gave."""
    axes = {dim: (n, axis) for n, port in enumerate(graph.arguments()) for axis, dim in bare_dims(port.value)}
    places, is_small = list(axes.values()), smallness(graph)

    @functools.lru_cache(maxsize=1024)
    def chosen(*lengths: int) -> Run:
        dims = dict(zip(axes, lengths, strict=True))
        return choose(dims, on_cpu and is_small(dims))

    if len(places) == 1:  # the usual case, spelt out because a tiny step feels the loop
        ((position, axis),) = places
        return lambda *tensors: chosen(tensors[position].shape[axis])(*tensors)
    return lambda *tensors: chosen(*[tensors[n].shape[axis] for n, axis in places])(*tensors)
