from tiny_graphs import call, graph, operators, tensor

from trainexport.ir.builder import Builder

x, a, b = (tensor(name, "n") for name in "xab")
CHAIN = graph([x], [call("neg", a, self=x), call("exp", b, self=a, phase="backward", layer="fc")], [b])


def test_a_fresh_value_avoids_values_and_dimensions():
    build = Builder(CHAIN)
    assert [build.fresh(like).name for like in (a, a, tensor("n"), tensor("new"))] == ["a_1", "a_2", "n_1", "new"]
    assert build.values["a_2"].type == a.type


def test_new_nodes_come_before_the_replacement_and_take_its_place_in_the_model():
    build = Builder(CHAIN)

    def rule(node):
        if node.op != "aten.exp.default":
            return None
        less_one = build.value("aten.expm1.default", {"self": build.operand("self")}, node.result)
        return [build.instead("aten.add.Tensor", {"self": less_one, "other": 1})]

    less_one = tensor("b_1", "n")
    assert build.rewrite(rule).nodes == (
        CHAIN.nodes[0],
        call("expm1", less_one, self=a, phase="backward", layer="fc"),
        call("add.Tensor", b, self=less_one, other=1, phase="backward", layer="fc"),
    )


def test_a_rule_that_declines_leaves_nothing_behind():
    build = Builder(CHAIN)

    def rule(node):
        build.add("kernel.check", {"flag": x})  # without results, so pruning would keep it

    assert operators(build.rewrite(rule)) == ["neg", "exp"]


def test_a_node_may_have_several_results():
    build = Builder(CHAIN)
    build.at = CHAIN.nodes[0]
    node = build.add("aten.sort.default", {"self": x}, x, tensor("order", "n", dtype="int64"))
    assert node.results == (tensor("x_1", "n"), tensor("order", "n", dtype="int64"))
    assert build.nodes == [node]
