"""Pass, on the CPU: each thread works on the same rows of a weight in all three products, as it does in the update.

With a small batch, a weight costs more to move than to multiply. The BLAS shares out each product in its own way, so
the weight and its gradient would cross between the cores' caches several times a step. As a batch of products, one
for each block of rows, they stay where they are.
"""

import torch
from msgspec.structs import replace
from torch import Tensor

from trainexport._torch.running import likely_size
from trainexport.backends.fx.passes import products
from trainexport.backends.fx.passes.onednn_products import large_product
from trainexport.execution import operators
from trainexport.ir import edit
from trainexport.ir.graph import Graph, Node

_MIN_ELEMENTS, _MAX_ELEMENTS = 1 << 15, 1 << 19  # between too small to share out and too large for the caches
_MAX_BATCH, _MIN_ROWS, _MAX_BLOCKS = 64, 16, 8


def blocks_of_outputs(left: Tensor, right: Tensor, bias: Tensor | None, blocks: int) -> Tensor:
    """``right`` is the weight, transposed."""
    if likely_size(left.shape[0]) > _MAX_BATCH:
        return large_product(left, right, bias)
    parts = torch.bmm(left.expand(blocks, -1, -1), right.t().unflatten(0, (blocks, -1)).mT)
    return products.with_bias(parts.transpose(0, 1).flatten(1), bias)


def blocks_of_terms(left: Tensor, right: Tensor, bias: Tensor | None, blocks: int) -> Tensor:
    """``right`` is the weight."""
    if likely_size(left.shape[0]) > _MAX_BATCH:
        return large_product(left, right, bias)
    terms = right.shape[0] // blocks
    parts = torch.bmm(left.unflatten(1, (blocks, terms)).transpose(0, 1), right.unflatten(0, (blocks, terms)))
    return products.with_bias(parts.sum(0), bias)


def blocks_of_gradient(left: Tensor, right: Tensor, bias: None, blocks: int) -> Tensor:
    """The result is the weight's gradient."""
    if likely_size(left.shape[1]) > _MAX_BATCH:
        return large_product(left, right)
    return torch.bmm(left.unflatten(0, (blocks, left.shape[0] // blocks)), right.expand(blocks, -1, -1)).flatten(0, 1)


_OUTPUTS, _TERMS = operators.kernel(blocks_of_outputs), operators.kernel(blocks_of_terms)
_GRADIENT = operators.kernel(blocks_of_gradient)


def keep_rows_on_threads(graph: Graph, threads: int) -> Graph:
    """Any thread count gives the right result later. This one gives the speed.

    Every graph with a backward pass gets the same forms, so that ``gradients`` rounds as ``step`` does.
    """
    weights = {
        port.value.name: port.value.dims
        for port in graph.inputs
        if port.role == "state" and len(port.value.dims) == 2
        if _MIN_ELEMENTS <= port.value.size({}) <= _MAX_ELEMENTS
        if (rows := int(port.value.dims[0])) % threads == 0 and rows >= _MIN_ROWS * threads
    }
    if not weights or not 1 < threads <= _MAX_BLOCKS or all(node.phase != "backward" for node in graph.nodes):
        return graph
    producers = graph.producers()

    def form(node: Node) -> str | None:
        source = producers.get(node.ref("mat2"))
        if source and source.op == "aten.t.default" and source.ref("self") in weights:
            return _OUTPUTS
        if node.ref("mat2") in weights:
            return _TERMS
        return _GRADIENT if node.op == "aten.mm.default" and node.result.dims in weights.values() else None

    def rule(node: Node) -> list[Node] | None:
        if (args := products.operands(node)) and (op := form(node)):
            return [replace(node, op=op, args=args | {"blocks": threads})]
        return None

    return edit.rewrite(graph, rule)
