"""Pass, for the CPU: a guard that fails raises at once, so the rest of the graph can take "no fault" as a constant."""

from trainexport import ops
from trainexport.ir import edit
from trainexport.ir.builder import FULL, Builder, full_arguments
from trainexport.ir.graph import Graph, Ref

CHECK_INDEX = ops.declare_kernel("check_index")
REQUIRE = ops.declare_kernel("require")


def raise_early(graph: Graph) -> Graph:
    """Ensures that the fault is 0, and that each guard is a kernel without results, which raises ``Fault``."""
    summary = next((node for node in graph.nodes if node.op == "trainexport.first_fault"), None)
    if summary is None:
        return graph
    numbers = {name: number for number, name in enumerate(summary.reads(), 1)}
    build, users = Builder(graph), edit.users(graph)
    unguarded: dict[str, str] = {}
    for node in graph.nodes:
        build.at = edit.redirect(node, unguarded)
        flags = [value.name for value in node.values() if value.name in numbers]
        if node is summary:
            build.nodes.append(build.instead(FULL, full_arguments(node.result, 0)))
        elif node.op == "trainexport.guard_index" and flags and len(users[flags[0]]) == 1:
            build.add(CHECK_INDEX, build.at.args | {"number": numbers[flags[0]]})
            unguarded[node.result.name] = build.at.ref("index")
        else:
            build.nodes.append(build.at)
            for flag in flags:
                build.add(REQUIRE, {"passed": Ref(flag), "number": numbers[flag]})
    return edit.prune(Graph(graph.inputs, tuple(build.nodes), edit.redirect_outputs(graph.outputs, unguarded)))
