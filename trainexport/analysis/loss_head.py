"""Finding a model's head: the output projection, the cross-entropy after it, and the gradients of both."""

from dataclasses import dataclass
from typing import Literal

from trainexport import ops
from trainexport.analysis.products import factors, is_plain_product, untransposed
from trainexport.ir.graph import Graph, Node, Ref
from trainexport.ir.matcher import Matcher

Gradient = Literal["hidden", "weight", "transposed", "bias"]  # "transposed" is the weight's, transposed
MANY_CLASSES = 2048  # from here on, the logits are a large part of a step's memory and work
_TRANSPOSE, _PRODUCT = "aten.t.default", "aten.mm.default"
_MEAN = 1


@dataclass(frozen=True)
class Head:
    """The nodes of a mean cross-entropy of ``hidden @ weight + bias``, whose logits nothing else reads.

    A graph that only evaluates has no ``backward`` and no ``gradients``. ``seed`` is the gradient of the loss itself,
    unless that is 1.
    """

    product: Node
    softmax: Node
    loss: Node
    backward: Node | None
    gradients: dict[Gradient, Node]
    seed: Ref | None = None

    @property
    def has_many_classes(self) -> bool:
        return int(self.product.result.dims[1]) >= MANY_CLASSES

    def nodes(self) -> list[Node]:
        return [self.product, self.softmax, self.loss, *([self.backward] if self.backward else [])]


def heads(graph: Graph) -> list[Head]:
    match = Matcher(graph)
    return [head for node in match.nodes("aten.nll_loss_forward.default") if (head := _head(match, node))]


def _head(match: Matcher, loss: Node) -> Head | None:
    softmax = match.source(loss, "self", "aten._log_softmax.default")
    product = match.source(softmax, "self", _PRODUCT, "aten.addmm.default")
    if not (softmax and product and is_plain_product(product) and match.read_only_by(product.result.name, softmax)):
        return None
    if loss.args["weight"] or loss.args["reduction"] != _MEAN or softmax.args["dim"] not in (1, -1):
        return None
    hidden, weight, bias = factors(product)
    classes = product.result.dims[1]
    if isinstance(bias, Ref) and match.values[bias.name].dims != (classes,):
        return None
    if not isinstance(classes, int) or product.result.dtype not in ("float32", "float64") or not loss.results[0]:
        return None
    count = loss.results[1]
    if match.read_only_by(softmax.result.name, loss) and (count is None or match.read_only_by(count.name)):
        return Head(product, softmax, loss, None, {}) if classes >= MANY_CLASSES else None
    readers = match.readers(softmax.result.name, loss.op, "trainexport.cross_entropy_backward")
    if not (readers and count and match.read_only_by(count.name, readers[1])):
        return None
    backward = readers[1]
    gradients = _gradients(match, backward.result.name, hidden.name, weight.name)
    constant = match.source(backward, "grad", "aten.full.default")
    seed = None if constant and constant.args["fill_value"] == 1 else Ref(backward.ref("grad"))
    return Head(product, softmax, loss, backward, gradients, seed) if gradients else None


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
    """Each use of a packed weight has a copy of its own, and those are all the same matrix."""
    (first, first_flipped), (second, second_flipped) = untransposed(match, first), untransposed(match, second)
    one, other = match.made_by(first, ops.UNPACK), match.made_by(second, ops.UNPACK)
    is_same = first == second or bool(one and other and one.args == other.args)
    return is_same and first_flipped != second_flipped
