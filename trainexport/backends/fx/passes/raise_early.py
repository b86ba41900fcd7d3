"""Pass, for the CPU: a guard that fails raises at once, so the rest of the graph can take "no fault" as a constant."""

from msgspec.structs import replace
from torch import Tensor

from trainexport.errors import Fault
from trainexport.execution import operators
from trainexport.ir import edit
from trainexport.ir.graph import Argument, Graph, Node, Ref, Special

_FEW = 256  # below this many entries, Python scans a list faster than torch starts a reduction


def check_index(index: Tensor, low: int, high: int, number: int, ignore: int | None = None) -> None:
    if index.ndim == 1 and 0 < index.numel() <= _FEW:
        entries = index.tolist()
        if low <= min(entries) and max(entries) < high:
            return
    array = index.numpy()
    outside = (array < low) | (array >= high)
    if (outside if ignore is None else outside & (array != ignore)).any():
        raise Fault(number)


def require(passed: Tensor, number: int) -> None:
    if not passed:
        raise Fault(number)


_CHECK_INDEX = operators.kernel(check_index)
_REQUIRE = operators.kernel(require)


def raise_early(graph: Graph) -> Graph:
    summary = next((node for node in graph.nodes if node.op == "trainexport.first_fault"), None)
    if summary is None:
        return graph
    numbers = {name: number for number, name in enumerate(summary.reads(), 1)}
    nodes: list[Node] = []
    unguarded: dict[str, str] = {}
    for node in graph.nodes:
        flags = [value.name for value in node.values() if value.name in numbers]
        if node is summary:
            zero: dict[str, Argument] = {"size": (), "fill_value": 0, "dtype": Special("dtype", "int64")}
            nodes.append(replace(node, op="aten.full.default", args=zero))
        elif node.op == "trainexport.guard_index" and flags:
            check = Node(_CHECK_INDEX, {**node.args, "number": numbers[flags[0]]}, (), node.phase, node.layer)
            nodes.append(edit.redirect(check, unguarded))
            unguarded[node.result.name] = nodes[-1].ref("index")
        else:
            nodes.append(edit.redirect(node, unguarded))
            nodes += [Node(_REQUIRE, {"passed": Ref(f), "number": numbers[f]}, (), node.phase) for f in flags]
    return edit.prune(Graph(graph.inputs, tuple(nodes), edit.redirect_outputs(graph.outputs, unguarded)))
