"""Scheduling: work that is done once, when a graph is loaded, and not at every call."""

from trainexport import ops
from trainexport.analysis import aliasing
from trainexport.backends.fx.target import Target
from trainexport.ir import edit
from trainexport.ir.graph import Graph, Node

_MAX_BYTES = 1 << 20  # larger constants are cheaper to make again than to keep


def own_results(graph: Graph) -> Graph:
    """Ensures that no result shares memory with an input, with another result, or with a value that may be hoisted."""
    varying = edit.dependents(graph, (port.value.name for port in graph.inputs))
    return aliasing.own_outputs(graph, shared=graph.values().keys() - varying)


def hoist(graph: Graph, target: Target) -> tuple[list[Node], list[Node]]:
    """The nodes that give the same at every call, and the others.

    The first are small constants, and views of those or of state, which is updated in place.
    """
    state = {port.value.name: port.key for port in graph.inputs if port.role == "state"}
    lasting = set(state)
    contiguous = {name for name, key in state.items() if key not in target.strided_state}
    constants: set[str] = set()
    hoisted, others = [], []
    for node in graph.nodes:
        names, is_constant = [value.name for value in node.values()], constants.issuperset(node.reads())
        if is_constant and _is_small(node) and node.op != ops.OWN_COPY:
            constants.update(names)
        elif not _is_lasting_view(node, lasting, contiguous, constants):
            others.append(node)
            continue
        elif ops.describe(node.op).may_copy:
            contiguous.update(names)
        hoisted.append(node)
        lasting.update(names)
    return hoisted, others


def _is_lasting_view(node: Node, lasting: set[str], contiguous: set[str], constants: set[str]) -> bool:
    """Whether the node only views a ``lasting`` value. A copy of state would miss later writes."""
    base = aliasing.viewed(node)
    if base not in lasting or node.reads() != [base] or not ops.is_storable(node.op):  # a kernel may copy
        return False
    return base in contiguous or base in constants or not ops.describe(node.op).may_copy


def _is_small(node: Node) -> bool:
    static = all(value.shape is not None and all(isinstance(n, int) for n in value.shape) for value in node.values())
    return bool(node.results) and static and sum(value.bytes({}) for value in node.values()) <= _MAX_BYTES
