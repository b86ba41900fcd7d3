"""Pass: the output projection, cross-entropy and their gradients, a few rows at a time. The full logits never exist."""

from msgspec.structs import replace

from trainexport.ir import edit
from trainexport.ir.graph import Argument, Graph, Node, Ref

LINEAR_CROSS_ENTROPY = "kernel.linear_cross_entropy"  # in a file of its own, so that this one needs no torch
CHUNK_BYTES = 24 << 20
_MIN_ROWS = 64  # each chunk reads the whole weight, and adds to its whole gradient


def chunk_rows(rows: int, row_bytes: int) -> int:
    """Equal chunks, each within the budget."""
    most = max(CHUNK_BYTES // row_bytes, _MIN_ROWS)
    return max(1, -(-rows // max(1, -(-rows // most))))


class _Matcher:
    def __init__(self, graph: Graph) -> None:
        self.producers, self.users, self.values = graph.producers(), edit.users(graph), graph.values()
        self.returned = {port.value for port in graph.outputs}

    def made_by(self, name: str, *ops: str) -> Node | None:
        node = self.producers.get(name)
        return node if node and node.op in ops else None

    def transposes(self, first: str, second: str) -> bool:
        pairs = ((self.made_by(first, "aten.t.default"), second), (self.made_by(second, "aten.t.default"), first))
        return any(node and node.ref("self") == other for node, other in pairs)

    def gradients(self, grad: str, hidden: str, weight: str) -> list[tuple[str, Node]] | None:
        """What each reader of the logits' gradient computes, or None if any computes something else."""
        found = []
        readers = [(node, False) for node in self.users[grad] if node.op != "aten.t.default"]
        views = [node.result.name for node in self.users[grad] if node.op == "aten.t.default"]
        for node, flipped in readers + [(node, True) for view in views for node in self.users[view]]:
            first, second = (node.reads() * 2)[:2]
            kinds = {
                "hidden": not flipped and first == grad and self.transposes(second, weight),
                "weight": not flipped and second == grad and self.transposes(first, hidden),
                "transposed": flipped and first in views and second == hidden,
            }
            if (
                node.op == "aten.sum.dim_IntList"
                and not flipped
                and node.args == {"self": Ref(grad), "dim": (0,), "keepdim": True}
            ):
                found.append(("bias", node))
            elif node.op == "aten.mm.default" and any(kinds.values()):
                found.append((max(kinds, key=kinds.__getitem__), node))
            else:
                return None
        return found if len(dict(found)) == len(found) > 0 and self.returned.isdisjoint([grad, *views]) else None

    def match(self, backward: Node) -> dict[int, list[Node]]:
        softmax = self.made_by(backward.ref("log_probabilities"), "aten._log_softmax.default")
        product = softmax and self.made_by(softmax.ref("self"), "aten.mm.default", "aten.addmm.default")
        seed, loss = (
            self.made_by(backward.ref("grad"), "aten.full.default"),
            self.producers[backward.ref("total_weight")],
        )
        if (
            not (softmax and product and seed)
            or seed.args["fill_value"] != 1
            or product.args.keys() & {"alpha", "beta"}
        ):
            return {}
        between = [product.result.name, softmax.result.name, backward.ref("total_weight")]
        if [self.users[name] for name in between] != [[softmax], [loss, backward], [backward]] or self.returned & {
            *between
        }:
            return {}
        *bias, hidden, weight = product.reads()
        if bias and self.values[bias[0]].dims != product.result.dims[1:]:
            return {}
        if (gradients := self.gradients(backward.result.name, hidden, weight)) is None:
            return {}
        args: dict[str, Argument] = {
            "hidden": Ref(hidden),
            "weight": Ref(weight),
            "bias": Ref(bias[0]) if bias else None,
        }
        args |= {name: loss.args[name] for name in ("target", "ignore_index")} | {"wanted": tuple(dict(gradients))}
        results = (loss.result, *(node.result for _, node in gradients))
        fused = replace(product, op=LINEAR_CROSS_ENTROPY, args=args, results=results)
        return {id(loss): [fused], **{id(node): [] for _, node in gradients}}


def chunk_loss(graph: Graph) -> Graph:
    if not (losses := [node for node in graph.nodes if node.op == "trainexport.cross_entropy_backward"]):
        return graph
    matcher = _Matcher(graph)
    changed = {key: nodes for loss in losses for key, nodes in matcher.match(loss).items()}
    return edit.rewrite(graph, lambda node: changed.get(id(node)))
