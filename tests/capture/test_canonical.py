"""Each operation that a trace may spell in several ways gets one spelling."""

import pytest

from trainexport.capture.canonical import canonicalise, handles
from trainexport.ir.graph import Graph, Input, Node, Output, Ref, Size, Special, Value

X = Value("x", "float32", ("batch", 3))


def respelt(*calls):
    """The canonical graph of a chain of (operator, further arguments, dtype, shape), each taking the last result."""
    nodes, last = [], X
    for number, (op, args, dtype, shape) in enumerate(calls):
        result = Value(f"v{number}", dtype, shape)
        nodes.append(Node(f"aten.{op}", {"self": Ref(last.name), **args}, (result,), "forward", "layer"))
        last = result
    return canonicalise(Graph((Input("batch", "x", X),), tuple(nodes), (Output("output", "y", last.name),)))


@pytest.mark.parametrize(
    "calls",
    [
        [("clone.default", {}, *X.type)],
        [("slice.Tensor", {"dim": 1, "start": 0, "end": 2**63 - 1}, *X.type)],
        [("_to_copy.default", {}, *X.type)],
        [("t.default", {}, "float32", (3, "batch")), ("t.default", {}, *X.type)],
        [("view.default", {}, "float32", ("3 * batch",)), ("_unsafe_view.default", {}, *X.type)],
    ],
)
def test_what_changes_nothing_goes(calls):
    graph = respelt(*calls)
    assert graph.nodes == () and graph.outputs[0].value == "x"


def test_a_slice_with_a_step_stays():
    assert len(respelt(("slice.Tensor", {"dim": 1, "step": 2}, "float32", ("batch", 2))).nodes) == 1


def test_a_fill_states_its_size_and_dtype():
    (node,) = respelt(("ones_like.default", {}, *X.type)).nodes
    assert node.op == "aten.full.default"
    assert node.args == {"size": (Size("batch"), 3), "fill_value": 1, "dtype": Special("dtype", "float32")}


def test_a_copy_is_a_cast_and_then_a_broadcast():
    cast, broadcast = respelt(("copy.default", {"src": Ref("x")}, "float64", (2, "batch", 3))).nodes
    assert (cast.op, cast.result.type, cast.layer) == ("aten._to_copy.default", ("float64", X.shape), "layer")
    assert (broadcast.op, broadcast.ref("self")) == ("aten.expand.default", cast.result.name)


def test_it_says_which_operators_it_respells():
    assert handles("aten._unsafe_view.default") and handles("aten._neg_view.default")
    assert not handles("aten.addmm.default")
