"""Memory over the course of a step, estimated by following each value from its making to its last use."""

from collections import defaultdict
from collections.abc import Mapping

from trainexport.analysis import costs
from trainexport.backends.fx.passes import chunked_loss
from trainexport.ir.graph import ITEM_SIZE, Graph, Node, Ref
from trainexport.passes.tied_embedding import add_rows_directly


def as_run(graph: Graph) -> Graph:
    """After those passes of the fx backend that remove large tensors."""
    return chunked_loss.chunk_loss(add_rows_directly(graph))


def _scratch(node: Node, at: costs.Sizes) -> int:
    if node.op != chunked_loss.LINEAR_CROSS_ENTROPY:
        return 0
    row = at.of(node, "weight")[1] * ITEM_SIZE[node.result.dtype]
    return row * chunked_loss.chunk_rows(at.of(node, "hidden")[0], row)


def timeline(graph: Graph, dims: Mapping[str, int]) -> list[int]:
    """The bytes in use above the resting state at each node. State is updated in place, after all else has run."""
    at = costs.Sizes(graph, dims)
    written = {node.args["new"] for node in graph.nodes if node.op == "trainexport.commit" and "new" in node.args}
    owner: dict[str, str] = {}
    born: dict[str, int] = {}
    dies: dict[str, int] = {}
    for position, node in enumerate(graph.nodes):
        operands = [owner.get(value.name, value.name) for value in at.operands(node)]
        in_place = node.op.startswith("trainexport.") and any(Ref(value.name) in written for value in node.values())
        dies |= dict.fromkeys(operands, len(graph.nodes) - 1 if in_place else position)
        if (costs.is_view(node) or node.op == "aten.index_add.default") and operands:
            owner |= {value.name: operands[0] for value in node.values()}
        elif not in_place and node.op != "trainexport.commit":
            born |= {value.name: position for value in node.values()}
    dies |= {owner.get(port.value, port.value): len(graph.nodes) - 1 for port in graph.outputs}
    change: dict[int, int] = defaultdict(int)
    for name, position in born.items():
        change[position] += at.values[name].bytes(at.dims)
        change[dies.get(name, position) + 1] -= at.values[name].bytes(at.dims)
    found, live = [], 0
    for position, node in enumerate(graph.nodes):
        live += change[position]
        found.append(live + _scratch(node, at))
    return found
