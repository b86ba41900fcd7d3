"""Pass, on AMD processors: large matrix products go to oneDNN, as MKL keeps its best kernels for Intel's."""

import functools
import math
from pathlib import Path

import torch
from msgspec.structs import replace
from torch import Tensor

from trainexport._torch import running
from trainexport.backends.fx.passes import products
from trainexport.execution import operators
from trainexport.ir import edit
from trainexport.ir.graph import Graph, Node

MIN_WORK = 1 << 26  # multiplications. Below that, preparing the call costs what it gains
MIN_MATRIX = 1 << 17  # elements of a matrix of fixed size, without which a product is not even considered
_MAX_COPIED = 1 << 22  # elements: oneDNN needs a copy of a transposed left operand


@functools.cache
def onednn_is_faster() -> bool:
    try:
        amd = "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    except OSError:
        return False
    return amd and torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _suits(left: Tensor, right: Tensor) -> bool:
    rows, terms, columns = map(running.likely_size, (*left.shape, right.shape[1]))
    return (
        rows * terms * columns >= MIN_WORK
        and onednn_is_faster()
        and bool(torch.backends.mkldnn.enabled)
        and left.is_cpu
        and left.dtype is torch.float32
        and (rows * terms <= _MAX_COPIED or left.is_contiguous())
        and (right.is_contiguous() or right.t().is_contiguous())
    )


def large_product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    product = running.onednn_product(left, right) if _suits(left, right) else left @ right
    return products.with_bias(product, bias)


_LARGE_PRODUCT = operators.kernel(large_product)


def use_onednn(graph: Graph) -> Graph:
    values = graph.values()

    def rule(node: Node) -> list[Node] | None:
        if not (args := products.operands(node)):
            return None
        shapes = (values[node.ref("mat1" if args["bias"] else "self")].dims, values[node.ref("mat2")].dims)
        fixed = [
            math.prod(map(int, dims)) for dims in (*shapes, node.result.dims) if all(isinstance(n, int) for n in dims)
        ]
        return [replace(node, op=_LARGE_PRODUCT, args=args)] if max(fixed, default=0) >= MIN_MATRIX else None

    return edit.rewrite(graph, rule) if onednn_is_faster() else graph
