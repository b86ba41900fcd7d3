"""Pass: an operator writes its result over an operand that nothing needs any more."""

from msgspec.structs import replace

from trainexport.analysis import aliasing
from trainexport.ir.graph import Graph, Node, Ref

_IN_PLACE = frozenset(("add", "sub", "mul", "div", "relu", "tanh", "sigmoid", "exp", "neg", "index_add", "masked_fill"))
# These always give memory of their own, in which no two elements overlap.
_FRESH = _IN_PLACE | {
    "mm", "addmm", "bmm", "convolution", "convolution_backward", "_native_batch_norm_legit_functional",
    "native_layer_norm_backward", "native_dropout_backward", "linear_cross_entropy", "cat",
    "large_product", "blocks_of_outputs", "blocks_of_terms", "blocks_of_gradient",
}  # fmt: skip
_WHOLE_VIEWS = ("aten.reshape.default", "aten.t.default", "aten.transpose.int")


def reuse_operands(graph: Graph, owner: dict[str, str]) -> Graph:
    """The result is no longer functional, so only the planning of writes may follow. Constants must be hoisted."""
    last_read = {owner.get(name, name): n for n, node in enumerate(graph.nodes) for name in node.reads()}
    last_read |= {owner.get(port.value, port.value): len(graph.nodes) for port in graph.outputs}
    writable: dict[str, object] = {}  # with its dtype and shape
    nodes: list[Node] = []
    for position, node in enumerate(graph.nodes):
        name = node.op.split(".")[1]
        if (
            name in _IN_PLACE
            and node.op.startswith("aten.")
            and node.phase != "update"
            and isinstance(node.args["self"], Ref)
        ):
            roots = [owner.get(each, each) for each in node.reads()]
            same_type = writable.get(node.ref("self")) == (node.result.dtype, node.result.shape)
            if same_type and last_read[roots[0]] == position and roots.count(roots[0]) == 1:
                node = replace(node, op=node.op.replace(f".{name}.", f".{name}_."))
        if name in _FRESH or (node.op in _WHOLE_VIEWS and aliasing.viewed(node) in writable):
            writable |= {value.name: (value.dtype, value.shape) for value in node.values()}
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))
