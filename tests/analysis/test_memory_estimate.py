"""The estimate follows a schedule: what it frees, what it views and what it writes over."""

from trainexport.analysis import memory
from trainexport.analysis.schedule import Block, Schedule, sink
from trainexport.ir.graph import Graph, Input, Node, Ref, Value


def node(op, result, operand, phase="forward"):
    return Node(f"aten.{op}.default", {"self": Ref(operand)}, (Value(result, "uint8", ("batch",)),), phase)


NODES = [node("exp", "a", "x"), node("t", "b", "a"), node("relu", "c", "b"), node("sin", "d", "c")]


def timeline(in_place=(), scratch=None, writes=()):
    graph = Graph((Input("batch", "x", Value("x", "uint8", ("batch",))),), tuple(NODES), ())
    blocks = [Block(None, NODES[:2], list(writes)), Block(None, NODES[2:])]
    return memory.timeline(Schedule(graph, [], blocks, ["d"], set(in_place), scratch or {}), {"batch": 10})


def test_a_view_takes_no_memory_and_keeps_its_base():
    assert timeline() == [10, 10, 20, 20]


def test_a_result_in_place_takes_no_memory():
    assert timeline(in_place=["c"]) == [10, 10, 10, 20]


def test_scratch_memory_counts_only_while_its_kernel_runs():
    assert timeline(scratch={"aten.relu.default": lambda node, at: 5}) == [10, 10, 25, 20]


def test_a_write_holds_its_operand_to_the_end():
    assert timeline(writes=[Node("kernel.write", {"source": Ref("a")}, (), "update")]) == [10, 10, 10, 20, 30]


def test_update_work_for_one_flag_alone_goes_under_that_flag():
    shared, own = node("exp", "shared", "x", "update"), node("sin", "own", "shared", "update")
    writes = [Block("first", [node("neg", "a", "own")]), Block("second", [node("neg", "b", "shared")])]
    assert sink([shared, own], set(), writes) == [Block(None, [shared]), Block("first", [own]), Block("second", [])]
