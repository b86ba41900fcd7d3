"""Pass: cross-entropy's gradient in one step, without the one-hot matrix that autograd fills in between."""

from trainexport.ir.builder import Builder
from trainexport.ir.graph import Graph, Node
from trainexport.ir.matcher import Matcher

_MEAN = 1
_MANY_CLASSES = 256  # with fewer, torch's two kernels are faster than the several that replace them


def fuse_loss_gradient(graph: Graph, min_classes: int = _MANY_CLASSES) -> Graph:
    """Needs nothing. Ensures that an unweighted mean over at least ``min_classes`` has one node for its gradient."""
    match, build = Matcher(graph), Builder(graph)

    def rule(node: Node) -> list[Node] | None:
        if node.op != "aten._log_softmax_backward_data.default" or node.result.dtype not in ("float32", "float64"):
            return None
        loss = match.source(node, "grad_output", "aten.nll_loss_backward.default")
        if loss is None or loss.args["self"] != node.args["output"]:
            return None
        shape = node.result.dims
        many = len(shape) == 2 and isinstance(shape[1], int) and shape[1] >= min_classes
        if not many or node.args["dim"] not in (1, -1) or loss.args["weight"] or loss.args["reduction"] != _MEAN:
            return None
        args = {"grad": loss.args["grad_output"], "log_probabilities": loss.args["self"]}
        args |= {name: loss.args[name] for name in ("target", "ignore_index", "total_weight")}
        return [build.instead("trainexport.cross_entropy_backward", args)]

    return build.rewrite(rule)
