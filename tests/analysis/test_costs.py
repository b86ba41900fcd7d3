"""Counting operations by each operator's cost class."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from cases.operators import graph_of, samples
from trainexport import ops
from trainexport.analysis.costs import Sizes
from trainexport.execution import interpreter
from trainexport.ir.graph import Graph, Input, Node, Ref, Value


def counted(op, result, **shapes):
    """The operations and the bytes of one node."""
    inputs = tuple(Input("batch", name, Value(name, "float32", shape)) for name, shape in shapes.items())
    node = Node(op, {name: Ref(name) for name in shapes}, (Value("y", "float32", result),), "forward")
    at = Sizes(Graph(inputs, (node,), ()), {"n": 10})
    return at.flops(node), at.traffic(node)


@pytest.mark.parametrize(
    ("op", "result", "shapes", "expected"),
    [
        ("aten.t.default", (3, "n"), {"self": ("n", 3)}, (0, 0)),
        ("aten.sum.default", (), {"self": ("n", 3)}, (30, 124)),
        ("aten.embedding.default", ("n", 2), {"weight": (100, 2), "indices": ("n",)}, (20, 920)),
        ("aten.addmv.default", ("n",), {"self": (1,), "mat": ("n", 3), "vec": (3,)}, (60, 176)),
        ("not an operator", (5,), {"self": (5,)}, (5, 40)),
    ],
)
def test_a_count(op, result, shapes, expected):
    assert counted(op, result, **shapes) == expected


def test_products_are_counted_as_torch_counts_them():
    compared = set()
    for sample in samples():
        if sample.dtype == torch.float32 and ops.describe(sample.op).cost == "product":
            graph = graph_of([sample])
            with FlopCounterMode(display=False) as counter:
                interpreter.run(graph, sample.inputs("ordinary"), torch.device("cpu"))
            if counter.get_total_flops():
                assert Sizes(graph, {}).flops(graph.nodes[0]) == counter.get_total_flops(), sample.name
                compared.add(sample.operator)
    assert compared >= {"mm", "bmm", "addmm", "baddbmm"}
