"""Memory over the course of a step, estimated by following its schedule."""

from collections import Counter
from collections.abc import Mapping

from trainexport.analysis import aliasing, costs
from trainexport.analysis.schedule import Schedule


def timeline(schedule: Schedule, dims: Mapping[str, int]) -> list[int]:
    """The bytes in use above the resting state at each of ``schedule.nodes()``, when no block is skipped."""
    at = costs.Sizes(schedule.graph, dims)
    awaiting_write = {name for block in schedule.blocks for node in block.writes for name in node.reads()}
    owner: dict[str, str] = {}  # for each value, the one that its memory was allocated for
    allocated: dict[str, int] = {}
    holders: Counter[str] = Counter()
    levels, live = [], 0
    for node, freed in zip(schedule.nodes(), schedule.freed, strict=True):
        base = node.ref("self") if schedule.overwrites(node) else aliasing.viewed(node)
        for value in node.values():
            owner[value.name] = owner.get(base, base) if base else value.name
            holders[owner[value.name]] += 1
            if not base:
                allocated[value.name] = value.bytes(at.dims)
                live += allocated[value.name]
        levels.append(live + (schedule.scratch[node.op](node, at) if node.op in schedule.scratch else 0))
        for name in set(freed) - awaiting_write:
            holders[owner[name]] -= 1
            if not holders[owner[name]]:
                live -= allocated.pop(owner[name], 0)
    return levels
