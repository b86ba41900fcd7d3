"""The steps from a lowered graph to its schedule, and the code that is generated from that."""

import pytest
import torch
from helpers import python
from pass_models import Net, traced_graph
from torch import nn

from trainexport import ops
from trainexport.artifact.reader import Artifact
from trainexport.backends.fx.lowering import lower
from trainexport.backends.fx.passes.fused_update import FUSED_ADAM
from trainexport.backends.fx.passes.hoisting import hoist, own_results
from trainexport.backends.fx.passes.host_scalars import TO_HOST, state_for_host
from trainexport.backends.fx.passes.writes import ASSIGN
from trainexport.backends.fx.pipeline import schedule
from trainexport.backends.fx.target import Target
from trainexport.execution import interpreter
from trainexport.ir import edit
from trainexport.ir.graph import Graph, Input, Node, Output, Ref, Value

CPU = torch.device("cpu")


def square(name):
    return Value(name, "float32", (2, 2))


def node(op, result, **args):
    return Node(op, args, (square(result),), "forward")


def test_only_dead_operands_are_written_over():
    def function(x, y, fc):
        hidden = fc(x)
        view = hidden.t()
        return ((hidden + y).relu() + x.sigmoid() + (hidden * 2).tanh()).sum() + (view * view).sum()

    model, x, y = Net(function, fc=nn.Linear(4, 4)), torch.randn(6, 4), torch.randn(6, 4)
    graph, known = traced_graph(model, x, y), model.state_dict() | {"x": x, "y": y}
    planned = schedule(graph)
    found = {(ops.describe(each.op).name, planned.overwrites(each)) for each in planned.nodes()}
    assert {("relu", True), ("tanh", True), ("add", True), ("add", False), ("sigmoid", False)} <= found
    expected = interpreter.run(graph, [known[port.key].clone() for port in graph.inputs], CPU)
    results = lower(graph, known, CPU)(*(known[port.key] for port in graph.arguments()))
    torch.testing.assert_close(list(results), expected)


@pytest.mark.parametrize(("strided", "expected"), [((), ["ones", "flipped", "same"]), (("w",), ["ones", "flipped"])])
def test_constants_and_views_of_state_are_hoisted_but_no_copy_is(strided, expected):
    nodes = (
        node("aten.full.default", "ones", size=(2, 2), fill_value=1.0),
        node("aten.t.default", "flipped", self=Ref("w")),
        node("aten.reshape.default", "same", self=Ref("w"), shape=(2, 2)),
        node("aten.contiguous.default", "copy", self=Ref("flipped")),
        node("aten.add.Tensor", "total", self=Ref("w"), other=Ref("ones")),
    )
    graph = Graph((Input("state", "w", square("w")),), nodes, ())
    hoisted, others = hoist(graph, Target(strided_state=frozenset(strided)))
    assert [each.result.name for each in hoisted] == expected
    assert len(hoisted) + len(others) == len(nodes)


def test_a_constant_result_is_the_callers_own():
    ones = node("aten.full.default", "ones", size=(2, 2), fill_value=1.0)
    graph = Graph((), (ones,), (Output("output", "ones", "ones"),))
    assert own_results(graph).nodes[-1].op == ops.OWN_COPY
    run = lower(graph, {}, CPU)
    run()[0].zero_()
    assert run()[0].eq(1).all()


@pytest.mark.parametrize("flag", [False, True])
def test_two_tensors_swap_if_the_flag_is_true(flag):
    state = [Input("state", name, square(name)) for name in "ab"]
    commits = [
        node("trainexport.commit", f"new_{old}", when=Ref("flag"), new=Ref(new), old=Ref(old))
        for old, new in ("ab", "ba")
    ]
    outputs = tuple(Output("state", name, f"new_{name}") for name in "ab")
    graph = Graph((*state, Input("batch", "flag", Value("flag", "bool", ()))), tuple(commits), outputs)
    tensors = {"a": torch.zeros(2, 2), "b": torch.ones(2, 2)}
    lower(graph, tensors, CPU)(torch.tensor(flag))
    assert (tensors["a"].mean(), tensors["b"].mean()) == ((1, 0) if flag else (0, 1))


def test_all_parameters_share_one_fused_update(workload):
    model, _, path = workload("tiny")
    planned = schedule(Artifact(path).graph("step"))
    writes = [write for block in planned.blocks for write in block.writes]
    (update,) = (write for write in writes if write.op != ASSIGN)
    assert update.op == FUSED_ADAM and len(update.args["param"]) == len(list(model.parameters()))
    assert not planned.blocks[0].writes
    assert not {"trainexport.adam", "trainexport.commit"} & {each.op for each in planned.nodes()}


def test_a_gpu_sends_only_its_guards_to_the_host_which_decides_on_each_write(small):
    artifact = Artifact(small)
    planned = schedule(artifact.graph("step"), Target("cuda", host_state=state_for_host(artifact.manifest)))
    (fetch,) = (each for each in planned.nodes() if each.op == TO_HOST)
    assert {(value.dtype, value.dims) for value in fetch.values()} == {("bool", ()), ("int64", ())}
    flags = {block.when for block in planned.blocks if block.when}
    assert len(flags) == 2 and flags <= edit.dependents(planned.graph, [each.name for each in fetch.values()])


def test_a_schedule_needs_no_torch():
    python("import sys, trainexport.backends.fx.pipeline; assert 'torch' not in sys.modules")
