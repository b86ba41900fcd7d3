"""Calling an operator when the installed torch declares it otherwise than its row does."""

import pytest
import torch

from trainexport import ops
from trainexport.execution import interpreter, operators
from trainexport.ir.graph import Node, Ref, Value
from trainexport.ops.row import parse_row

ADD = "aten.add.Tensor"
RESULT = (Value("y", "float32", ()),)


def add_of_another_release(declared, function=None):
    return operators.Callee(function, ops.describe(ADD), parse_row(f"1 elements {ADD}({declared}) -> Tensor"))


def test_renamed_arguments_go_to_torch_under_its_names_and_are_stored_under_the_rows():
    callee = add_of_another_release("input: Tensor, other: Tensor, *, scale: number = 1")
    assert callee.split({"self": "x", "other": "y", "alpha": 2}) == (["x", "y"], {"scale": 2})
    assert callee.as_stored({"input": "x", "other": "y", "scale": 2}) == {"self": "x", "other": "y", "alpha": 2}


def test_a_default_that_torch_changed_is_written_out_both_ways(monkeypatch):
    callee = add_of_another_release(
        "self: Tensor, other: Tensor, *, alpha: number = 5", lambda x, y, *, alpha=5: x + alpha * y
    )
    assert callee.as_stored({"self": "x", "other": "y"}) == {"self": "x", "other": "y", "alpha": 5}
    monkeypatch.setattr(operators, "resolve", lambda op: callee)
    scope = {"x": torch.tensor(1.0)}
    node = operators.runnable_node(Node(ADD, {"self": Ref("x"), "other": 2}, RESULT, "forward"))
    interpreter.run_node(node, scope, torch.device("cpu"))
    assert scope["y"] == 3


def test_a_name_that_another_release_stored_becomes_the_rows():
    args = {"grad_output": Ref("g"), "self": Ref("x"), "p": 2.0, "pdist": Ref("d")}
    node = operators.runnable_node(Node("aten._pdist_backward.default", args, RESULT, "backward"))
    assert list(node.args) == ["grad", "self", "p", "pdist"]


def test_an_operator_that_the_installed_torch_lacks_is_refused(monkeypatch):
    monkeypatch.setitem(ops.table._LINES, "aten.new.default", "1 elements aten.new.default(self: Tensor) -> Tensor")
    with pytest.raises(ValueError, match=r"'aten\.new\.default' is unknown to torch"):
        operators.runnable_node(Node("aten.new.default", {"self": Ref("x")}, RESULT, "forward"))


def test_a_kernel_is_found_by_its_declaration_and_takes_its_arguments_by_name():
    op = ops.declare_kernel("twice_for_this_test")
    operators.implements(op)(lambda tensor: 2 * tensor)
    scope = {"x": torch.tensor(4.0)}
    interpreter.run_node(Node(op, {"tensor": Ref("x")}, RESULT, "forward"), scope, torch.device("cpu"))
    assert scope["y"] == 8
