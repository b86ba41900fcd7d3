"""Dropping the writes that no call will ever look at."""

from collections.abc import Sequence

from msgspec.structs import replace

from trainexport.capture.paths.join import require_same_type
from trainexport.capture.routines import Routine
from trainexport.capture.traced import Traced
from trainexport.ir import edit
from trainexport.ir.graph import Graph


def _keeping(graph: Graph, idle: set[str]) -> Graph:
    outputs = tuple(port for port in graph.outputs if port.role != "pending" or port.key not in idle)
    return edit.prune(replace(graph, outputs=outputs))


def without_idle_state(routines: Sequence[Routine], captured: list[Traced]) -> list[Traced]:
    """A module's plain attributes, and the gradients that a call leaves behind, are kept only if a call reads them."""
    held = routines[0].model.held
    idle = {key for key, each in held.items() if each.kind == "attribute"}
    idle.update(key for routine in routines for group in routine.groups for key in group.gradient_keys())
    while True:
        graphs = [_keeping(traced.graph, idle) for traced in captured]
        read = idle & {port.key for graph in graphs for port in graph.inputs if port.role == "state"}
        if not read:
            break
        idle -= read
    for traced, graph in zip(captured, graphs, strict=True):
        traced.graph = graph
        values = graph.values()
        for port in (port for port in graph.outputs if port.role == "pending" and port.key in held):
            require_same_type(port.key, held[port.key].tensor, values[port.value])
    return captured
