"""Fitting a step into a memory budget, by computing activations again in the backward pass instead of keeping them."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping

from msgspec.structs import replace

from trainexport.analysis import costs, loss_head, memory
from trainexport.analysis.schedule import Schedule
from trainexport.errors import BuildError
from trainexport.ir import edit
from trainexport.ir.builder import Builder
from trainexport.ir.graph import Graph, Node
from trainexport.passes.recompute import cheapest_to_recompute

_SEGMENTS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
_SLACK = 0.4  # how far a segment's end may be from its even place, in segments
_SHARES = (0.25, 0.5, 0.75, 1.0)  # of the segments, from the first, that are recomputed


def recomputing(joint: Graph, again: Collection[str]) -> Graph:
    """The backward pass reads its own copy of each forward value in ``again``, made just before it is first needed."""
    build = Builder(joint)
    made_at = {value.name: position for position, node in enumerate(joint.nodes) for value in node.values()}
    copies: dict[str, str] = {}
    for node in joint.nodes:
        if node.phase == "backward":
            missing: set[int] = set()
            waiting = node.reads()
            while waiting:
                if (name := waiting.pop()) in again and name not in copies and made_at[name] not in missing:
                    missing.add(made_at[name])
                    waiting += joint.nodes[made_at[name]].reads()
            for source in (joint.nodes[position] for position in sorted(missing)):
                fresh = {
                    value.name: build.fresh(replace(value, name=f"{value.name}_again")) for value in source.values()
                }
                results = tuple(fresh[value.name] if value else None for value in source.results)
                build.nodes.append(replace(edit.redirect(source, copies), results=results, phase="backward"))
                copies |= {name: copy.name for name, copy in fresh.items() if name in again}
            node = edit.redirect(node, copies)
        build.nodes.append(node)
    return edit.prune(replace(joint, nodes=tuple(build.nodes)))


def _repeatable(joint: Graph) -> list[Node]:
    """The forward nodes, less those that decide a size, and those that the loss in chunks must find as they are."""
    pinned: set[str] = set()
    for head in loss_head.heads(joint):
        for node in head.nodes():
            pinned.update(node.reads(), (value.name for value in node.values()))
    return [
        node
        for node, defined in zip(joint.nodes, edit.definitions(joint), strict=True)
        if node.phase == "forward" and pinned.isdisjoint(defined) and len(defined) == len(node.values())
        if all(value.shape is not None for value in node.values())
    ]


def _segments(nodes: list[Node], at: costs.Sizes, count: int) -> list[list[Node]]:
    """Runs of nodes that make about equally many bytes. Each ends where the fewest bytes pass on, near its even end."""
    made = [0 if costs.is_view(node) else sum(value.bytes(at.dims) for value in node.values()) for node in nodes]
    last_read = {name: position for position, node in enumerate(nodes) for name in node.reads()}
    change = [0] * (len(nodes) + 1)
    for position, node in enumerate(nodes):
        for value in node.values():
            change[position] += value.bytes(at.dims)
            change[last_read.get(value.name, position)] -= value.bytes(at.dims)
    passing, whole = list(itertools.accumulate(change)), max(sum(made), 1)
    places = [count * so_far / whole for so_far in itertools.accumulate(made)]

    def best_end(even: int) -> int:
        distances = [abs(place - even) for place in places]
        return 1 + min(range(len(nodes)), key=lambda n: (max(distances[n], _SLACK), passing[n], distances[n]))

    ends = {best_end(even) for even in range(1, count)}
    return [nodes[start:end] for start, end in itertools.pairwise([0, *sorted(ends | {len(nodes)})])]


def _choices(joint: Graph, at: costs.Sizes) -> Iterator[set[str]]:
    """Sets of values to compute again: the cheap ones, and then also whole segments between kept values."""
    if not (nodes := _repeatable(joint)):
        return
    cheap = cheapest_to_recompute(joint) & {value.name for node in nodes for value in node.values()}
    yield cheap
    for count in _SEGMENTS:
        segments = _segments(nodes, at, count)
        last_read = {name: n for n, segment in enumerate(segments) for node in segment for name in node.reads()}
        inner = [
            {value.name for node in segment for value in node.values() if last_read.get(value.name, n) == n}
            for n, segment in enumerate(segments)
        ]
        for taken in sorted({math.ceil(share * (len(segments) - 1)) for share in _SHARES}):
            whole = set().union(*inner[:taken])
            yield whole
            yield whole | (cheap & set().union(*inner[taken:]))


def within_budget(joint: Graph, dims: Mapping[str, int], budget: float, schedule: Callable[[Graph], Schedule]) -> Graph:
    """Of the graphs whose estimated peak is at most ``budget`` bytes above the resting state, that with least work.

    ``schedule`` says how a backend would run a graph.
    """

    def peak(graph: Graph) -> int:
        return max(memory.timeline(schedule(graph), dims), default=0)

    def work(graph: Graph) -> int:
        at = costs.Sizes(graph, dims)
        return sum(at.flops(node) + at.traffic(node) for node in graph.nodes)

    if (least := peak(joint)) <= budget:
        return joint
    best, least_work = None, math.inf
    for again in dict.fromkeys(map(frozenset, _choices(joint, costs.Sizes(joint, dims)))):
        graph = recomputing(joint, again)
        if (needed := work(graph)) < least_work:
            reached = peak(graph)
            least = min(least, reached)
            if reached <= budget:
                best, least_work = graph, needed
    if best is None:
        raise BuildError(
            f"A step on the example batch cannot fit into {budget / 1e6:g} MB: with recomputation it needs "
            f"{math.ceil(least / 1e4) / 100:g} MB. Raise memory_budget_mb, or use a smaller batch with accumulate."
        )
    return best
