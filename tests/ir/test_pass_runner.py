import functools
import logging

import pytest
from helpers import records_of
from msgspec.structs import replace
from tiny_graphs import call, graph, operators, tensor

from trainexport import BuildError
from trainexport.ir import edit, pipeline
from trainexport.ir.pipeline import PassError, Pipeline

w, x, a, b = (tensor(name, 3) for name in "wxab")
CHAIN = graph([x], [call("neg", a, self=x), call("exp", b, self=a)], [b], state=[w])


def unchanged(graph):
    return graph


def swap(graph, old, new):
    return edit.rewrite(graph, lambda node: [replace(node, op=node.op.replace(old, new))])


@pytest.fixture
def logged():
    """The records of the passes' logger."""
    with records_of("trainexport.passes") as records:
        yield records


def test_the_tests_verify_every_pass():
    assert pipeline.VERIFY


def test_passes_run_in_order_and_get_the_items_that_they_name():
    def to_sine(graph, old):
        return swap(graph, old, "sin")

    def to_cosine(graph):
        return swap(graph, "sin", "cos")

    assert operators(Pipeline("test", [to_sine, to_cosine]).run(CHAIN, old="exp", device="cpu")) == ["neg", "cos"]


def test_a_failure_names_the_pass_and_keeps_its_cause():
    with pytest.raises(PassError, match=r"The pass swap of the test pipeline failed \(TypeError") as caught:
        Pipeline("test", [unchanged, functools.partial(swap, old=1, new=2)]).run(CHAIN)
    assert isinstance(caught.value.__cause__, TypeError)


def test_a_refusal_reaches_the_user_as_it_is():
    def refuse(graph):
        raise BuildError("Use a smaller batch.")

    with pytest.raises(BuildError, match=r"^Use a smaller batch\.$"):
        Pipeline("test", [refuse]).run(CHAIN)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"nodes": CHAIN.nodes[::-1]}, "reads the undefined value 'a'"),
        ({"nodes": CHAIN.nodes * 2}, "'a' is defined twice"),
        ({"nodes": CHAIN.nodes[:1]}, "the output 'b' is undefined"),
        ({"nodes": (call("sum", tensor("b"), self=x),)}, r"result 'b': float32\[3\] became .*float32\[\]"),
        ({"nodes": (call("exp", b, self=w),), "inputs": CHAIN.inputs[:1]}, "the batch input 'x'.* became"),
        ({"outputs": ()}, "became nothing"),
    ],
)
def test_a_broken_contract_is_laid_to_the_pass_that_broke_it(change, problem):
    def faulty(graph):
        return replace(graph, **change)

    with pytest.raises(PassError, match=f"The pass faulty of the test pipeline.*{problem}"):
        Pipeline("test", [unchanged, faulty, unchanged]).run(CHAIN)


def test_a_pass_may_drop_state_that_nothing_reads():
    assert [port.key for port in Pipeline("test", [edit.prune]).run(CHAIN).inputs] == ["x"]


def test_graphs_are_logged_on_request_only(logged):
    passes = Pipeline("test", [unchanged, functools.partial(swap, old="exp", new="sin")])
    passes.run(CHAIN)
    assert not logged
    logging.getLogger("trainexport.passes").setLevel(logging.DEBUG)
    passes.run(CHAIN)
    start, same, changed = (record.getMessage() for record in logged)
    assert start.startswith("test: at the start\n") and "b = aten.exp.default(a)" in start
    assert same == "test: after unchanged (unchanged)"
    assert changed.startswith("test: after swap\n") and "b = aten.sin.default(a)" in changed
