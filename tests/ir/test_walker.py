import pytest
from tiny_graphs import call, graph, tensor

from trainexport.ir import printing
from trainexport.ir.graph import Ref, Size, Special
from trainexport.ir.walker import Walker


class Formulas(Walker):
    """Each value as one expression of the inputs."""

    def dimension(self, name, tensor, axis):
        return f"{tensor}.shape[{axis}]"

    def size(self, size):
        return self.scope[size.expression]

    def constant(self, constant):
        return repr(constant)

    def sequence(self, items):
        return f"[{', '.join(items)}]"

    def call(self, node, arguments):
        text = f"{node.op.split('.')[1]}({', '.join(arguments.values())})"
        return [text] if len(node.results) == 1 else [f"{text}[{n}]" for n in range(len(node.results))]


x, y, z = tensor("x", 2, "n"), tensor("y", "n"), tensor("z", "n")


def test_a_dimension_is_read_where_it_first_appears():
    filled = graph([x, y], [call("full", z, size=(Size("n"),), fill_value=1)], [z, y])
    assert Formulas().walk(filled, ["X", "Y"]) == ["full([X.shape[1]], 1)", "Y"]


def test_a_dimension_may_first_appear_in_a_result():
    hits = tensor("hits", "count", 1, dtype="int64")
    walker = Formulas()
    walker.walk(graph([y], [call("nonzero", hits, self=y)], [hits]), ["Y"])
    assert walker.scope["count"] == "nonzero(Y).shape[0]"


def test_an_unwanted_result_is_passed_over():
    nodes = [call("sort", None, z, self=y), call("cat", tensor("both", "2 * n"), tensors=(Ref("y"), Ref("z")))]
    assert Formulas().walk(graph([y], nodes, [nodes[1].result]), ["Y"]) == ["cat([Y, sort(Y)[1]])"]


def test_a_wrong_number_of_inputs_is_an_error():
    with pytest.raises(ValueError):
        Formulas().walk(graph([x, y], [], [x]), ["X"])


def test_a_listing_shows_types_layers_and_even_an_undefined_value():
    node = call("clamp", z, self=Ref("lost"), min=Special("float", "-inf"), layer="fc\n1")
    lines = printing.listing("step", graph([], [node], [z], state=[y])).splitlines()
    assert lines[3:8] == [
        "    y = state['y']  # float32[n]",
        "    n = y.shape[0]",
        "",
        "    # forward: fc\\n1",
        "    z = aten.clamp.default(lost, min=float('-inf'))  # float32[n]",
    ]
