"""Scheduling, for a GPU: every scalar that the host needs comes in one transfer, the step's only synchronisation."""

import dataclasses

from msgspec.structs import replace

from trainexport import ops
from trainexport.analysis.schedule import Block, Schedule
from trainexport.backends.fx.passes.fused_update import host_scalars
from trainexport.ir.builder import Builder
from trainexport.ir.graph import Node, Ref, Value

TO_HOST = ops.declare_kernel("to_host")


def gather_host_reads(schedule: Schedule) -> Schedule:
    """The schedule with its fault, its conditions and its writes' scalars taken from float64 copies on the host."""
    first, *rest = schedule.blocks
    ports = schedule.graph.returned()
    wanted = [port.value for port in ports if port.role == "fault"] + [block.when for block in rest if block.when]
    wanted += [name for block in rest for write in block.writes for name in host_scalars(write).values()]
    if not wanted:
        return schedule
    build = Builder(schedule.graph)
    host = {name: build.fresh(Value(f"{name}_on_host", "float64", ())) for name in dict.fromkeys(wanted)}

    def on_host(write: Node) -> Node:
        scalars = {argument: Ref(host[name].name) for argument, name in host_scalars(write).items()}
        return replace(write, args=write.args | scalars)

    fetch = Node(TO_HOST, {"scalars": tuple(map(Ref, host))}, tuple(host.values()), "update")
    blocks = [first, Block(None, [fetch])]
    blocks += [Block(host[str(block.when)].name, block.nodes, [*map(on_host, block.writes)]) for block in rest]
    results = [host[port.value].name if port.role == "fault" else port.value for port in ports]
    return dataclasses.replace(schedule, blocks=blocks, results=results)
