"""Scheduling: an operator writes its result over an operand that nothing needs any more."""

from collections.abc import Mapping, Sequence

from trainexport import ops
from trainexport.analysis import aliasing
from trainexport.ir.graph import Graph, Node, Ref, Value


def results_in_place(graph: Graph, body: Sequence[Node], owner: Mapping[str, str]) -> set[str]:
    """The results that can take the memory of their node's operand ``self``.

    ``body`` has the graph's nodes that are not hoisted. ``owner`` maps each view to the value whose memory it shares.
    """
    last_read = {owner.get(name, name): position for position, node in enumerate(body) for name in node.reads()}
    last_read |= {owner.get(port.value, port.value): len(body) for port in graph.outputs}
    writable: dict[str, Value] = {}  # made in this call, with no two elements that overlap
    found = set()
    for position, node in enumerate(body):
        row = ops.traits(node.op)
        if row.in_place and node.phase != "update" and isinstance(node.args["self"], Ref):
            operand = writable.get(node.ref("self"))
            root, *other_roots = (owner.get(name, name) for name in node.reads())
            if operand and operand.type == node.result.type and last_read[root] == position and root not in other_roots:
                found.add(node.result.name)
        if row.fresh or (row.whole and aliasing.viewed(node) in writable):
            writable |= {value.name: value for value in node.values()}
    return found
