"""Fitting a step into a memory budget, by computing activations again in the backward pass instead of keeping them."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from trainexport.analysis import aliasing, costs, loss_head, memory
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
    passing, whole = np.cumsum(change[:-1]), max(sum(made), 1)
    places = count * np.cumsum(made, dtype=float) / whole

    def best_end(even: int) -> int:
        distances = abs(places - even)
        return 1 + int(np.lexsort((distances, passing, distances.clip(min=_SLACK)))[0])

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


@dataclass(frozen=True)
class _Choice:
    """Values to compute ``again``, the ``work`` that this adds, and the bytes that the forward pass has still ``kept``.

    No schedule's peak is below those bytes.
    """

    again: frozenset[str]
    work: int
    kept: int


class _Estimates:
    """What a choice costs and saves, found without making its graph."""

    def __init__(self, joint: Graph, at: costs.Sizes) -> None:
        forward = [node for node in joint.nodes if node.phase == "forward"]
        self._nodes = [
            ([value.name for value in node.values()], node.reads(), at.flops(node) + at.traffic(node))
            for node in forward
        ]
        self._read = {name for node in joint.nodes if node.phase == "backward" for name in node.reads()}
        self._owner = aliasing.owners(forward)
        # A backend may hold neither what comes from the weights alone nor what the loss's head makes.
        varying = edit.dependents(joint, (port.value.name for port in joint.arguments()))
        self._bytes = {
            value.name: value.bytes(at.dims)
            for node in _repeatable(joint)
            for value in node.values()
            if value.name in varying
        }

    def of(self, again: frozenset[str]) -> _Choice:
        wanted, work = set(self._read), 0
        for made, read, cost in reversed(self._nodes):
            if any(name in wanted and name in again for name in made):
                wanted.update(read)
                work += cost
        kept = {self._owner.get(name, name) for name in wanted - again}
        return _Choice(again, work, sum(self._bytes.get(name, 0) for name in kept))


def within_budget(joint: Graph, dims: Mapping[str, int], budget: float, schedule: Callable[[Graph], Schedule]) -> Graph:
    """Of the graphs whose estimated peak is at most ``budget`` bytes above the resting state, that with least work.

    ``schedule`` says how a backend would run a graph.
    """

    def peak(graph: Graph) -> int:
        return max(memory.timeline(schedule(graph), dims), default=0)

    if (least := peak(joint)) <= budget:
        return joint
    at = costs.Sizes(joint, dims)
    estimates = _Estimates(joint, at)
    choices = sorted(map(estimates.of, dict.fromkeys(map(frozenset, _choices(joint, at)))), key=lambda each: each.work)
    for choice in choices:
        if choice.kept <= budget:  # a schedule takes far longer to make than an estimate
            graph = recomputing(joint, choice.again)
            if (reached := peak(graph)) <= budget:
                return graph
            least = min(least, reached)
    for choice in choices:
        if budget < choice.kept < least:
            least = min(least, peak(recomputing(joint, choice.again)))
    raise BuildError(
        f"A step on the example batch cannot fit into {budget / 1e6:g} MB: with recomputation it needs "
        f"{math.ceil(least / 1e4) / 100:g} MB. Raise memory_budget_mb, or use a smaller batch with accumulate."
    )
