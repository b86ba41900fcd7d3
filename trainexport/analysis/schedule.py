"""A schedule: in which order a graph's nodes run, where they write, and when each value is freed.

The fx backend prints a schedule as Python, and the memory estimate reads the same one.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from trainexport.analysis.costs import Sizes
from trainexport.ir.graph import Graph, Node, bare_dims


@dataclass(frozen=True)
class Block:
    """A run of nodes that is skipped if the value named ``when`` is false. With None it always runs.

    ``writes`` come after ``nodes``. Each only prepares a write to state, and so keeps its operands until the last
    block has run. Then all the writes are made together.
    """

    when: str | None
    nodes: list[Node]
    writes: list[Node] = field(default_factory=list)


@dataclass(frozen=True)
class Schedule:
    """The plan by which one lowered graph runs."""

    graph: Graph
    hoisted: list[Node]
    """The nodes that run once, when the graph is loaded."""
    blocks: list[Block]
    """What runs at every call."""
    results: list[str]
    """The value that is returned for each of ``graph.returned()``."""
    in_place: set[str]
    """The results that are written over their node's operand ``self``."""
    scratch: Mapping[str, Callable[[Node, Sizes], int]]
    """For the kernels that take much memory while they run, a function that gives the bytes."""

    def nodes(self) -> list[Node]:
        """The nodes of all the blocks, in the order in which they run."""
        return [node for block in self.blocks for node in (*block.nodes, *block.writes)]

    def overwrites(self, node: Node) -> bool:
        return any(value.name in self.in_place for value in node.values())

    @functools.cached_property
    def freed(self) -> list[list[str]]:
        """For each of ``nodes()``, the tensors that are let go after it, as nothing later reads them."""
        nodes = self.nodes()
        last_use: dict[str, int] = {}
        for position, node in enumerate(nodes):
            last_use.update((value.name, position) for value in node.values() if value.shape is not None)
            last_use.update((name, position) for name in node.reads() if name in last_use)
        kept = {*self.results, *(block.when for block in self.blocks)}
        freed: list[list[str]] = [[] for _ in nodes]
        for name, position in last_use.items():
            if name not in kept:
                freed[position].append(name)
        return freed


def sink(body: list[Node], always: set[str], writes: list[Block]) -> list[Block]:
    """The body as a block that always runs, and then a block for each of ``writes``, under the same flag.

    A node that serves one flag's writes alone goes under that flag. The values in ``always`` never do. The first flag
    is false only for a bad batch, so nothing is gained by putting more than the update under it.
    """
    wanted_by: dict[str, set[str | None]] = defaultdict(set, {name: {None} for name in always})
    for block in writes:
        for node in block.nodes:
            for name in node.reads():
                wanted_by[name].add(block.when)
    blocks: dict[str | None, list[Node]] = {None: [], **{block.when: [] for block in writes}}
    first_with: dict[str, Node] = {}  # a size that depends on the data is known only once this node has run
    for node in reversed(body):
        first_with |= {name: node for value in node.values() for _, name in bare_dims(value)}
    for node in reversed(body):
        sizes = [name for value in node.values() for _, name in bare_dims(value) if first_with[name] is node]
        flags = {flag for name in (*sizes, *(value.name for value in node.values())) for flag in wanted_by[name]}
        home = flags.pop() if len(flags) == 1 else None
        if home and home == writes[0].when and node.phase != "update":
            home = None
        blocks[home].append(node)
        for name in node.reads():
            wanted_by[name].add(home)
    return [Block(flag, nodes[::-1]) for flag, nodes in blocks.items()]
