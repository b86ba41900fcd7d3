"""Fitting a step into a memory budget, by computing activations again in the backward pass instead of keeping them."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from trainexport.analysis import costs, memory
from trainexport.backends.fx.passes.chunked_loss import chunk_loss
from trainexport.errors import BuildError
from trainexport.ir import edit
from trainexport.ir.graph import Graph, Node
from trainexport.passes.recompute import cheapest_to_recompute

_SEGMENTS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
_SHARES = (0.25, 0.5, 0.75, 1.0)  # of the segments, from the first, that are recomputed


def checked_budget(megabytes: Any) -> float | None:
    if megabytes is not None and (
        type(megabytes) is bool or not isinstance(megabytes, int | float) or not megabytes > 0
    ):
        raise BuildError(f"Expected memory_budget_mb to be a positive number, and found {megabytes!r}.")
    return megabytes and megabytes * 1e6


def recomputing(joint: Graph, again: Collection[str]) -> Graph:
    """The backward pass reads its own copy of each forward value in ``again``, made just before it is first needed."""
    namer, made_at = (
        edit.Namer(edit.names_in(joint)),
        {v.name: n for n, e in enumerate(joint.nodes) for v in e.values()},
    )
    copies: dict[str, str] = {}
    nodes: list[Node] = []
    for node in joint.nodes:
        if node.phase == "backward":
            missing: set[int] = set()
            waiting = node.reads()
            while waiting:
                if (name := waiting.pop()) in again and name not in copies and made_at[name] not in missing:
                    missing.add(made_at[name])
                    waiting += joint.nodes[made_at[name]].reads()
            for source in (joint.nodes[position] for position in sorted(missing)):
                results = tuple(value and replace(value, name=namer(f"{value.name}_again")) for value in source.results)
                nodes.append(replace(edit.redirect(source, copies), results=results, phase="backward"))
                pairs = zip(source.values(), nodes[-1].values(), strict=True)
                copies |= {value.name: copy.name for value, copy in pairs if value.name in again}
            node = edit.redirect(node, copies)
        nodes.append(node)
    return edit.prune(replace(joint, nodes=tuple(nodes)))


def _repeatable(joint: Graph) -> list[Node]:
    """The forward nodes, less those that decide a size, and those that the loss in chunks must find as they are."""
    chunked = {value.name for node in chunk_loss(joint).nodes for value in node.values()}
    head = [node for node in joint.nodes if any(value.name not in chunked for value in node.values())]
    pinned = {name for node in head for name in (*node.reads(), *(value.name for value in node.values()))}
    return [
        node
        for node, defined in zip(joint.nodes, edit.definitions(joint), strict=True)
        if node.phase == "forward" and pinned.isdisjoint(defined) and len(defined) == len(node.values())
        if all(value.shape is not None for value in node.values())
    ]


def _segments(nodes: list[Node], at: costs.Sizes, count: int) -> list[list[Node]]:
    """Runs of nodes that make about equally many bytes. Each ends where the fewest bytes pass on, near its even end."""
    made = [0 if costs.is_view(node) else sum(value.bytes(at.dims) for value in node.values()) for node in nodes]
    last_read, change = {name: n for n, node in enumerate(nodes) for name in node.reads()}, [0] * (len(nodes) + 1)
    for position, node in enumerate(nodes):
        for value in node.values():
            change[position] += value.bytes(at.dims)
            change[last_read.get(value.name, position)] -= value.bytes(at.dims)
    passing, whole = list(itertools.accumulate(change)), max(sum(made), 1)
    places = [count * so_far / whole for so_far in itertools.accumulate(made)]
    ends = {
        1 + min(range(len(nodes)), key=lambda n: (max(abs(places[n] - even), 0.4), passing[n], abs(places[n] - even)))
        for even in range(1, count)
    }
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


def within_budget(joint: Graph, dims: Mapping[str, int], budget: float) -> Graph:
    """Of the graphs whose estimated peak is at most ``budget`` bytes above the resting state, that with least work."""

    def peak(graph: Graph) -> int:
        return max(memory.timeline(memory.as_run(graph), dims), default=0)

    def work(graph: Graph) -> int:
        at = costs.Sizes(graph, dims)
        return sum(at.flops(node) + at.traffic(node) for node in graph.nodes)

    if (least := peak(joint)) <= budget:
        return joint
    best, least_work = None, math.inf
    for again in dict.fromkeys(map(frozenset, _choices(joint, costs.Sizes(joint, dims)))):
        if (needed := work(graph := recomputing(joint, again))) < least_work:
            least = min(least, reached := peak(graph))
            if reached <= budget:
                best, least_work = graph, needed
    if best is None:
        raise BuildError(
            f"A step on the example batch cannot fit into {budget / 1e6:g} MB: with recomputation it needs "
            f"{math.ceil(least / 1e4) / 100:g} MB. Raise memory_budget_mb, or use a smaller batch with accumulate."
        )
    return best
