"""Pass, for the CPU: a product unpacks its packed weight itself, in blocks that fit a core's cache.

Besides the weight's own memory, this saves the gaps that glibc leaves where large tensors come and go.
"""

from trainexport import ops
from trainexport.analysis import costs
from trainexport.analysis.products import factors, packed_factor
from trainexport.ir.builder import Builder
from trainexport.ir.graph import ITEM_SIZE, Graph, Node
from trainexport.ir.matcher import Matcher

PACKED_PRODUCT = ops.declare_kernel("packed_product", fresh=True, cost="heavy")
BLOCK = 1 << 19  # elements


def scratch_bytes(node: Node, at: costs.Sizes) -> int:
    """One block of the weight, and at most one more result."""
    return BLOCK * ITEM_SIZE["float32"] + node.result.bytes(at.dims)


def unpack_in_products(graph: Graph) -> Graph:
    """Ensures that no float32 product reads an unpacked weight of more than a block."""
    match, build = Matcher(graph), Builder(graph)

    def rule(node: Node) -> list[Node] | None:
        if not (packed := packed_factor(match, node, larger_than=BLOCK)):
            return None
        unpack, is_transposed = packed
        left, _, bias = factors(node)
        weight = {part: unpack.args[part] for part in ("codes", "scales", "minimums", "bits", "columns")}
        return [build.instead(PACKED_PRODUCT, {"left": left, **weight, "is_transposed": is_transposed, "bias": bias})]

    return build.rewrite(rule) if match.nodes(ops.UNPACK) else graph
