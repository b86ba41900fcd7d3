"""Memory over the course of a step, estimated by following each value from its making to its last use."""

from collections import defaultdict

from trainexport.artifact.graph import Graph, Ref
from trainexport.inspection import costs


def timeline(graph: Graph, at: costs.Sizes) -> list[int]:
    """The bytes in use above the resting state at each node. State is updated in place, after all else has run."""
    written = {node.args["new"] for node in graph.nodes if node.op == "trainexport.commit" and "new" in node.args}
    owner: dict[str, str] = {}
    born: dict[str, int] = {}
    dies: dict[str, int] = {}
    for position, node in enumerate(graph.nodes):
        operands = [owner.get(value.name, value.name) for value in at.operands(node)]
        in_place = node.op.startswith("trainexport.") and any(Ref(value.name) in written for value in node.values())
        dies |= dict.fromkeys(operands, len(graph.nodes) - 1 if in_place else position)
        if costs.is_view(node) and operands:
            owner |= {value.name: operands[0] for value in node.values()}
        elif not in_place and node.op != "trainexport.commit":
            born |= {value.name: position for value in node.values()}
    dies |= {owner.get(port.value, port.value): len(graph.nodes) - 1 for port in graph.outputs}
    change: dict[int, int] = defaultdict(int)
    for name, position in born.items():
        change[position] += at.values[name].bytes(at.dims)
        change[dies.get(name, position) + 1] -= at.values[name].bytes(at.dims)
    found, live = [], 0
    for position in range(len(graph.nodes)):
        found.append(live := live + change[position])
    return found
