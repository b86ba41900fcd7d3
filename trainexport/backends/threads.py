"""One thread for a call whose tensors are all small: waking a second costs more than such an operator does."""

import functools
from collections.abc import Callable

from trainexport.backends.protocol import Run
from trainexport.ir import sizes
from trainexport.ir.graph import Graph, bare_dims

_SMALL = 8192  # elements


def by_size(graph: Graph, on_cpu: bool, choose: Callable[[dict[str, int], bool], Run]) -> Run:
    """Calls ``choose(dims, is_small)`` once for each size of batch, and runs what it gave."""
    axes = {dim: (n, axis) for n, port in enumerate(graph.arguments()) for axis, dim in bare_dims(port.value)}
    places = list(axes.values())
    values = {value.shape: value for value in graph.values().values()}.values()  # one of each shape
    known = all(isinstance(size, int) or sizes.names(size) <= axes.keys() for value in values for size in value.dims)

    @functools.lru_cache(maxsize=1024)
    def chosen(*lengths: int) -> Run:
        dims = dict(zip(axes, lengths, strict=True))
        return choose(dims, on_cpu and known and all(value.size(dims) <= _SMALL for value in values))

    if len(places) == 1:  # the usual case, spelt out because a tiny step feels the loop
        ((position, axis),) = places
        return lambda *tensors: chosen(tensors[position].shape[axis])(*tensors)
    return lambda *tensors: chosen(*[tensors[n].shape[axis] for n, axis in places])(*tensors)
