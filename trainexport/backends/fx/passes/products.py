"""Passes, for the CPU: faster forms of the float32 matrix product ``left @ right + bias``."""

from trainexport import ops
from trainexport.analysis.products import factors, is_plain_product
from trainexport.backends.fx.target import Target
from trainexport.ir.builder import Builder
from trainexport.ir.graph import Graph, Node, Value
from trainexport.ir.matcher import Matcher

LARGE_PRODUCT = ops.declare_kernel("large_product", fresh=True, cost="heavy")
BLOCKS_OF_OUTPUTS = ops.declare_kernel("blocks_of_outputs", fresh=True, cost="heavy")
BLOCKS_OF_TERMS = ops.declare_kernel("blocks_of_terms", fresh=True, cost="heavy")
BLOCKS_OF_GRADIENT = ops.declare_kernel("blocks_of_gradient", fresh=True, cost="heavy")

MIN_MATRIX = 1 << 14  # elements of a matrix of fixed size, without which oneDNN is not even considered
_MIN_ELEMENTS, _MAX_ELEMENTS = 1 << 15, 1 << 19  # of a weight: not too small to share out, nor too large for the caches
_MIN_ROWS, _MAX_BLOCKS = 16, 8


def _is_float32_product(node: Node) -> bool:
    return is_plain_product(node) and node.result.dtype == "float32"


def use_onednn(graph: Graph, target: Target) -> Graph:
    """Ensures that large products go to oneDNN on AMD processors, as MKL keeps its best kernels for Intel's."""
    build = Builder(graph)

    def rule(node: Node) -> list[Node] | None:
        if not _is_float32_product(node):
            return None
        left, right, bias = factors(node)
        matrices = (build.values[left.name], build.values[right.name], node.result)
        if not any(all(isinstance(n, int) for n in each.dims) and each.size({}) >= MIN_MATRIX for each in matrices):
            return None
        return [build.instead(LARGE_PRODUCT, {"left": left, "right": right, "bias": bias})]

    return build.rewrite(rule) if target.onednn else graph


def keep_rows_on_threads(graph: Graph, target: Target) -> Graph:
    """Ensures that each thread works on the same rows of a weight in all three products, as it does in the update.

    With a small batch, a weight costs more to move than to multiply. The BLAS shares out each product in its own way,
    so the weight and its gradient would cross between the cores' caches several times a step. As a batch of products,
    one for each block of rows, they stay where they are.

    Any thread count gives the right result later, and the target's gives the speed. Every graph with a backward pass
    gets the same forms, so that ``gradients`` rounds as ``step`` does.
    """
    weights = {
        port.value.name: port.value.dims
        for port in graph.inputs
        if port.role == "state" and _can_be_shared_out(port.value, target.threads)
    }
    if not weights or all(node.phase != "backward" for node in graph.nodes):
        return graph
    match, build = Matcher(graph), Builder(graph)

    def rule(node: Node) -> list[Node] | None:
        if not _is_float32_product(node):
            return None
        left, right, bias = factors(node)
        transpose = match.made_by(right.name, "aten.t.default")
        if transpose and transpose.ref("self") in weights:
            form = BLOCKS_OF_OUTPUTS
        elif right.name in weights:
            form = BLOCKS_OF_TERMS
        elif bias is None and node.result.dims in weights.values():
            form = BLOCKS_OF_GRADIENT
        else:
            return None
        return [build.instead(form, {"left": left, "right": right, "bias": bias, "blocks": target.threads})]

    return build.rewrite(rule)


def _can_be_shared_out(weight: Value, threads: int) -> bool:
    if not 1 < threads <= _MAX_BLOCKS or len(weight.dims) != 2:
        return False
    rows = int(weight.dims[0])
    return _MIN_ELEMENTS <= weight.size({}) <= _MAX_ELEMENTS and rows % threads == 0 and rows >= _MIN_ROWS * threads
