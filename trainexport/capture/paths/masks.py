"""Keeping a path that is not taken from meeting an empty tensor.

A graph computes both sides of ``if mask.any(): x[mask].max()``, and the maximum of no rows would raise. So while a call
is on another path, each mask that this one applies after the branch selects everything. The results are not used.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from trainexport.ir import edit
from trainexport.ir.builder import Builder
from trainexport.ir.graph import Graph, Node, Ref, Value


def _masks_of(node: Node, values: Mapping[str, Value]) -> list[Value]:
    """The booleans by which a node selects."""
    selectors = node.args.get("indices") or node.args.get("mask") or node.args.get("self")
    atoms = selectors if isinstance(selectors, tuple) else (selectors,)
    return [values[atom.name] for atom in atoms if isinstance(atom, Ref) and values[atom.name].dtype == "bool"]


def selecting_all_elsewhere(graph: Graph, branches: Mapping[str, bool]) -> Graph:
    """``branches`` has the test of each branch whose other side is a path too, with this path's outcome."""
    build, widened = Builder(graph), dict[str, str]()
    elsewhere: Value | None = None
    for node, defined in zip(graph.nodes, edit.definitions(graph), strict=True):
        is_sized_by_data = len(defined) > len(node.values())
        build.at = node
        for mask in _masks_of(node, build.values) if elsewhere and is_sized_by_data else ():
            if mask.name not in widened:
                operands = {"self": mask, "other": elsewhere}
                widened[mask.name] = build.value("aten.logical_or.default", operands, mask).name
        build.nodes.append(edit.redirect(node, widened))
        for test in (value for value in node.values() if value.name in branches):
            left = build.value("aten.logical_not.default", {"self": test}, test) if branches[test.name] else test
            elsewhere = (
                build.value("aten.logical_or.default", {"self": elsewhere, "other": left}, test) if elsewhere else left
            )
    return edit.prune(replace(graph, nodes=tuple(build.nodes))) if widened else graph
