"""Splitting a joint graph into a forward and a backward graph."""

from collections.abc import Iterable

from trainexport.artifact.manifest import RANDOM
from trainexport.ir import edit, sizes
from trainexport.ir.builder import Builder
from trainexport.ir.graph import Graph, Input, Node, Output, Value, bare_dims, shape_argument


def split(joint: Graph, recompute: Iterable[str] = (), keep_state: bool = True) -> tuple[Graph, Graph]:
    """The forward and backward halves, joined by ``saved`` outputs and inputs.

    The forward half holds forward nodes alone. Values in ``recompute`` are computed again by the backward
    half, not saved. With ``keep_state`` the backward half reads parameters and constants from the state;
    state that the forward half changes is saved either way.
    """
    forward_outputs = [port for port in joint.outputs if port.role != "gradient"]
    backward_outputs = tuple(port for port in joint.outputs if port.role == "gradient")
    again = set(recompute)
    changing = {*RANDOM, *(port.key for port in joint.outputs if port.role == "pending")}
    direct = [
        port
        for port in joint.inputs
        if port.role == "tangent" or (port.role == "state" and keep_state and port.key not in changing)
    ]
    live = {port.value for port in backward_outputs}
    nodes: list[Node] = []
    for node, defined in zip(reversed(joint.nodes), reversed(edit.definitions(joint)), strict=True):
        wanted = live.intersection(defined)
        numbers = any(value.shape is None for value in node.values())
        if wanted and (node.phase != "forward" or numbers or not again.isdisjoint(wanted)):
            nodes.append(node)
            live.difference_update(defined)
            live.update(node.reads())
    nodes.reverse()
    held = {port.value.name for port in direct}
    saved = [value for name, value in joint.values().items() if name in live and name not in held]
    inputs = [port for port in direct if port.role == "tangent" or port.value.name in live]
    carriers = _dimension_carriers(joint, [*saved, *(port.value for port in inputs)], nodes)
    saved += [node.result for node in carriers]
    forward = Graph(
        tuple(port for port in joint.inputs if port.role != "tangent"),
        (*joint.nodes, *carriers),
        (*forward_outputs, *(Output("saved", value.name, value.name) for value in saved)),
    )
    order = {"state": 0, "saved": 1, "tangent": 2}
    inputs = sorted([*inputs, *(Input("saved", value.name, value) for value in saved)], key=lambda p: order[p.role])
    return edit.prune(forward), Graph(tuple(inputs), tuple(nodes), backward_outputs)


def _dimension_carriers(joint: Graph, passed: list[Value], nodes: list[Node]) -> list[Node]:
    """Empty tensors whose shapes tell the backward half the dimensions that no other input shows."""
    forward = [node for node in joint.nodes if node.phase == "forward"]
    known = [*(port.value for port in joint.inputs), *(value for node in forward for value in node.values())]
    available = {name for value in known for _, name in bare_dims(value)}
    shapes = [size for value in (*passed, *(v for node in nodes for v in node.values())) for size in value.dims]
    used = {name for size in shapes if isinstance(size, str) for name in sizes.names(size)}
    used.update(name for node in nodes for name in node.reads())
    missing = sorted((used & available) - {name for value in passed for _, name in bare_dims(value)})
    build = Builder(joint)
    carriers = [build.fresh(Value(f"{name}_size", "bool", (name, 0))) for name in missing]
    return [
        Node("aten.full.default", {"size": shape_argument(value.dims), "fill_value": False}, (value,), "forward")
        for value in carriers
    ]
