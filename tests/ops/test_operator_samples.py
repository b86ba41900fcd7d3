"""The table of sample calls covers the operator table, and its graphs mean what its calls do."""

import torch

from cases.operators import KINDS, expected_of, graph_of, inputs_of, samples
from cases.operators.table import CALLS
from trainexport.artifact.verifier import check_graph
from trainexport.execution import interpreter, operators
from trainexport.ops import rows


def test_every_allowed_operator_has_a_sample():
    names = {name for sample in samples() for name in (sample.operator, sample.op.removeprefix("aten."))}
    assert {row.name for row in rows("aten")} - names == set()
    assert {call.name for call in CALLS} - names == set()


def test_the_samples_make_a_valid_graph_that_gives_atens_results():
    graph = graph_of(samples())
    check_graph(graph)
    for node in graph.nodes:
        assert operators.runnable_node(node) == node
    for kind in KINDS:
        found = interpreter.run(graph, inputs_of(samples(), kind), torch.device("cpu"))
        for tensor, (sample, expected) in zip(found, expected_of(samples(), kind), strict=True):
            assert tensor.dtype == expected.dtype and tensor.shape == expected.shape, sample.name
            assert torch.isclose(tensor, expected, equal_nan=True).all(), sample.name
