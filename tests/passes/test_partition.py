import pytest
import torch
from tiny_graphs import call, operators, run, tensor

from trainexport.ir.graph import Graph, Input, Output, Size
from trainexport.ir.verifier import check_graph
from trainexport.passes.partition import split

w, x, grown, grad = (tensor(name, "n") for name in ("w", "x", "grown", "grad"))
INPUTS = (Input("state", "w", w), Input("batch", "x", x))
OUTPUTS = (Output("loss", "loss", "loss"), Output("gradient", "w", "grad"))
JOINT = Graph(
    INPUTS,
    (
        call("exp", grown, self=x),
        call("dot", tensor("loss"), self=grown, tensor=w),
        call("mul.Tensor", grad, self=grown, other=w, phase="backward"),
    ),
    OUTPUTS,
)


def saved_by(joint, *inputs, **options):
    """The keys of the saved values. The halves, one after the other, must give what the joint graph gives."""
    forward, backward = split(joint, **options)
    known = {(port.role, port.key): each for port, each in zip(joint.inputs, inputs, strict=True)}
    for half in (forward, backward):
        check_graph(half)
        found = run(half, *(known[port.role, port.key] for port in half.inputs))
        known |= {(port.role, port.key): each for port, each in zip(half.outputs, found, strict=True)}
    torch.testing.assert_close([known[port.role, port.key] for port in joint.outputs], run(joint, *inputs))
    return [port.key for port in forward.outputs if port.role == "saved"]


@pytest.mark.parametrize(
    ("options", "saved"), [({}, ["grown"]), ({"recompute": ["grown"]}, ["x"]), ({"keep_state": False}, ["w", "grown"])]
)
def test_the_forward_half_saves_what_the_backward_half_reads(options, saved):
    assert saved_by(JOINT, torch.randn(3), torch.randn(3), **options) == saved


def test_each_half_has_its_own_nodes():
    assert [operators(half) for half in split(JOINT)] == [["exp", "dot"], ["mul"]]


def test_state_that_the_forward_half_changes_is_saved():
    joint = Graph(INPUTS, JOINT.nodes, (*OUTPUTS, Output("pending", "w", "grown")))
    assert saved_by(joint, torch.randn(3), torch.randn(3)) == ["w", "grown"]


def test_a_dimension_that_no_saved_tensor_shows_gets_an_empty_one():
    ones = call("full", grad, size=(Size("n"),), fill_value=1.0, phase="backward")
    joint = Graph(INPUTS, (*JOINT.nodes[:2], ones), OUTPUTS)
    assert saved_by(joint, torch.randn(3), torch.randn(3)) == ["n_size"]
