"""Pass: work that a graph repeats on purpose stays repeated, and stays late.

A graph saves memory by computing an activation again in its backward pass, and by unpacking a weight for each use.
A compiler or a runtime that is free to order the nodes would merge such equal work, or do it early. So it is made to
depend on the work that stands before it.
"""

from msgspec.structs import replace

from trainexport import ops
from trainexport.analysis import aliasing
from trainexport.ir import edit
from trainexport.ir.builder import Builder
from trainexport.ir.graph import Graph, Node, Ref, Value

WAIT = ops.declare_kernel("wait", fresh=True)  # (tensors): an integer 0, which exists once they all do
AFTER = ops.declare_kernel("after", view_of="tensor")  # (tensor, signal): the tensor, once a WAIT has given its 0
UNPACK_AFTER = ops.declare_kernel("unpack_after", fresh=True)  # unpack, with a signal to wait for
_SIGNAL = Value("signal", "int64", ())


def _repeated(graph: Graph) -> set[str]:
    """The values of the backward pass that a forward pass has computed in just the same way."""
    first_name: dict[str, str] = {}  # for each value, the first that is equal to it
    calls: dict[str, Node] = {}
    found: set[str] = set()
    for node in graph.nodes:
        first = calls.setdefault(repr((node.op, edit.redirect(node, first_name).args)), node)
        pairs = [(new, old) for new, old in zip(node.results, first.results, strict=True) if new and old]
        first_name.update((new.name, old.name) for new, old in pairs)
        if (first.phase, node.phase) == ("forward", "backward"):
            found.update(value.name for value in node.values())
    return found


def from_batch(graph: Graph) -> set[str]:
    """The tensors that are computed from the call's arguments, and not from the state alone."""
    found = {port.value.name for port in graph.arguments()}
    for node in graph.nodes:
        if not found.isdisjoint(node.reads()):
            found.update(value.name for value in node.values() if value.shape is not None)
    return found


def recompute_late(graph: Graph) -> Graph:
    """Ensures that each recomputation waits for the loss and for all the backward work that stands before it."""
    varying, owner = from_batch(graph), aliasing.owners(graph.nodes)
    repeated = _repeated(graph) & varying
    recomputed = {name for name in repeated if name not in owner}
    if not recomputed:
        return graph
    last_read = {owner.get(name, name): n for n, node in enumerate(graph.nodes) for name in node.reads()}
    returned = {owner.get(port.value, port.value) for port in graph.outputs}
    positions = iter(range(len(graph.nodes)))
    build, unawaited, delayed = Builder(graph), list[str](), dict[str, str]()
    signals: list[Value] = []

    def rule(node: Node) -> list[Node] | None:
        position, names = next(positions), [value.name for value in node.values()]
        if recomputed.isdisjoint(names):
            own = [name for name in names if name in varying and name not in owner]
            unawaited.extend(name for name in own if node.phase == "backward" or name in returned)
            return None
        if alive := [name for name in unawaited if name in returned or last_read.get(name, 0) > position]:
            tensors = tuple(map(Ref, [*alive, *(each.name for each in signals[-1:])]))
            signals.append(build.value(WAIT, {"tensors": tensors}, _SIGNAL))
            delayed.clear()
        unawaited.clear()
        for name in node.reads() if signals else ():
            if name in varying and owner.get(name, name) not in recomputed and name not in delayed:
                kept = build.values[name]
                delayed[name] = build.value(AFTER, {"tensor": kept, "signal": signals[-1]}, kept).name
        return [edit.redirect(node, delayed)]

    return build.rewrite(rule)


def unpack_late(graph: Graph) -> Graph:
    """Ensures that each weight is unpacked after the activation that stands last before it, as its ``signal`` says."""
    if all(node.op != ops.UNPACK for node in graph.nodes):
        return graph
    varying, build = from_batch(graph), Builder(graph)
    latest = [Ref(port.value.name) for port in graph.arguments()][-1:]

    def rule(node: Node) -> list[Node] | None:
        if node.op == ops.UNPACK and latest and node.result.name not in varying:
            signal = build.value(WAIT, {"tensors": tuple(latest)}, _SIGNAL)
            return [replace(node, op=UNPACK_AFTER, args=node.args | {"signal": Ref(signal.name)})]
        if not aliasing.viewed(node) and node.op != WAIT:
            latest[:] = [Ref(value.name) for value in node.values() if value.name in varying][:1] or latest
        return None

    return build.rewrite(rule)
