"""Pass: the output projection, cross-entropy and their gradients, a part at a time. The full logits never exist."""

import math

from msgspec.structs import replace

from trainexport import ops
from trainexport.analysis import costs, loss_head
from trainexport.analysis.products import factors, untransposed
from trainexport.ir import edit
from trainexport.ir.builder import Builder
from trainexport.ir.graph import ITEM_SIZE, Argument, Graph, Node
from trainexport.ir.matcher import Matcher

# Both give the loss, and then each gradient that is ``wanted``. The first takes a few rows at a time.
# The second has a packed weight, and takes a few classes at a time so that it unpacks each of them once.
LINEAR_CROSS_ENTROPY = ops.declare_kernel("linear_cross_entropy", fresh=True, cost="heavy")
PACKED_CROSS_ENTROPY = ops.declare_kernel("packed_cross_entropy", fresh=True, cost="heavy")
CHUNK_BYTES = 24 << 20
MIN_ROWS = 64  # each chunk reads the whole weight, and adds to its whole gradient
BLOCK_CLASSES = 1024


def chunk_rows(rows: int, row_bytes: int, budget: int | None = None) -> int:
    """The rows in a chunk, for chunks that are equal and each within the budget."""
    chunks = math.ceil(rows / max((budget or CHUNK_BYTES) // row_bytes, MIN_ROWS))
    return math.ceil(rows / chunks) if rows else 1


def chunk_bytes(node: Node, at: costs.Sizes) -> int:
    """The size of the logits that the kernel holds at one time."""
    row_bytes = at.of(node, "weight")[1] * ITEM_SIZE[node.result.dtype]
    return row_bytes * chunk_rows(at.of(node, "hidden")[0], row_bytes)


def block_bytes(node: Node, at: costs.Sizes) -> int:
    """The size of one block of the weight, with its logits."""
    return sum(at.of(node, "hidden")) * BLOCK_CLASSES * ITEM_SIZE[node.result.dtype]


def _weight_operands(match: Matcher, head: loss_head.Head) -> tuple[str, dict[str, Argument]]:
    """The kernel for a head, and the arguments that give it the weight."""
    _, weight, _ = factors(head.product)
    name, is_transposed = untransposed(match, weight.name)
    unpack = match.made_by(name, ops.UNPACK)
    if unpack and is_transposed and head.has_many_classes and head.gradients.keys() <= {"hidden"}:
        return PACKED_CROSS_ENTROPY, {part: unpack.args[part] for part in ("codes", "scales", "minimums", "bits")}
    return LINEAR_CROSS_ENTROPY, {"weight": weight}


def chunk_loss(graph: Graph, min_classes: int = 0) -> Graph:
    """Needs the loss's gradient as one node. Ensures that each head is one kernel, at the place of its loss."""
    match, build = Matcher(graph), Builder(graph)
    changes: list[tuple[Node, list[Node]]] = []
    for head in loss_head.heads(graph):
        if int(head.product.result.dims[1]) < min_classes:
            continue
        hidden, _, bias = factors(head.product)
        kernel, weight = _weight_operands(match, head)
        args = {"hidden": hidden, **weight, "bias": bias}
        args |= {name: head.loss.args[name] for name in ("target", "ignore_index")} | {"wanted": tuple(head.gradients)}
        results = [head.loss.result]
        for node in head.gradients.values():
            if head.seed is None:
                results.append(node.result)
                changes.append((node, []))
            else:
                results.append(build.fresh(node.result))
                build.at = node
                changes.append((node, [build.instead("aten.mul.Tensor", {"self": results[-1], "other": head.seed})]))
        changes.append((head.loss, [replace(head.product, op=kernel, args=args, results=tuple(results))]))
    return edit.splice(graph, changes)
