"""From a stored graph to its schedule on the fx backend. It needs no torch, so that ``inspect`` can follow it."""

import functools

from trainexport.analysis import aliasing
from trainexport.analysis.loss_head import MANY_CLASSES
from trainexport.analysis.schedule import Schedule
from trainexport.backends.fx.passes.bind_attention import bind_cpu_attention, bind_cuda_attention
from trainexport.backends.fx.passes.bind_cudnn import bind_batch_norm, bind_recurrent
from trainexport.backends.fx.passes.bind_lstm import bind_onednn_lstm
from trainexport.backends.fx.passes.channels_last import channels_last
from trainexport.backends.fx.passes.cuda_forms import bind_jitted, widen_norms
from trainexport.backends.fx.passes.dropout_attention import fuse_dropout_attention
from trainexport.backends.fx.passes.heads import keep_heads_apart
from trainexport.backends.fx.passes.hoisting import hoist, own_results
from trainexport.backends.fx.passes.host_scalars import place_scalars
from trainexport.backends.fx.passes.lists import finite_by_norms, join_into_lists
from trainexport.backends.fx.passes.packed_products import PACKED_PRODUCT, scratch_bytes, unpack_in_products
from trainexport.backends.fx.passes.products import keep_rows_on_threads, use_onednn
from trainexport.backends.fx.passes.raise_early import raise_early
from trainexport.backends.fx.passes.repeats import without_repeats
from trainexport.backends.fx.passes.reuse import results_in_place
from trainexport.backends.fx.passes.writes import plan_writes
from trainexport.backends.fx.target import PLAIN_CPU, Target
from trainexport.ir.graph import Graph
from trainexport.ir.pipeline import Pass, Pipeline
from trainexport.passes.chunked_loss import (
    LINEAR_CROSS_ENTROPY,
    PACKED_CROSS_ENTROPY,
    block_bytes,
    chunk_bytes,
    chunk_loss,
)
from trainexport.passes.dense_operands import dense_operands
from trainexport.passes.tied_embedding import add_rows_directly

CPU_KERNELS: list[Pass] = [  # the native backend runs these too
    dense_operands,
    bind_cpu_attention,
    add_rows_directly,
    channels_last,
    chunk_loss,
    unpack_in_products,
    keep_rows_on_threads,
    use_onednn,
]
CUDA_KERNELS: list[Pass] = [widen_norms, dense_operands, bind_cuda_attention]  # and these
_FEWER_LAUNCHES: list[Pass] = [
    fuse_dropout_attention,
    keep_heads_apart,
    bind_batch_norm,
    bind_recurrent,
    functools.partial(chunk_loss, min_classes=MANY_CLASSES),
    bind_jitted,
    place_scalars,
    finite_by_norms,
    join_into_lists,
]
PIPELINES = {
    "cpu": Pipeline("fx CPU", [*CPU_KERNELS, bind_onednn_lstm, raise_early, own_results]),
    "cuda": Pipeline("fx CUDA", [without_repeats, *CUDA_KERNELS, *_FEWER_LAUNCHES, own_results]),
}
_SCRATCH = {LINEAR_CROSS_ENTROPY: chunk_bytes, PACKED_CROSS_ENTROPY: block_bytes, PACKED_PRODUCT: scratch_bytes}


def schedule(graph: Graph, target: Target = PLAIN_CPU) -> Schedule:
    """How the fx backend runs a stored graph on the target."""
    graph = PIPELINES[target.device_type].run(graph, target=target)
    owner = aliasing.owners(graph.nodes)
    hoisted, body = hoist(graph, target)
    blocks, results = plan_writes(graph, body, owner, target), [port.value for port in graph.returned()]
    return Schedule(graph, hoisted, blocks, results, results_in_place(graph, blocks, owner), _SCRATCH)
