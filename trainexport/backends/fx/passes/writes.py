"""Scheduling: from functional commits to writes in place.

Everything is computed before anything is written, so an error in any operator leaves the state as it was.
What only a commit needs is skipped when that commit's flag is false.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from trainexport import ops
from trainexport.analysis.schedule import Block, sink
from trainexport.backends.fx.passes import fused_update
from trainexport.backends.fx.passes.in_place import InPlace
from trainexport.backends.fx.target import Target
from trainexport.ir.builder import Builder
from trainexport.ir.graph import Argument, Graph, Node, Ref

ASSIGN = ops.declare_kernel("assign")
ASSIGN_IF = ops.declare_kernel("assign_if")


def plan_writes(graph: Graph, body: Sequence[Node], owner: Mapping[str, str], target: Target) -> list[Block]:
    """A block that always runs, and then a block with the writes of each flag.

    Where the host may not read the flags, there is one block, and each write looks at its flag on the device.
    ``body`` has the graph's nodes that are not hoisted. ``owner`` maps each view to the value whose memory it shares.
    """
    written = {port.value for port in graph.outputs if port.role == "state"}
    readers: dict[str, list[Node | None]] = defaultdict(list, {port.value: [None] for port in graph.outputs})
    commits: dict[str, list[Node]] = defaultdict(list)
    work = []
    for node in body:
        for name in node.reads():
            readers[name].append(node)
        if node.op == "trainexport.commit" and node.result.name in written:
            commits[node.ref("when")].append(node)
        else:
            work.append(node)
    targets = {commit.ref("old") for group in commits.values() for commit in group}

    def is_overwritten(name: str) -> bool:
        return owner.get(name, name) in targets

    build, writes = Builder(graph), []
    for flag, group in commits.items():
        in_place = InPlace(group if target.waits_for_host else [], work, build.values, owner, readers, targets)
        work = [node for node in work if not any(value.name in in_place.home for value in node.values())]
        sources = {}
        for commit in group:
            build.at, source = commit, commit.ref("new")
            if is_overwritten(source):  # it would change under the writes before it
                source = build.value(ops.OWN_COPY, {"tensor": Ref(source)}, commit.result).name
            if (source := in_place.home.get(source, source)) != commit.ref("old"):
                sources[commit.ref("old")] = Ref(source)
        nodes = fused_update.fuse([in_place.as_write(node) for node in in_place.nodes])
        writes.append(Block(flag, nodes + _assignments(graph, sources, flag, target)))
    if not target.waits_for_host:
        return [Block(None, work + build.nodes, [node for block in writes for node in block.nodes])]
    sunk = sink(work + build.nodes, {*commits, *(port.value for port in graph.returned())}, writes)
    first, *conditional = (Block(each.when, fused_update.fuse_on_copies(each.nodes)) for each in sunk)
    return [first, *(Block(own.when, block.nodes, own.nodes) for block, own in zip(conditional, writes, strict=True))]


def _assignments(graph: Graph, sources: Mapping[str, Ref], flag: str, target: Target) -> list[Node]:
    """``sources`` has the new value for each piece of state. A GPU copies a list in one launch if it has one dtype."""
    lists: dict[object, list[str]] = defaultdict(list)
    for port in (port for port in graph.inputs if port.value.name in sources):
        is_on_host = target.device_type == "cpu" or port.key in target.host_state
        lists[None if is_on_host else port.value.dtype].append(port.value.name)
    nodes = []
    for names in lists.values():
        args: dict[str, Argument] = {"targets": tuple(map(Ref, names)), "sources": tuple(sources[n] for n in names)}
        if target.waits_for_host:
            nodes.append(Node(ASSIGN, args, (), "update"))
        else:
            nodes.append(Node(ASSIGN_IF, args | {"when": Ref(flag)}, (), "update"))
    return nodes
