"""From functional commits to writes in place.

Everything is computed before anything is written, so an error in any operator leaves the state as it was.
The writes are gathered in a list and made by one call of C code. Python runs signal handlers only between its own
instructions, so Ctrl-C comes before all of them or after all of them.

What only a commit needs is skipped when that commit's flag is false.
"""

import functools
import operator
from collections import Counter, defaultdict
from collections.abc import Sequence

import torch
from msgspec.structs import replace

from trainexport._torch import running
from trainexport.analysis import aliasing
from trainexport.backends.fx.codegen import Block
from trainexport.backends.fx.passes import fused_update
from trainexport.backends.fx.passes.fused_update import Writes
from trainexport.execution import operators
from trainexport.ir import edit
from trainexport.ir.graph import Argument, Graph, Node, Ref, Value


def no_writes() -> Writes:
    return []


def assign(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor], writes: Writes) -> None:
    writes.append(functools.partial(running.copy_each, targets, sources))


def make_writes(writes: Writes) -> None:
    if running.function_mode_is_on():  # such as the one of set_default_device, which is Python
        with running.no_function_modes():
            make_writes(writes)
    else:
        list(map(operator.call, writes))


_NO_WRITES = operators.kernel(no_writes)
_ASSIGN = operators.kernel(assign)
_MAKE_WRITES = operators.kernel(make_writes)


def plan_writes(graph: Graph, owner: dict[str, str]) -> list[Block]:
    """The graph as blocks of nodes. ``owner`` maps each view to the value whose memory it shares."""
    written = {port.value for port in graph.outputs if port.role == "state"}
    commits = [node for node in graph.nodes if node.op == "trainexport.commit" and node.result.name in written]
    body = [node for node in graph.nodes if node.op != "trainexport.commit" or node.result.name not in written]
    targets = {node.ref("old") for node in commits}
    reads = Counter([name for node in graph.nodes for name in node.reads()] + [port.value for port in graph.outputs])
    by_flag: dict[str, list[Node]] = defaultdict(list)
    for commit in commits:
        by_flag[commit.ref("when")].append(commit)

    values, namer = graph.values(), edit.Namer(edit.names_in(graph) | set(owner))
    gathered, writes = Ref(namer("writes")), []
    for flag, group in by_flag.items():
        destination = {node.ref("new"): node.ref("old") for node in group if reads[node.ref("new")] == 1}
        fused = [
            node
            for node in body
            if fused_update.can_fuse(node, destination) and owner.get(node.ref("grad"), node.ref("grad")) not in targets
        ]
        done = {value.name for node in fused for value in node.values()}
        body = [node for node in body if not (node.results and node.values()[0].name in done)]
        pairs = []
        for commit in group:
            source = commit.ref("new")
            if source in done:
                continue
            if owner.get(source, source) in targets:  # it would change under the writes before it
                body.append(aliasing.copy_node(replace(values[commit.ref("old")], name=source), namer))
                source = body[-1].result.name
            pairs.append((Ref(commit.ref("old")), Ref(source)))
        nodes = fused_update.fuse(fused, gathered)
        if pairs:
            olds, news = zip(*pairs, strict=True)
            args: dict[str, Argument] = {"targets": olds, "sources": news, "writes": gathered}
            nodes.append(Node(_ASSIGN, args, (), "update"))
        writes.append(Block(flag, nodes))
    always = {*by_flag, *(port.value for port in graph.returned())}
    always.update(ref.name for b in writes for n in b.nodes for ref in host_arguments(n))
    first, *conditional = sink(body, always, writes)
    if not writes:
        return [first]
    start = Node(_NO_WRITES, {}, (Value(gathered.name, "bool"),), "update")
    end = Node(_MAKE_WRITES, {"writes": gathered}, (), "update")
    joined = [Block(work.when, work.nodes + own.nodes) for work, own in zip(conditional, writes, strict=True)]
    return [Block(None, [*first.nodes, start]), *joined, Block(None, [end])]


def host_arguments(node: Node) -> list[Ref]:
    found = (node.args.get(name) for name in fused_update.HOST_SCALARS)
    return [ref for ref in found if isinstance(ref, Ref)] if node.op.startswith("kernel.fused") else []


def sink(body: list[Node], always: set[str], writes: list[Block]) -> list[Block]:
    """Put each update node that serves one flag's writes alone into a block under that flag."""
    wanted_by: dict[str, set[str | None]] = defaultdict(set, {name: {None} for name in always})
    for block in writes:
        for node in block.nodes:
            for name in node.reads():
                wanted_by[name].add(block.when)
    blocks: dict[str | None, list[Node]] = {None: [], **{block.when: [] for block in writes}}
    for node in reversed(body):
        flags = {flag for value in node.values() for flag in wanted_by[value.name]}
        home = flags.pop() if len(flags) == 1 and node.phase == "update" else None
        blocks[home].append(node)
        for name in node.reads():
            wanted_by[name].add(home)
    return [Block(flag, nodes[::-1]) for flag, nodes in blocks.items()]
