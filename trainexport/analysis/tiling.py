"""Finding the max poolings whose windows tile the image, and whose indices serve their own backward alone."""

import math

from trainexport.ir.graph import Graph, Node, Size, Value
from trainexport.ir.matcher import Matcher

POOL, UNPOOL = "aten.max_pool2d_with_indices.default", "aten.max_pool2d_with_indices_backward.default"
_MAX_WINDOW = 16


def indices_of(node: Node) -> str:
    """The indices that a pooling makes, or that its backward reads. Empty for any other node."""
    if node.op == POOL:
        return node.values()[-1].name
    return node.ref("indices") if node.op == UNPOOL else ""


def window(pool: Node) -> tuple[int, int]:
    kernel = pool.integers("kernel_size")
    return kernel[0], kernel[-1]


def _tiles(pool: Node, image: Value) -> bool:
    if len(image.dims) != 4 or image.dtype != "float32" or any(isinstance(atom, Size) for atom in pool.atoms()):
        return False
    if pool.integers("stride") not in ((), pool.integers("kernel_size")):
        return False
    if any(pool.integers("padding")) or any(step != 1 for step in pool.integers("dilation")):
        return False
    sides = zip(image.dims[2:], window(pool), strict=True)
    return math.prod(window(pool)) <= _MAX_WINDOW and all(isinstance(n, int) and n % side == 0 for n, side in sides)


def tiled_pools(graph: Graph) -> dict[str, Node]:
    """By the name of their indices."""
    match = Matcher(graph)
    pools = {indices_of(node): node for node in match.nodes(POOL) if _tiles(node, match.operand(node, "self"))}
    return {
        indices: pool
        for indices, pool in pools.items()
        if indices not in match.returned and all(user.op == UNPOOL for user in match.users[indices])
    }
