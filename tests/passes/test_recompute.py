"""What the backward pass computes again follows from each operator's cost in the table."""

import pytest

from trainexport.ir.graph import Graph, Input, Node, Output, Ref, Value
from trainexport.passes.recompute import cheapest_to_recompute


@pytest.mark.parametrize(
    ("op", "is_cheap"),
    [
        ("aten.tanh.default", True),
        ("aten.lgamma.default", True),
        ("aten.cummax.default", True),
        ("aten.mm.default", False),
        ("aten.mv.default", False),
        ("aten.cholesky_solve.default", False),
    ],
)
def test_a_value_made_from_state_is_computed_again_if_that_is_cheap(op, is_cheap):
    weight, made, gradient = (Value(name, "float32", (8, 8)) for name in ("weight", "made", "gradient"))
    nodes = (
        Node(op, {"self": Ref("weight")}, (made,), "forward"),
        Node("aten.neg.default", {"self": Ref("made")}, (gradient,), "backward"),
    )
    joint = Graph((Input("state", "weight", weight),), nodes, (Output("gradient", "weight", "gradient"),))
    assert ("made" in cheapest_to_recompute(joint)) == is_cheap
