"""Work that is done once, when a graph is loaded, and not at every call."""

from collections.abc import Mapping
from typing import Any

import torch
from msgspec.structs import replace

from trainexport.analysis import aliasing
from trainexport.execution import interpreter
from trainexport.ir.graph import Graph, Node

_MAX_BYTES = 1 << 20  # larger constants are cheaper to make again than to keep
_MAY_COPY = ("aten.reshape.default", "aten.contiguous.default")


def _is_small(node: Node) -> bool:
    static = all(value.shape is not None and all(isinstance(n, int) for n in value.shape) for value in node.values())
    return bool(node.results) and static and sum(value.bytes({}) for value in node.values()) <= _MAX_BYTES


def hoist(graph: Graph, state: Mapping[str, torch.Tensor], device: torch.device) -> tuple[Graph, dict[str, Any]]:
    """Run the nodes that give the same at every call: small constants, and views of state, which is updated in place.

    Returns the graph without those nodes, and the values of the state and of what was run.
    """
    scope: dict[str, Any] = {port.value.name: state[port.key] for port in graph.inputs if port.role == "state"}
    constants: set[str] = set()
    nodes = []
    for node in graph.nodes:
        reads = node.reads()
        if constants.issuperset(reads) and _is_small(node) and node.op != aliasing.OWN_COPY:
            interpreter.run_node(node, scope, device)
            constants.update(value.name for value in node.values())
        elif (base := aliasing.viewed(node)) in scope and reads == [base] and _is_lasting_view(node, scope[base]):
            interpreter.run_node(node, scope, device)
        else:
            nodes.append(node)
    used = {name for node in nodes for name in node.reads()} | {port.value for port in graph.outputs}
    return replace(graph, nodes=tuple(nodes)), {name: value for name, value in scope.items() if name in used}


def _is_lasting_view(node: Node, base: torch.Tensor) -> bool:
    return node.op.startswith("aten.") and (node.op not in _MAY_COPY or base.is_contiguous())
