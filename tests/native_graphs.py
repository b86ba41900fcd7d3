"""Compiling a stored graph by the native path, without an artifact around it."""

import torch
from msgspec.structs import replace

from cases.operators import NO_SIGNATURE
from trainexport._torch import running
from trainexport.backends.native import compiler
from trainexport.ir.graph import Graph, Node, Ref


def compiled(graph, folder, signature=NO_SIGNATURE):
    """A function of the graph's inputs, and the conditions on sizes under which it holds."""
    path = folder / "graph.pt2"
    with torch._inductor.config.patch({"aot_inductor.compile_wrapper_opt_level": "O0"}):  # the calls, not the loops
        conditions = compiler.compile_graph(graph, signature, torch.device("cpu"), (), path)
    return running.load_native(str(path), -1).boxed_run, conditions


def second_axis_last(tensor):
    return tensor.movedim(1, -1).contiguous() if tensor.dim() > 2 else tensor.t().contiguous()


def with_second_axes_innermost(graph):
    """The graph on inputs that went through `second_axis_last`: its operators get channels-last or transposed views."""
    inputs, views = [], []
    for port in graph.inputs:
        value, rank = port.value, len(port.value.shape)
        if rank >= 2:
            order = (0, *range(2, rank), 1) if rank > 2 else (1, 0)
            stored = replace(value, name=f"{value.name}_stored", shape=tuple(value.shape[axis] for axis in order))
            args = {"self": Ref(stored.name), "dims": tuple(map(order.index, range(rank)))}
            views.append(Node("aten.permute.default", args, (value,), "forward"))
            port = replace(port, value=stored)
        inputs.append(port)
    return Graph(tuple(inputs), (*views, *graph.nodes), graph.outputs)
