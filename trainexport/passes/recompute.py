"""Choosing what a backward pass computes again, so that the forward pass saves the fewest bytes: a minimum cut."""

import math

import networkx

from trainexport import ops
from trainexport.analysis import aliasing
from trainexport.ir import edit
from trainexport.ir.graph import Graph, Node, Value, bare_dims

_NOMINAL_SIZE = 32  # stands for every dynamic dimension
_CHEAP = ("free", "elements", "lookup")


def _is_cheap(node: Node, defined: list[str]) -> bool:
    """Passes over memory are; matrix products are not, nor is anything that decides a size."""
    return len(defined) == len(node.values()) and ops.traits(node.op).cost in _CHEAP


def cheapest_to_recompute(joint: Graph) -> set[str]:
    """The forward values that the backward pass should compute again and not save.

    Each value is an edge from (name, "made") to (name, "saved"), and to cut that edge is to save the value. The source
    feeds all that cannot be computed again, and all that the backward pass reads feeds the sink.
    """
    values = joint.values()
    dims = {name: _NOMINAL_SIZE for value in values.values() for _, name in bare_dims(value)}
    dims |= {name: _NOMINAL_SIZE for name, value in values.items() if value.shape is None}
    changing = {port.key for port in joint.outputs if port.role == "pending"}
    flow = networkx.DiGraph()
    flow.add_nodes_from(("source", "sink"))

    def add(value: Value, cost: float) -> None:
        flow.add_edge((value.name, "made"), (value.name, "saved"), capacity=cost)

    for port in joint.inputs:
        if port.role != "tangent":
            add(port.value, 0 if port.role == "state" and port.key not in changing else port.value.bytes(dims))
            flow.add_edge("source", (port.value.name, "made"))
    gradients = edit.needed(joint, (port.value for port in joint.outputs if port.role == "gradient"))[0]
    wanted = set(map(id, gradients))
    for node, defined in zip(joint.nodes, edit.definitions(joint), strict=True):
        read = [(name, "saved") for name in node.reads() if (name, "saved") in flow]
        if node.phase != "forward":
            flow.add_edges_from((each, "sink") for each in read if id(node) in wanted)
            continue
        for value in node.values():
            # A view would keep all of its base alive, so the base is saved in its place.
            add(value, math.inf if aliasing.viewed(node) or value.shape is None else value.bytes(dims) + 1)
            origins = read if _is_cheap(node, defined) else ["source"]
            flow.add_edges_from((origin, (value.name, "made")) for origin in origins)
    try:
        _, (_, backward) = networkx.minimum_cut(flow, "source", "sink")
    except networkx.NetworkXUnbounded:
        return set()
    return {name for name in values if (name, "made") in backward}
