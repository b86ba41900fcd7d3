"""The order of the passes, for each backend."""

from collections.abc import Callable, Mapping

import torch

from trainexport.analysis import aliasing
from trainexport.backends.fx import codegen
from trainexport.backends.fx.passes import chunked_loss_kernel  # noqa: F401 (it registers the kernel)
from trainexport.backends.fx.passes.bind_attention import bind_attention
from trainexport.backends.fx.passes.channels_last import channels_last
from trainexport.backends.fx.passes.chunked_loss import chunk_loss
from trainexport.backends.fx.passes.hoisting import hoist
from trainexport.backends.fx.passes.host_reads import gather_host_reads
from trainexport.backends.fx.passes.onednn_products import use_onednn
from trainexport.backends.fx.passes.raise_early import raise_early
from trainexport.backends.fx.passes.reuse import reuse_operands
from trainexport.backends.fx.passes.row_blocks import keep_rows_on_threads
from trainexport.backends.fx.passes.writes import plan_writes
from trainexport.backends.native.passes.compiler_forms import compiler_forms
from trainexport.backends.native.passes.short_attention import keep_short_attention
from trainexport.ir import edit
from trainexport.ir.graph import Graph
from trainexport.passes.dense_operands import dense_operands
from trainexport.passes.tied_embedding import add_rows_directly


def for_device(graph: Graph, device: torch.device) -> Graph:
    """Still functional, but with the device's own kernels and layouts."""
    graph = bind_attention(dense_operands(graph), device)
    return channels_last(add_rows_directly(graph)) if device.type == "cpu" else graph


def for_compiler(graph: Graph, device: torch.device) -> Graph:
    """What the native path hands to Inductor."""
    if device.type != "cpu":
        return aliasing.own_outputs(for_device(graph, device))
    graph = chunk_loss(for_device(keep_short_attention(graph), device))
    return aliasing.own_outputs(compiler_forms(_with_best_products(graph)))


def for_fx(
    graph: Graph, state: Mapping[str, torch.Tensor], device: torch.device
) -> Callable[..., tuple[torch.Tensor, ...]]:
    """A function of the graph's arguments that updates ``state`` in place and returns the other outputs."""
    graph = chunk_loss(for_device(graph, device))
    if device.type == "cpu":
        graph = raise_early(_with_best_products(graph))
    graph = aliasing.own_outputs(graph, shared=_independent_of_inputs(graph))
    owner, namer = aliasing.owners(graph.nodes), edit.Namer(edit.names_in(graph))
    graph, bound = hoist(graph, state, device)
    blocks = plan_writes(reuse_operands(graph, owner), owner)
    results = {(port.role, port.key): port.value for port in graph.returned()}
    if device.type != "cpu":
        blocks, fault = gather_host_reads(blocks, results.get(("fault", "fault")), namer)
        results |= {("fault", "fault"): fault} if fault else {}
    arguments = [port.value for port in graph.arguments()]
    return codegen.generate(arguments, blocks, list(results.values()), bound, device)


def _with_best_products(graph: Graph) -> Graph:
    return use_onednn(keep_rows_on_threads(graph, torch.get_num_threads()))


def _independent_of_inputs(graph: Graph) -> set[str]:
    return graph.values().keys() - edit.dependents(graph, (port.value.name for port in graph.inputs))
