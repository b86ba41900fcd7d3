"""Which nodes get contiguous operands."""

import pytest

from trainexport.ir.graph import Graph, Input, Node, Output, Ref, Value
from trainexport.passes.dense_operands import dense_operands


@pytest.mark.parametrize(
    ("op", "options", "is_copied"),
    [
        ("aten._pdist_forward.default", {}, True),
        ("aten.neg.default", {}, False),
        ("aten.upsample_nearest2d.default", {"scales_h": 1.5}, True),
        ("aten.upsample_nearest2d.default", {"scales_h": 2.0}, False),
    ],
)
def test_an_operand_is_made_contiguous_where_the_kernel_assumes_it(op, options, is_copied):
    node = Node(op, {"self": Ref("x"), **options}, (Value("y", "float32", (2, 2)),), "forward")
    graph = Graph((Input("batch", "x", Value("x", "float32", (2, 2))),), (node,), (Output("output", "y", "y"),))
    found = dense_operands(graph)
    if is_copied:
        copy, last = found.nodes
        assert (copy.op, copy.ref("self"), last.ref("self")) == ("aten.contiguous.default", "x", copy.result.name)
    else:
        assert found == graph
