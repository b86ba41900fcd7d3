from tiny_graphs import call, graph, tensor

from trainexport.ir.matcher import Matcher

NEG, EXP, MUL = "aten.neg.default", "aten.exp.default", "aten.mul.Tensor"
x, a, b, c = (tensor(name, 3) for name in "xabc")
neg, exp, mul = call("neg", a, self=x), call("exp", b, self=a), call("mul.Tensor", c, self=b, other=2)
match = Matcher(graph([x], [neg, exp, mul], [b, c]))


def test_nodes_come_in_the_graphs_order():
    assert match.nodes(MUL, NEG) == [neg, mul]


def test_a_maker_is_found_only_under_its_own_operator():
    assert (match.made_by("a", EXP, NEG), match.made_by("a", EXP), match.made_by("x", NEG)) == (neg, None, None)
    assert match.operand(exp, "self") == a


def test_sources_chain_through_a_miss():
    assert match.source(match.source(mul, "self", EXP), "self", NEG) == neg
    assert match.source(match.source(mul, "self", NEG), "self", NEG) is None


def test_a_number_or_an_omitted_argument_has_no_source():
    assert (match.source(mul, "other", EXP), match.source(mul, "alpha", EXP)) == (None, None)


def test_readers_must_be_just_those_asked_for():
    assert (match.readers("a", EXP), match.readers("a", EXP, MUL), match.readers("a")) == ([exp], None, None)
    assert match.read_only_by("a", exp) and not match.read_only_by("a", mul)


def test_an_output_has_a_reader_outside_the_graph():
    assert match.readers("b", MUL) is None and not match.read_only_by("b", mul)
