"""Pass: ``nn.MultiheadAttention``'s heads are split and joined by views alone.

It folds the heads into the batch axis on the way, which copies a tensor that the fused kernels would take as it is.
"""

from msgspec.structs import replace

from trainexport.backends.fx.passes.inverses import RESHAPE, TRANSPOSE, transposed_axes
from trainexport.ir.builder import Builder
from trainexport.ir.graph import Graph, Node, shape_argument
from trainexport.ir.matcher import Matcher

_PERMUTE = "aten.permute.default"


def keep_heads_apart(graph: Graph) -> Graph:
    """Ensures that no reshape, swap of the first two of three axes, and reshape only moves an axis past two others."""
    build, match = Builder(graph), Matcher(graph)

    def rule(node: Node) -> list[Node] | None:
        swap = match.source(node, "self", TRANSPOSE) if node.op == RESHAPE else None
        fold = match.source(swap, "self", RESHAPE)
        if swap is None or fold is None or len(swap.result.dims) != 3 or transposed_axes(swap) != {0, 1}:
            return None
        source, result = match.operand(fold, "self"), node.result
        if len(result.dims) == 4 and result.dims[2:] == swap.result.dims[1:]:
            batch, heads, length, width = result.dims
            apart = replace(result, shape=(length, batch, heads, width))
            apart = build.value(RESHAPE, {"self": source, "shape": shape_argument(apart.dims)}, apart)
            return [build.instead(_PERMUTE, {"self": apart, "dims": (1, 2, 0, 3)})]
        if len(source.dims) == 4 and source.dims[2:] == fold.result.dims[1:]:
            batch, heads, length, width = source.dims
            moved = replace(source, shape=(length, batch, heads, width))
            moved = build.value(_PERMUTE, {"self": source, "dims": (2, 0, 1, 3)}, moved)
            return [build.instead(RESHAPE, node.args | {"self": moved})]
        return None

    return build.rewrite(rule)
