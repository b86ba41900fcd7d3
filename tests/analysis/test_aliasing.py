"""Which values share memory, and the copies that keep results apart."""

from trainexport import ops
from trainexport.analysis import aliasing
from trainexport.ir.graph import Graph, Input, Node, Output, Ref, Value


def node(op, name, **operands):
    return Node(op, {key: Ref(each) for key, each in operands.items()}, (Value(name, "float32", (2, 2)),), "forward")


NODES = (
    node("aten.t.default", "turned", self="x"),
    node("aten.t.default", "back", self="turned"),
    node("aten.neg.default", "negated", self="back"),
    node("aten.neg.default", "other", self="x"),
    node("aten.expand.default", "spread", self="other"),
)


def test_a_view_of_a_view_belongs_to_the_first_base():
    assert aliasing.owners(NODES) == {"turned": "x", "back": "x", "spread": "other"}


def test_a_kernel_is_a_view_of_the_argument_that_it_declares():
    op = ops.declare_kernel("second_for_this_test", view_of="second")
    assert aliasing.viewed(node(op, "y", first="a", second="b")) == "b"


def test_results_that_share_or_overlap_are_copied():
    outputs = tuple(Output("output", str(n), name) for n, name in enumerate(("back", "negated", "negated", "spread")))
    graph = aliasing.own_outputs(Graph((Input("batch", "x", Value("x", "float32", (2, 2))),), NODES, outputs))
    copied = [graph.producers()[port.value].op == ops.OWN_COPY for port in graph.outputs]
    assert copied == [True, False, True, True]
