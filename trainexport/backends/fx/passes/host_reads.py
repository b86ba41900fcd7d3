"""For a GPU: fetch every scalar that the host needs in one transfer, the step's only synchronisation."""

from collections.abc import Sequence

import torch
from msgspec.structs import replace

from trainexport.backends.fx.codegen import Block
from trainexport.backends.fx.passes import fused_update
from trainexport.backends.fx.passes.writes import host_arguments
from trainexport.execution import operators
from trainexport.ir import edit
from trainexport.ir.graph import Node, Ref, Value


def to_host(scalars: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...] | torch.Tensor:
    fetched = torch.stack([scalar.to(torch.float64) for scalar in scalars]).cpu().unbind()
    return fetched if len(scalars) > 1 else fetched[0]


_TO_HOST = operators.kernel(to_host)


def gather_host_reads(blocks: list[Block], fault: str | None, namer: edit.Namer) -> tuple[list[Block], str | None]:
    """The blocks, with conditions and kernel scalars read from host copies, and the name of the fault's copy."""
    wanted = [fault, *(block.when for block in blocks)]
    wanted += [ref.name for block in blocks for node in block.nodes for ref in host_arguments(node)]
    host = {name: namer(f"{name}_on_host") for name in dict.fromkeys(wanted) if name}
    if not host:
        return blocks, fault

    def on_host(node: Node) -> Node:
        if not host_arguments(node):
            return node
        scalars = {name: Ref(host[node.ref(name)]) for name in fused_update.HOST_SCALARS if name in node.args}
        return replace(node, args=node.args | scalars)

    results = tuple(Value(name, "float64", ()) for name in host.values())
    fetch = Node(_TO_HOST, {"scalars": tuple(map(Ref, host))}, results, "update")
    rest = [Block(block.when and host[block.when], [*map(on_host, block.nodes)]) for block in blocks[1:]]
    return [Block(None, [*blocks[0].nodes, fetch]), *rest], fault and host[fault]
