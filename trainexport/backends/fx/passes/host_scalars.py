"""Pass, for a GPU: arithmetic on scalars runs on the host, as it does in eager.

The runner keeps counters and rates there. The scalars that the host needs from the device, such as the guards' flags,
come in one transfer after the backward pass. That is the step's only synchronisation.
"""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from trainexport import ops
from trainexport.artifact.manifest import Manifest
from trainexport.artifact.state import typed_state
from trainexport.backends.fx.target import Target
from trainexport.ir import edit
from trainexport.ir.builder import FULL, Builder
from trainexport.ir.graph import Graph, Node, Output, Ref, Value

HOST_FULL = ops.declare_kernel("host_full")
TO_HOST = ops.declare_kernel("to_host")
TO_DEVICE = ops.declare_kernel("to_device", factory=True)
HOST_KEY = "host_key"  # an argument of this name takes a key for random draws as it is

_COMMIT, _KEY, _ITEM = "trainexport.commit", "trainexport.random_key", "aten._local_scalar_dense.default"


def state_for_host(manifest: Manifest) -> frozenset[str]:
    """The keys of the counters and rates, and of the scalars that an optimizer keeps beside larger tensors."""
    found = set()
    for key, state in typed_state(manifest).items():
        owner = manifest.state.get(state.parameter or "")
        if state.shape or state.role == "parameter" or (owner and not owner.shape):
            continue
        is_number = state.role == "variable" and state.dtype == "float64"
        if state.dtype == "int64" or state.role == "optimizer" or is_number:
            found.add(key)
    return frozenset(found)


def _operands(node: Node) -> list[str]:
    return [atom.name for atom in node.atoms() if isinstance(atom, Ref)]


def _is_on_scalars(node: Node, values: dict[str, Value]) -> bool:
    """Whether it only computes scalars from scalars, which any device can."""
    is_arithmetic = node.op.startswith("aten.") or node.op in ("trainexport.first_fault", HOST_FULL)
    if not is_arithmetic or not node.results or (ops.traits(node.op).factory and node.op != FULL):
        return False
    return all(each.shape == () for each in (*node.values(), *(values[name] for name in _operands(node))))


def _optimizers_scalars(node: Node, values: dict[str, Value]) -> list[str]:
    """Its step, its rates and its scalar slots. A parameter that is a scalar itself has only the first two."""
    has_axes = bool(values[node.ref("param")].dims)
    refs = {argument: each.name for argument, each in node.args.items() if isinstance(each, Ref)}
    shared = ("step", "lr", "momentum")
    return [name for argument, name in refs.items() if argument in shared or (has_axes and not values[name].dims)]


def is_decided_by_data(node: Node, values: Mapping[str, Value]) -> bool:
    """Whether the host must read an operand to know a size: that of a result, or the count of a mask's elements."""
    indices = node.args.get("indices")
    masks = [each for each in indices if isinstance(each, Ref)] if isinstance(indices, tuple) else []
    return ops.traits(node.op).sized_by_data or any(values[each.name].dtype == "bool" for each in masks)


def host_values(graph: Graph, target: Target) -> set[str]:
    """The values that the host has without asking the device."""
    values = graph.values()
    host = {port.value.name for port in graph.inputs if port.role == "state" and port.key in target.host_state}
    for node in graph.nodes:
        if (node.op == _KEY or _is_on_scalars(node, values)) and host.issuperset(_operands(node)):
            host.update(value.name for value in node.values())
        elif ops.traits(node.op).optimizer and node.result.dims and host.issuperset(_optimizers_scalars(node, values)):
            host.update(value.name for value in node.values() if not value.dims)
    return host


