"""Guarding every index, value and assertion of a graph, so that a bad batch raises a flag and nothing else."""

from msgspec.structs import replace

from trainexport.artifact.signature import Guard
from trainexport.ir.builder import FULL, full_arguments
from trainexport.ir.graph import Graph, Node, Output, Phase, Ref, Value
from trainexport.ops import ASSERT
from trainexport.passes.guards.guarder import INTEGERS, Guarder
from trainexport.passes.guards.rules import guarded_arguments


def _visit(guarder: Guarder, node: Node) -> None:
    guarder.at = node
    if node.op == ASSERT:
        guarder.require(guarder.operand("self"), "A check failed", f": {node.args['assert_msg']}")
    else:
        replaced = guarded_arguments(guarder)
        guarder.nodes.append(replace(guarder.at, args={**node.args, **replaced}))


def add_guards(graph: Graph) -> tuple[Graph, tuple[Guard, ...]]:
    """The graph with a ``fault`` output, and what each of its values means."""
    guarder = Guarder(graph)
    for node in graph.nodes:
        _visit(guarder, node)
    fault = Value(guarder.namer("fault"), "int64", ())
    checks = [node for node in guarder.nodes if any(value.name in guarder.flags for value in node.values())]
    phase: Phase = "backward" if any(node.phase == "backward" for node in checks) else "forward"
    if guarder.flags:
        summary = Node("trainexport.first_fault", {"passed": tuple(map(Ref, guarder.flags))}, (fault,), phase)
    else:
        summary = Node(FULL, full_arguments(fault, 0), (fault,), phase)
    graph = Graph(graph.inputs, (*guarder.nodes, summary), (*graph.outputs, Output("fault", "fault", fault.name)))
    integers = [port for port in graph.inputs if port.role == "batch" and port.value.dtype in INTEGERS]
    reached = {port.key: _reached_as_integers(graph, port.value.name) for port in integers}
    causes = {flag: tuple(key for key, names in reached.items() if flag in names) for flag in guarder.flags}
    return graph, tuple(Guard(problem, causes[flag]) for flag, problem in guarder.flags.items())


def _reached_as_integers(graph: Graph, root: str) -> set[str]:
    """The values made from an input without passing through floating point: those that it can be blamed for."""
    found = {root}
    for node in graph.nodes:
        if not found.isdisjoint(node.reads()):
            found.update(value.name for value in node.values() if value.dtype in (*INTEGERS, "bool"))
    return found
