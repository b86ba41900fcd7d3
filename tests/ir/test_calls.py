"""Checking a node against its operator's row."""

import re

import pytest

from trainexport import ops
from trainexport.ir.calls import check_call, default_of
from trainexport.ir.graph import Node, Ref, Size, Special, Value

X, Y = Ref("x"), Value("y", "float32", ())


def test_nodes_that_fit():
    check_call(Node("aten.add.Tensor", {"self": X, "other": Special("float", "inf")}, (Y,), "forward"))
    check_call(Node("aten.index.Tensor", {"self": X, "indices": (None, X)}, (Y,), "forward"))
    check_call(Node("aten.split.Tensor", {"self": X, "split_size": Size("n // 3")}, (Y, Y, Y), "forward"))
    check_call(Node("aten._local_scalar_dense.default", {"self": X}, (Value("n", "int64"),), "forward"))


@pytest.mark.parametrize(
    ("op", "args", "results", "problem"),
    [
        ("aten.add_.Tensor", {"self": X, "other": X}, (Y,), "'aten.add_.Tensor' is unknown or not allowed"),
        (ops.OWN_COPY, {"tensor": X}, (Y,), "is unknown or not allowed"),
        ("aten.neg.default", {"self": X, "out": X}, (Y,), "has no argument 'out'"),
        ("aten.add.Tensor", {"self": X}, (Y,), "lacks its argument 'other'"),
        (
            "aten.permute.default",
            {"self": X, "dims": (0, X)},
            (Y,),
            "is not a valid List[int]",
        ),
        ("aten.sum.default", {"self": X, "dtype": 4}, (Y,), "is not a valid Optional[ScalarType]"),
        ("aten.max.dim", {"self": X, "dim": 0}, (Y,), "has 2 results, not 1"),
        ("aten.neg.default", {"self": X}, (Value("n", "int64"),), "is of the wrong kind"),
    ],
)
def test_a_node_that_does_not_fit(op, args, results, problem):
    with pytest.raises(ValueError, match=re.escape(problem)):
        check_call(Node(op, args, results, "forward"))


def test_a_default_dtype_is_written_as_in_a_node():
    assert default_of(ops.describe("aten.tril_indices.default").parameters["dtype"]) == Special("dtype", "int64")
