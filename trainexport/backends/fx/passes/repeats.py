"""Pass: the forward pass computes nothing twice, such as the mask that each attention layer makes for itself."""

import msgspec

from trainexport.ir import edit
from trainexport.ir.graph import Graph, Node


def without_repeats(graph: Graph) -> Graph:
    """Ensures that no two forward nodes with one result are equal. The backward pass repeats on purpose."""
    first: dict[bytes, str] = {}

    def rule(node: Node) -> str | None:
        if node.phase != "forward" or len(node.results) != 1 or not node.op.startswith("aten."):
            return None
        if node.result.shape is None:  # size expressions name it
            return None
        earlier = first.setdefault(msgspec.json.encode((node.op, node.args, node.result.type)), node.result.name)
        return None if earlier == node.result.name else earlier

    return edit.rewrite(graph, rule)
