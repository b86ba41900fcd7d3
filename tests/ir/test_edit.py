import pytest
from msgspec.structs import replace
from tiny_graphs import call, graph, operators, tensor

from trainexport.ir import edit
from trainexport.ir.graph import Graph, Input, Node, Output, Ref, Size, Value
from trainexport.ir.verifier import check_graph

w, x, a, b, c = (tensor(name, "n") for name in "wxabc")
CHAIN = graph([x], [call("neg", a, self=x), call("exp", b, self=w), call("sin", c, self=a)], [c], state=[w])
hits, zeros = tensor("hits", "count", 1, dtype="int64"), tensor("zeros", "count + 1")
SIZED_BY_DATA = graph(
    [x], [call("nonzero", hits, self=x), call("full", zeros, size=(Size("count + 1"),), fill_value=0)], [zeros]
)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("fc.weight", "fc_weight"),
        ("0.bias", "layer0_bias"),
        ("x", "x_1"),
        ("if", "if_1"),
        ("max", "max_1"),
        ("?", "value"),
    ],
)
def test_a_name_is_a_free_identifier(text, name):
    assert edit.Namer(["x"])(text) == name


def test_a_name_is_given_once():
    namer = edit.Namer(["a_1"])
    assert [namer("a"), namer("a"), namer("a_2")] == ["a", "a_2", "a_2_1"]


def test_names_include_dimensions():
    assert edit.names_in(SIZED_BY_DATA) == {"x", "n", "hits", "count", "zeros"}
    assert edit.definitions(SIZED_BY_DATA) == [["hits", "count"], ["zeros"]]


def test_redirect_reaches_into_lists_and_leaves_strings_alone():
    node = call("cat", c, tensors=(Ref("a"), Ref("b")), mode="a")
    assert edit.redirect(node, {"a": "x"}).args == {"tensors": (Ref("x"), Ref("b")), "mode": "a"}


def test_rename_reaches_shapes_sizes_and_outputs():
    renamed = edit.rename(SIZED_BY_DATA, {"count": "found", "zeros": "y"})
    check_graph(renamed)
    assert renamed.nodes[1] == call("full", tensor("y", "found + 1"), size=(Size("found + 1"),), fill_value=0)
    assert renamed.outputs == (Output("output", "zeros", "y"),)


def test_rename_keeps_a_number_apart_from_a_scalar_tensor():
    scalar = tensor("scalar")
    before = graph([scalar], [call("_local_scalar_dense", Value("number", "float64"), self=scalar)], [scalar])
    assert edit.rename(before, {}) == before


def test_prune_drops_unread_nodes_and_state_but_no_argument():
    pruned = edit.prune(replace(CHAIN, inputs=(*CHAIN.inputs, Input("batch", "unread", tensor("unread")))))
    assert operators(pruned) == ["neg", "sin"]
    assert [port.key for port in pruned.inputs] == ["x", "unread"]


def test_prune_keeps_an_effect_and_the_source_of_a_dimension():
    effect = Node("kernel.check", {"flag": Ref("b")}, (), "forward")
    assert operators(edit.prune(replace(CHAIN, nodes=(*CHAIN.nodes, effect)))) == ["neg", "exp", "sin", "check"]
    assert edit.prune(SIZED_BY_DATA) == SIZED_BY_DATA


def test_dependents_follow_values_and_dimensions():
    assert edit.dependents(CHAIN, ["x"]) == {"x", "a", "c"}
    assert edit.dependents(SIZED_BY_DATA, ["x"]) == {"x", "hits", "count", "zeros"}


def test_a_node_is_a_user_once_for_each_read():
    square = call("mul.Tensor", a, self=x, other=x)
    assert edit.users(graph([x], [square], [a]))["x"] == [square, square]


def test_a_rule_may_name_an_earlier_value_in_a_nodes_place():
    after = edit.rewrite(CHAIN, lambda node: node.ref("self") if node.op != "aten.exp.default" else None)
    assert (after.nodes, after.outputs) == ((), (Output("output", "c", "x"),))


def test_splice_replaces_nodes_and_prunes():
    assert operators(edit.splice(CHAIN, [(CHAIN.nodes[2], [call("cos", c, self=b)])])) == ["exp", "cos"]
    assert edit.splice(CHAIN, []) is CHAIN


def test_compose_joins_by_role_and_key_and_keeps_names_apart():
    first = Graph(CHAIN.inputs, CHAIN.nodes, (Output("gradient", "w", "c"), Output("loss", "loss", "b")))
    weight, grad = tensor("weight", "n"), tensor("x", "n")
    second = Graph(
        (Input("state", "w", weight), Input("gradient", "w", grad)),
        (call("sub.Tensor", a, self=weight, other=grad),),
        (Output("state", "w", "a"),),
    )
    joined = edit.compose(first, second)
    check_graph(joined)
    assert joined.inputs == first.inputs
    assert joined.nodes[-1] == call("sub.Tensor", tensor("a_1", "n"), self=w, other=c)
    assert joined.outputs == (Output("loss", "loss", "b"), Output("state", "w", "a_1"))
