"""From a stored graph to the graph that is traced for Inductor."""

import torch

from trainexport.analysis.aliasing import own_outputs
from trainexport.backends.fx.lowering import target_of
from trainexport.backends.fx.pipeline import CPU_KERNELS, CUDA_KERNELS
from trainexport.backends.native.passes.aten_calls import aten_calls
from trainexport.backends.native.passes.compiler_forms import compiler_forms
from trainexport.backends.native.passes.python_calls import python_calls
from trainexport.backends.native.passes.short_attention import keep_short_attention
from trainexport.backends.native.passes.tiled_pooling import pool_by_tiles
from trainexport.ir.graph import Graph
from trainexport.ir.pipeline import Pass, Pipeline
from trainexport.passes.ordering import recompute_late, unpack_late

_CPU_FORMS: list[Pass] = [keep_short_attention, *CPU_KERNELS, pool_by_tiles, compiler_forms]
_LAST: list[Pass] = [recompute_late, unpack_late, own_outputs, python_calls, aten_calls]
PIPELINES = {
    "cpu": Pipeline("native CPU", [*_CPU_FORMS, *_LAST]),
    "cuda": Pipeline("native CUDA", [*CUDA_KERNELS, *_LAST]),
}


def for_compiler(graph: Graph, device: torch.device) -> Graph:
    """The graph after the device's pipeline. It is still functional."""
    return PIPELINES[device.type].run(graph, target=target_of(device, {}), device=device)
