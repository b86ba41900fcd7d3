"""Whether a library may run at size 1.

A stored shape is a formula for the sizes above 1. At size 1, a slice such as ``x[:2]`` may be shorter than that says.
Torch's kernels go by the tensors that they get, but compiled loops go by the formula, and would leave their buffers.
"""

from collections.abc import Mapping

import torch

from trainexport.analysis import costs
from trainexport.artifact.signature import Signature, example_dims
from trainexport.execution import interpreter
from trainexport.ir import sizes
from trainexport.ir.graph import Graph, Node

_META = torch.device("meta")


def _has_stored_shapes(view: Node, at: costs.Sizes) -> bool:
    scope: dict[str, object] = dict(at.dims)
    for value in at.operands(view):
        scope[value.name] = torch.empty(at.shape(value), dtype=getattr(torch, value.dtype), device=_META)
    interpreter.run_node(view, scope, _META)
    return all(list(getattr(scope[value.name], "shape", ())) == at.shape(value) for value in view.values())


def _keeps_its_shapes(graph: Graph, dims: Mapping[str, int]) -> bool:
    """Only views cut a range short, or drop an axis, without a word."""
    at = costs.Sizes(graph, dims)
    known = dims.keys() | {name for name, value in at.values.items() if value.shape is not None}

    def is_sized_by_data(node: Node) -> bool:
        shapes = (size for value in (*at.operands(node), *node.values()) for size in value.dims)
        names = {name for size in shapes if isinstance(size, str) for name in sizes.names(size)}
        return not known >= names.union(node.reads())

    try:
        return all(
            _has_stored_shapes(node, at) for node in graph.nodes if costs.is_view(node) and not is_sized_by_data(node)
        )
    except (ArithmeticError, IndexError, RuntimeError):
        return False


def least_sizes(graph: Graph, signature: Signature) -> dict[str, int]:
    """For each dimension, the least size that a library may be compiled for."""
    example = example_dims(signature)
    ones = {name: 1 for name, dim in signature.dims.items() if dim.min <= 1}
    ones = {name: 1 for name in ones if _keeps_its_shapes(graph, example | {name: 1})}
    if len(ones) > 1 and not _keeps_its_shapes(graph, example | ones):
        ones = {}
    return {name: max(dim.min, 2) for name, dim in signature.dims.items()} | ones
