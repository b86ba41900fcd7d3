"""Finding a model's head: the output projection, the cross-entropy after it, and the gradients of both."""

from dataclasses import dataclass
from typing import Literal

from trainexport.ir.graph import Graph, Node, Ref
from trainexport.ir.matcher import Matcher

Gradient = Literal["hidden", "weight", "transposed", "bias"]  # "transposed" is the weight's, transposed
_TRANSPOSE, _PRODUCT = "aten.t.default", "aten.mm.default"


@dataclass(frozen=True)
class Head:
    """The nodes of a mean cross-entropy of ``hidden @ weight + bias``, whose logits nothing else reads."""

    product: Node
    softmax: Node
    loss: Node
    backward: Node
    gradients: dict[Gradient, Node]


def heads(graph: Graph) -> list[Head]:
    match = Matcher(graph)
    return [head for node in match.nodes("trainexport.cross_entropy_backward") if (head := _head(match, node))]


def _head(match: Matcher, backward: Node) -> Head | None:
    softmax = match.source(backward, "log_probabilities", "aten._log_softmax.default")
    product = match.source(softmax, "self", _PRODUCT, "aten.addmm.default")
    seed = match.source(backward, "grad", "aten.full.default")
    if not (softmax and product and seed) or seed.args["fill_value"] != 1 or product.args.keys() & {"alpha", "beta"}:
        return None
    loss = match.producers[backward.ref("total_weight")]
    if not (
        match.read_only_by(product.result.name, softmax)
        and match.read_only_by(softmax.result.name, loss, backward)
        and match.read_only_by(backward.ref("total_weight"), backward)
    ):
        return None
    *bias, hidden, weight = product.reads()
    if bias and match.values[bias[0]].dims != product.result.dims[1:]:
        return None
    gradients = _gradients(match, backward.result.name, hidden, weight)
    return Head(product, softmax, loss, backward, gradients) if gradients else None


def _gradients(match: Matcher, grad: str, hidden: str, weight: str) -> dict[Gradient, Node]:
    """What each reader of the logits' gradient computes. Empty if any computes something else."""
    views = [node.result.name for node in match.users[grad] if node.op == _TRANSPOSE]
    readers = [node for node in match.users[grad] if node.op != _TRANSPOSE]
    readers += [node for view in views for node in match.users[view]]
    found: dict[Gradient, Node] = {}
    for node in readers:
        if node.op == "aten.sum.dim_IntList" and node.args == {"self": Ref(grad), "dim": (0,), "keepdim": True}:
            found["bias"] = node
        elif node.op == _PRODUCT:
            left, right = node.reads()
            if left == grad and _are_transposes(match, right, weight):
                found["hidden"] = node
            elif right == grad and _are_transposes(match, left, hidden):
                found["weight"] = node
            elif left in views and right == hidden:
                found["transposed"] = node
    return found if len(found) == len(readers) and match.returned.isdisjoint([grad, *views]) else {}


def _are_transposes(match: Matcher, first: str, second: str) -> bool:
    pairs = ((match.made_by(first, _TRANSPOSE), second), (match.made_by(second, _TRANSPOSE), first))
    return any(node and node.ref("self") == other for node, other in pairs)
