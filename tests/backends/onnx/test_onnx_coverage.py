"""The operator table and the ONNX translations cover each other."""

from test_onnx_edges import EXPORTED, REFUSED

from trainexport import ops
from trainexport.backends.onnx import decompositions, rules
from trainexport.backends.onnx.decompositions.registry import OF_COMPLEX, OF_REALS, look_up
from trainexport.backends.onnx.rules.registry import RULES

# These overloads are left to torch's exporter, though their siblings have rules. Capture on the CPU does not meet them.
RARE = "max.other min.other split.sizes split.default index.Tensor_hacked_twin bmm.dtype mm.dtype".split()


def test_every_row_has_a_rule_a_decomposition_or_a_stated_refusal():
    ways = (rules.find, decompositions.own, decompositions.stock, lambda op: look_up(OF_COMPLEX, op))
    left = [row for row in ops.rows() if not any(find(row.op) for find in ways)]
    unexplained = {row.op.removeprefix("aten.") for row in left if row.name not in REFUSED + EXPORTED}
    assert unexplained - set(RARE) == set()


def test_every_rule_and_refusal_is_for_a_row():
    names = {name for row in ops.rows() for name in (row.name, row.op.partition(".")[2])}
    kernels = {"after", "linear_cross_entropy", "packed_cross_entropy", "unpack_after", "wait"}  # which passes make
    assert {*RULES, *OF_REALS, *OF_COMPLEX, *REFUSED, *EXPORTED} - names == {"dft", *kernels}
