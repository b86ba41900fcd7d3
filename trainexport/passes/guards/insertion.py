"""Guarding every index, value and assertion of a graph, so that a bad batch raises a flag and nothing else."""

from collections import Counter

from msgspec.structs import replace

from trainexport.artifact.signature import Guard
from trainexport.ir import edit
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


def with_flags(graph: Graph) -> Graph:
    """The graph with its checks. Each flag is a "fault" output, whose key is made by ``flag_key``."""
    guarder = Guarder(graph)
    for node in graph.nodes:
        _visit(guarder, node)
    seen: Counter[str] = Counter()
    flags = []
    for flag, problem in guarder.flags.items():
        seen[problem] += 1
        flags.append(Output("fault", flag_key(problem, seen[problem]), flag))
    return Graph(graph.inputs, tuple(guarder.nodes), (*graph.outputs, *flags))


def flag_key(problem: str, occurrence: int) -> str:
    """It is the same for the same check on two paths."""
    return f"{occurrence} {problem}"


def add_guards(graph: Graph) -> tuple[Graph, tuple[Guard, ...]]:
    """The graph with a ``fault`` output, and what each of its values means."""
    return with_fault(with_flags(graph))


def with_fault(graph: Graph) -> tuple[Graph, tuple[Guard, ...]]:
    """The same, for a graph that has its flags."""
    flags: dict[str, str] = {}
    for port in (port for port in graph.outputs if port.role == "fault"):
        flags.setdefault(port.value, port.key.partition(" ")[2])
    fault = Value(edit.Namer(edit.names_in(graph))("fault"), "int64", ())
    checks = [node for node in graph.nodes if any(value.name in flags for value in node.values())]
    phase: Phase = "backward" if any(node.phase == "backward" for node in checks) else "forward"
    if flags:
        summary = Node("trainexport.first_fault", {"passed": tuple(map(Ref, flags))}, (fault,), phase)
    else:
        summary = Node(FULL, full_arguments(fault, 0), (fault,), phase)
    outputs = [port for port in graph.outputs if port.role != "fault"]
    graph = Graph(graph.inputs, (*graph.nodes, summary), (*outputs, Output("fault", "fault", fault.name)))
    integers = [port for port in graph.inputs if port.role == "batch" and port.value.dtype in INTEGERS]
    reached = {port.key: _reached_as_integers(graph, port.value.name) for port in integers}
    causes = {flag: tuple(key for key, names in reached.items() if flag in names) for flag in flags}
    return graph, tuple(Guard(problem, causes[flag]) for flag, problem in flags.items())


def _reached_as_integers(graph: Graph, root: str) -> set[str]:
    """The values made from an input without passing through floating point: those that it can be blamed for."""
    found = {root}
    for node in graph.nodes:
        if not found.isdisjoint(node.reads()):
            found.update(value.name for value in node.values() if value.dtype in (*INTEGERS, "bool"))
    return found
