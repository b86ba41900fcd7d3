"""The order of the passes, for each backend."""

from collections.abc import Callable, Mapping

import torch

from trainexport.artifact import edit
from trainexport.artifact.graph import Graph
from trainexport.lowering import aliasing, codegen
from trainexport.lowering.bind_attention import bind_attention
from trainexport.lowering.dense_operands import dense_operands
from trainexport.lowering.hoisting import hoist
from trainexport.lowering.host_reads import gather_host_reads
from trainexport.lowering.raise_early import raise_early
from trainexport.lowering.writes import plan_writes


def for_device(graph: Graph, device: torch.device) -> Graph:
    """Still functional, but with the device's own kernels. The compiler of the native path starts from this."""
    return bind_attention(dense_operands(graph), device)


def for_fx(
    graph: Graph, state: Mapping[str, torch.Tensor], device: torch.device
) -> Callable[..., tuple[torch.Tensor, ...]]:
    """A function of the graph's arguments that updates ``state`` in place and returns the other outputs."""
    graph = for_device(graph, device)
    if device.type == "cpu":
        graph = raise_early(graph)
    graph = aliasing.own_outputs(graph, shared=_independent_of_inputs(graph))
    owner, namer = aliasing.owners(graph.nodes), edit.Namer(edit.names_in(graph))
    graph, bound = hoist(graph, state, device)
    blocks = plan_writes(graph, owner)
    results = {(port.role, port.key): port.value for port in graph.returned()}
    if device.type != "cpu":
        blocks, fault = gather_host_reads(blocks, results.get(("fault", "fault")), namer)
        results |= {("fault", "fault"): fault} if fault else {}
    arguments = [port.value for port in graph.arguments()]
    return codegen.generate(arguments, blocks, list(results.values()), bound, device)


def _independent_of_inputs(graph: Graph) -> set[str]:
    return graph.values().keys() - edit.dependents(graph, (port.value.name for port in graph.inputs))
