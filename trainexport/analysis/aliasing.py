"""Which values may share memory. Graphs are functional, but views are not copies once they run."""

from collections.abc import Iterable

from msgspec.structs import replace

from trainexport import ops
from trainexport.ir import edit
from trainexport.ir.graph import Graph, Node, Output, Ref, Value
from trainexport.ops import OWN_COPY


def viewed(node: Node) -> str | None:
    """The value whose memory the node's results may share."""
    argument = ops.traits(node.op).view_of
    base = node.args.get(argument) if argument else None
    return base.name if isinstance(base, Ref) else None


def owners(nodes: Iterable[Node]) -> dict[str, str]:
    """For each view, the value that owns its memory."""
    found: dict[str, str] = {}
    for node in nodes:
        if base := viewed(node):
            found.update((value.name, found.get(base, base)) for value in node.values())
    return found


def copy_node(value: Value, namer: edit.Namer) -> Node:
    return Node(OWN_COPY, {"tensor": Ref(value.name)}, (replace(value, name=namer(value.name)),), "update")


def own_outputs(graph: Graph, shared: Iterable[str] = ()) -> Graph:
    """Copy each result that could otherwise share memory with an input, a ``shared`` value or another result."""
    owner, values, namer = owners(graph.nodes), graph.values(), edit.Namer(edit.names_in(graph))
    overlapping: set[str] = set()
    for node in graph.nodes:
        if ops.traits(node.op).overlapping or viewed(node) in overlapping:
            overlapping.update(value.name for value in node.values())
    taken = {*shared, *(port.value.name for port in graph.inputs)}
    saved = {owner.get(port.value, port.value) for port in graph.outputs if port.role == "saved"}
    nodes = list(graph.nodes)
    outputs: list[Output] = []
    for port in graph.outputs:
        root = owner.get(port.value, port.value)
        if port.role == "saved":  # only the backward graph reads these, so they may share with each other
            unsafe = root in taken
        else:
            unsafe = port.role not in ("state", "fault") and (
                root in taken or root in saved or port.value in overlapping
            )
        if unsafe:
            nodes.append(copy_node(values[port.value], namer))
            port = replace(port, value=nodes[-1].result.name)
        elif port.role != "saved":
            taken.add(root)
        outputs.append(port)
    return Graph(graph.inputs, tuple(nodes), tuple(outputs))
