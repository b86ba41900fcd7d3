"""Scheduling: an operator writes its result over an operand that nothing needs any more."""

from collections.abc import Mapping, Sequence

from trainexport import ops
from trainexport.analysis import aliasing
from trainexport.analysis.schedule import Block
from trainexport.ir.graph import Graph, Ref, Value


def results_in_place(graph: Graph, blocks: Sequence[Block], owner: Mapping[str, str]) -> set[str]:
    """The results that can take the memory of their node's operand ``self``.

    ``blocks`` have all nodes that are not hoisted. ``owner`` maps each view to the value whose memory it shares.
    """
    body = [node for block in blocks for node in block.nodes]
    last_read = {owner.get(name, name): position for position, node in enumerate(body) for name in node.reads()}
    kept = [port.value for port in graph.outputs] + [block.when for block in blocks if block.when]
    kept += [name for block in blocks for write in block.writes for name in write.reads()]
    last_read |= {owner.get(name, name): len(body) for name in kept}
    writable: dict[str, Value] = {}  # made in this call, with no two elements that overlap
    found = set()
    for position, node in enumerate(body):
        row = ops.traits(node.op)
        if row.in_place and isinstance(node.args["self"], Ref):
            operand = writable.get(node.ref("self"))
            root, *other_roots = (owner.get(name, name) for name in node.reads())
            if operand and operand.type == node.result.type and last_read[root] == position and root not in other_roots:
                found.add(node.result.name)
        if row.fresh or (row.whole and aliasing.viewed(node) in writable):
            writable |= {value.name: value for value in node.values()}
    return found
