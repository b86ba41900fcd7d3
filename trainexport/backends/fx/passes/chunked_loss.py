"""Pass: the output projection, cross-entropy and their gradients, a few rows at a time. The full logits never exist."""

import math

from msgspec.structs import replace

from trainexport import ops
from trainexport.analysis import costs, loss_head
from trainexport.backends.fx.passes import products
from trainexport.ir import edit
from trainexport.ir.graph import ITEM_SIZE, Graph, Node

LINEAR_CROSS_ENTROPY = ops.declare_kernel("linear_cross_entropy", fresh=True, cost="heavy")
CHUNK_BYTES = 24 << 20
_MIN_ROWS = 64  # each chunk reads the whole weight, and adds to its whole gradient


def chunk_rows(rows: int, row_bytes: int) -> int:
    """The rows in a chunk, for chunks that are equal and each within the budget."""
    chunks = math.ceil(rows / max(CHUNK_BYTES // row_bytes, _MIN_ROWS))
    return math.ceil(rows / chunks) if rows else 1


def chunk_bytes(node: Node, at: costs.Sizes) -> int:
    """The size of the logits that the kernel holds at one time."""
    row_bytes = at.of(node, "weight")[1] * ITEM_SIZE[node.result.dtype]
    return row_bytes * chunk_rows(at.of(node, "hidden")[0], row_bytes)


def chunk_loss(graph: Graph) -> Graph:
    """Needs the loss's gradient as one node. Ensures that each head is one kernel, at the place of its loss."""
    changes: list[tuple[Node, list[Node]]] = []
    for head in loss_head.heads(graph):
        hidden, weight, bias = products.factors(head.product)
        args = {"hidden": hidden, "weight": weight, "bias": bias}
        args |= {name: head.loss.args[name] for name in ("target", "ignore_index")} | {"wanted": tuple(head.gradients)}
        results = (head.loss.result, *(node.result for node in head.gradients.values()))
        changes.append((head.loss, [replace(head.product, op=LINEAR_CROSS_ENTROPY, args=args, results=results)]))
        changes += [(node, []) for node in head.gradients.values()]
    return edit.splice(graph, changes)
