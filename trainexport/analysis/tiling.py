"""Finding the max poolings whose windows tile the image, and whose indices serve their own backward alone."""

from typing import Any

from trainexport.ir import edit
from trainexport.ir.graph import Graph, Node, Value

POOL, UNPOOL = "aten.max_pool2d_with_indices.default", "aten.max_pool2d_with_indices_backward.default"
_MAX_WINDOW = 16


def indices_of(node: Node) -> str:
    """The indices that a pooling makes, or that its backward reads. Empty for any other node."""
    return node.values()[-1].name if node.op == POOL else node.ref("indices") if node.op == UNPOOL else ""


def window(pool: Node) -> tuple[int, int]:
    kernel: Any = pool.args["kernel_size"]
    return kernel[0], kernel[-1]


def _tiles(pool: Node, image: Value) -> bool:
    args, (height, width) = dict[str, Any](pool.args), window(pool)
    plain = (args.get("stride") or args["kernel_size"]) == args["kernel_size"] and not any(args.get("padding", ()))
    if not plain or {*args.get("dilation", [1])} != {1} or len(image.dims) != 4 or image.dtype != "float32":
        return False
    sizes: Any = (*image.dims[2:], height, width)
    static = all(isinstance(size, int) for size in sizes)
    return static and sizes[0] % height == sizes[1] % width == 0 and height * width <= _MAX_WINDOW


def tiled_pools(graph: Graph) -> dict[str, Node]:
    """By the name of their indices."""
    values, users, returned = graph.values(), edit.users(graph), {port.value for port in graph.outputs}
    pools = {indices_of(n): n for n in graph.nodes if n.op == POOL and _tiles(n, values[n.ref("self")])}
    return {k: n for k, n in pools.items() if k not in returned and all(user.op == UNPOOL for user in users[k])}