class _Placer(Builder):
    """``host`` has the values that are there from the start, and ``late`` those that follow from the transfer."""

    def __init__(self, graph: Graph, target: Target) -> None:
        super().__init__(graph)
        self.host, self.late = host_values(graph, target), set[str]()
        self.written = {port.value for port in graph.outputs if port.role == "state"}
        self._copies: dict[str, Value] = {}

        on_device = {port.value for port in graph.returned() if port.role != "fault"}
        for node in reversed(graph.nodes):
            names = {value.name for value in node.values()}
            if _is_on_scalars(node, self.values) and names.isdisjoint(on_device) and names.isdisjoint(self.host):
                self.late |= names
            else:
                on_device.update(set(node.reads()) - set(self.needed_on_host(node)))

    def is_write(self, node: Node) -> bool:
        return node.op == _COMMIT and node.result.name in self.written

    def is_late(self, node: Node) -> bool:
        return any(value.name in self.late for value in node.values())

    def needed_on_host(self, node: Node) -> list[str]:
        """Of a node that runs after the transfer."""
        if self.is_late(node):
            return _operands(node)
        if not self.is_write(node):
            return []
        if node.ref("old") in self.host:
            return _operands(node)
        return [node.ref("when")] if node.ref("when") != node.ref("new") else []

    def _taken_from_host(self, node: Node) -> list[str]:
        """The operands that may stay there, of a node that runs before the transfer."""
        if node.op == _ITEM or (node.results and all(value.name in self.host for value in node.values())):
            return _operands(node)
        if ops.traits(node.op).optimizer:
            scalars = _optimizers_scalars(node, self.values)
            return scalars if self.host.issuperset(scalars) else []
        return [node.ref(HOST_KEY)] if isinstance(node.args.get(HOST_KEY), Ref) else []

    def on_device(self, name: str) -> str:
        if name in self.host and name not in self._copies:
            self._copies[name] = self.value(TO_DEVICE, {"tensor": Ref(name)}, self.values[name])
        return self._copies[name].name if name in self.host else name

    def add_early(self, node: Node) -> None:
        self.at = node
        if node.op == FULL and node.result.name in self.host:
            node = replace(node, op=HOST_FULL)
        moved = {name: self.on_device(name) for name in _operands(node) if name not in self._taken_from_host(node)}
        self.nodes.append(edit.redirect(node, moved))

    def add_transfer(self, wanted: Iterator[str]) -> dict[str, str]:
        """Returns the name on the host for each value that it brings there."""
        missing = [self.values[name] for name in dict.fromkeys(wanted) if name not in self.host | self.late]
        if not missing:
            return {}
        transfer = self.add(TO_HOST, {"scalars": tuple(Ref(value.name) for value in missing)}, *missing)
        return {value.name: copy.name for value, copy in zip(missing, transfer.values(), strict=True)}

    def add_write(self, node: Node, fetched: dict[str, str]) -> None:
        when, new = node.ref("when"), node.ref("new")
        new = fetched.get(new, new) if node.ref("old") in self.host else self.on_device(new)
        self.nodes.append(replace(node, args=node.args | {"when": Ref(fetched.get(when, when)), "new": Ref(new)}))


def place_scalars(graph: Graph, target: Target) -> Graph:
    """Needs commits whose results only the outputs read. Ensures that their flags and the fault are on the host."""
    if not target.waits_for_host:
        return graph
    placer = _Placer(graph, target)
    late, writes = list(filter(placer.is_late, graph.nodes)), list(filter(placer.is_write, graph.nodes))
    for node in graph.nodes:
        if not placer.is_late(node) and not placer.is_write(node):
            placer.add_early(node)

    def wanted() -> Iterator[str]:
        yield from (name for node in (*late, *writes) for name in placer.needed_on_host(node))
        yield from (node.ref("when") for node in writes)
        yield from (port.value for port in graph.outputs if port.role == "fault")

    placer.at = Node(TO_HOST, {}, (), "update")
    fetched = placer.add_transfer(wanted())
    placer.nodes += [edit.redirect(node, fetched) for node in late]
    for node in writes:
        placer.add_write(node, fetched)

    def placed(port: Output) -> Output:
        if port.role in ("state", "metric", "fault"):
            return replace(port, value=fetched.get(port.value, port.value)) if port.role == "fault" else port
        return replace(port, value=placer.on_device(port.value))

    outputs = tuple(map(placed, graph.outputs))
    return edit.prune(Graph(graph.inputs, tuple(placer.nodes), outputs))
