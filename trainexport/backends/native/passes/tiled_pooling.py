"""Pass, for the native path on the CPU: max pooling whose windows tile the image, as elementwise loops."""

from collections.abc import Sequence

import torch
from msgspec.structs import replace
from torch import Tensor

from trainexport import ops
from trainexport.analysis import tiling
from trainexport.execution.operators import implements
from trainexport.ir.builder import Builder
from trainexport.ir.graph import Graph, Node, Value

TILED_POOL = ops.declare_kernel("tiled_max_pool")
TILED_UNPOOL = ops.declare_kernel("tiled_max_pool_backward")


@implements(TILED_POOL)
def tiled_max_pool(self: Tensor, kernel_size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The maxima, and the place of each in its window: a float, with the channels on the last axis."""
    tiles = self.permute(0, 2, 3, 1).unflatten(2, (-1, kernel_size[-1])).unflatten(1, (-1, kernel_size[0]))
    best, *others = (cell for row in tiles.unbind(2) for cell in row.unbind(3))
    place = torch.zeros_like(best)
    for number, cell in enumerate(others, 1):
        wins = (cell > best) | (cell != cell)  # as in ATen: the first of equals, and the last NaN
        best, place = torch.maximum(best, cell), place.masked_fill(wins, number)
    return best.permute(0, 3, 1, 2), place


@implements(TILED_UNPOOL)
def tiled_max_pool_backward(grad_output: Tensor, kernel_size: Sequence[int], places: Tensor) -> Tensor:
    grad, place = (each.unsqueeze(3).unsqueeze(2) for each in (grad_output.permute(0, 2, 3, 1), places))
    cells = torch.arange(kernel_size[0] * kernel_size[-1], dtype=place.dtype).reshape(-1, 1, kernel_size[-1], 1)
    return torch.where(place == cells, grad, 0.0).flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)


def pool_by_tiles(graph: Graph) -> Graph:
    """Ensures that such a pooling gives places in place of its indices, and that its backward reads them."""
    build, tiled = Builder(graph), tiling.tiled_pools(graph)
    places: dict[str, Value] = {}  # by the name of the indices

    def rule(node: Node) -> list[Node] | None:
        indices = tiling.indices_of(node)
        if indices not in tiled:
            return None
        if node.op == tiling.UNPOOL:
            args = {name: node.args[name] for name in ("grad_output", "kernel_size")}
            return [build.instead(TILED_UNPOOL, {**args, "places": places[indices]})]
        batch, channels, height, width = node.result.dims
        places[indices] = build.fresh(Value("places", "float32", (batch, height, width, channels)))
        args = {name: node.args[name] for name in ("self", "kernel_size")}
        return [replace(node, op=TILED_POOL, args=args, results=(node.result, places[indices]))]

    return build.rewrite(rule)
