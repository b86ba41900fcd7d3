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
from trainexport.ir.builder import Builder
from trainexport.ir.graph import Argument, Graph, Node, Ref

ASSIGN = ops.declare_kernel("assign")


def plan_writes(graph: Graph, body: Sequence[Node], owner: Mapping[str, str], on_cpu: bool) -> list[Block]:
    """A block that always runs, and then a block with the writes of each flag.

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
        in_place = InPlace(group, work, build.values, owner, readers, targets)
        work = [node for node in work if not any(value.name in in_place.home for value in node.values())]
        sources = {}
        for commit in group:
            build.at, source = commit, commit.ref("new")
            if is_overwritten(source):  # it would change under the writes before it
                source = build.value(ops.OWN_COPY, {"tensor": Ref(source)}, commit.result).name
            if (source := in_place.home.get(source, source)) != commit.ref("old"):
                sources[commit.ref("old")] = Ref(source)
        nodes = fused_update.fuse([in_place.as_write(node) for node in in_place.nodes])
        if sources:
            args: dict[str, Argument] = {"targets": tuple(map(Ref, sources)), "sources": tuple(sources.values())}
            nodes.append(Node(ASSIGN, args, (), "update"))
        writes.append(Block(flag, nodes))
    always = {*commits, *(port.value for port in graph.returned())}
    for block in writes:
        always.update(name for node in block.nodes for name in fused_update.host_scalars(node).values())
    sunk = sink(work + build.nodes, always, writes)
    # On a GPU, the kernel's scalars would have to come to the host in the middle of the step.
    first, *conditional = (
        (Block(each.when, fused_update.fuse_on_copies(each.nodes)) for each in sunk) if on_cpu else sunk
    )
    return [first, *(Block(own.when, block.nodes, own.nodes) for block, own in zip(conditional, writes, strict=True))]
