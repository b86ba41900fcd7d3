"""Scheduling: from functional commits to writes in place.

Everything is computed before anything is written, so an error in any operator leaves the state as it was.
What only a commit needs is skipped when that commit's flag is false.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from trainexport import ops
from trainexport.analysis.schedule import Block, sink
from trainexport.backends.fx.passes import fused_update
from trainexport.ir.builder import Builder
from trainexport.ir.graph import Argument, Graph, Node, Ref

ASSIGN = ops.declare_kernel("assign")


def plan_writes(graph: Graph, body: Sequence[Node], owner: Mapping[str, str]) -> list[Block]:
    """A block that always runs, and then a block with the writes of each flag.

    ``body`` has the graph's nodes that are not hoisted. ``owner`` maps each view to the value whose memory it shares.
    """
    written = {port.value for port in graph.outputs if port.role == "state"}
    reads = Counter([name for node in body for name in node.reads()] + [port.value for port in graph.outputs])
    commits: dict[str, list[Node]] = defaultdict(list)
    work = []
    for node in body:
        if node.op == "trainexport.commit" and node.result.name in written:
            commits[node.ref("when")].append(node)
        else:
            work.append(node)
    targets = {commit.ref("old") for group in commits.values() for commit in group}

    def is_overwritten(name: str) -> bool:
        return owner.get(name, name) in targets

    build, writes = Builder(graph), []
    for flag, group in commits.items():
        destination = {commit.ref("new"): commit.ref("old") for commit in group if reads[commit.ref("new")] == 1}
        fusible = (node for node in work if fused_update.can_fuse(node, destination))
        fused = [node for node in fusible if not is_overwritten(node.ref("grad"))]
        done = {value.name for node in fused for value in node.values()}
        work = [node for node in work if done.isdisjoint(value.name for value in node.values())]
        sources = {}
        for commit in group:
            build.at, source = commit, commit.ref("new")
            if is_overwritten(source):  # it would change under the writes before it
                source = build.value(ops.OWN_COPY, {"tensor": Ref(source)}, commit.result).name
            if source not in done:
                sources[commit.ref("old")] = Ref(source)
        nodes = fused_update.fuse(fused)
        if sources:
            args: dict[str, Argument] = {"targets": tuple(map(Ref, sources)), "sources": tuple(sources.values())}
            nodes.append(Node(ASSIGN, args, (), "update"))
        writes.append(Block(flag, nodes))
    always = {*commits, *(port.value for port in graph.returned())}
    for block in writes:
        always.update(name for node in block.nodes for name in fused_update.host_scalars(node).values())
    first, *conditional = sink(work + build.nodes, always, writes)
    return [first, *(Block(own.when, block.nodes, own.nodes) for block, own in zip(conditional, writes, strict=True))]
