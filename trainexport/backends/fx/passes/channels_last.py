"""Pass, for the CPU: images go through convolutions with their channels innermost.

Normalisation and pooling keep that layout, and are several times faster in it.
"""

from trainexport import ops
from trainexport.artifact.manifest import Manifest
from trainexport.artifact.state import typed_state
from trainexport.ir.builder import Builder
from trainexport.ir.graph import Graph, Node, Ref, Value

CHANNELS_INNERMOST = ops.declare_kernel("channels_innermost", view_of="tensor")
IN_LAYOUT_OF = ops.declare_kernel("in_layout_of", view_of="tensor")

_CONVOLUTIONS = ("aten.convolution.default", "aten.convolution_backward.default")
_NORM_BACKWARD = "aten.native_batch_norm_backward.default"


def channels_last(graph: Graph) -> Graph:
    """Ensures that each image is converted once, and that BatchNorm's gradient has the layout of its input."""
    if not any(node.op in _CONVOLUTIONS for node in graph.nodes):
        return graph
    build = Builder(graph)
    converted: dict[str, Value] = {}

    def rule(node: Node) -> list[Node] | None:
        if node.op not in (*_CONVOLUTIONS, _NORM_BACKWARD) or len(build.operand("input").dims) != 4:
            return None
        image = build.operand("input")
        if node.op == _NORM_BACKWARD:
            grad = build.operand("grad_out")
            grad = build.value(IN_LAYOUT_OF, {"tensor": grad, "other": image}, grad)
            return [build.instead(node.op, node.args | {"grad_out": grad})]
        if image.name not in converted:
            converted[image.name] = build.value(CHANNELS_INNERMOST, {"tensor": image}, image)
        return [build.instead(node.op, node.args | {"input": converted[image.name]})]

    return build.rewrite(rule)


def state_to_convert(graph: Graph, manifest: Manifest) -> tuple[str, ...]:
    """The convolutions' weights, with the optimizer's tensors for them: a fused update needs one layout for all.

    Frozen weights stay as they are in the file.
    """
    read = {node.args["weight"] for node in graph.nodes if node.op in _CONVOLUTIONS}
    weights = {p.key: p.value.shape for p in graph.inputs if Ref(p.value.name) in read and len(p.value.dims) == 4}
    states = typed_state(manifest)
    matching = [key for key, state in states.items() if weights.get(state.parameter or key) == state.shape]
    return tuple(key for key in matching if states[key].written)
