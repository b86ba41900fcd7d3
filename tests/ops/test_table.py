"""The operator table is complete, and its signatures are torch's. test_traits.py runs the operators."""

import ast
import hashlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from trainexport import ops
from trainexport.capture import canonical
from trainexport.capture.mends import decompositions
from trainexport.execution import custom_ops
from trainexport.execution.operators import installed_row, resolve
from trainexport.ops.definitions import DEFINITIONS
from trainexport.ops.row import parse_row
from trainexport.passes.guards.indices import INDEX_RULES
from trainexport.passes.guards.rules import RULES

PACKAGE = Path(ops.__file__).parents[1]
# From torch 2.14 on, these call their first argument grad_output.
RENAMED = ("aten._cdist_backward.default", "aten._pdist_backward.default")


def signature(row):
    """As the table writes it."""
    arguments = []
    for name, parameter in row.parameters.items():
        if parameter.keyword_only and "*" not in arguments:
            arguments.append("*")
        default = "" if parameter.required else f" = {parameter.default!r}".replace("'", '"')
        arguments.append(f"{name}: {parameter.kind}{default}")
    return f"{row.op}({', '.join(arguments)}) -> {', '.join(row.results)}"


def overloads(name):
    packet = getattr(torch.ops.aten, name)
    return [getattr(packet, overload) for overload in packet.overloads()]


def reaches_a_trace(overload):
    """A trace holds no operator that writes, that only TorchScript has, or that torch writes in others."""
    if overload._schema.is_mutable or not torch._C._dispatch_has_kernel(overload.name()):
        return False
    return not overload.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def test_each_row_agrees_with_torchs_schema():
    for row in ops.rows():
        function = getattr(custom_ops.ops, row.name).default if row.op in DEFINITIONS else resolve(row.op).function
        installed = installed_row(row.op, function._schema)
        expected = signature(installed)
        if row.op in RENAMED:
            expected = expected.replace("(grad_output:", "(grad:")
        assert signature(row) == expected, f"torch declares {expected}"
        assert (row.view_of, row.factory) == (installed.view_of, installed.factory), row.op
        assert not function._schema.is_mutable and torch.Tag.nondeterministic_seeded not in function.tags, row.op


def test_no_operator_has_two_rows():
    lines = (PACKAGE / "ops/table.txt").read_text().splitlines()
    assert [parse_row(line) for line in lines if line and not line.startswith("#")] == ops.rows()


def test_the_rows_of_format_1_never_change():
    """Loaders that are already installed know these signatures and no others. A new row takes a later version."""
    text = "\n".join(sorted(signature(row) for row in ops.rows() if row.since == 1))
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == "578ce7ba5c8b00bb"


def test_our_own_rows_are_the_definitions():
    assert {row.op for row in ops.rows("trainexport")} == DEFINITIONS.keys()


def test_every_overload_that_a_trace_can_hold_has_a_row():
    traced = [each for name in {row.name for row in ops.rows("aten")} for each in overloads(name)]
    missing = [str(each) for each in traced if reaches_a_trace(each) and not ops.is_storable(str(each))]
    assert [op for op in missing if not canonical.handles(op)] == []


def test_every_core_operator_of_torch_is_stored_or_rewritten():
    """torch's decompositions end in these, so capture meets them."""
    names = {name[6:].partition(".")[0] for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")}
    core = [each for name in names for each in overloads(name) if torch.Tag.core in each.tags and reaches_a_trace(each)]
    left = [each for each in core if each not in decompositions.table() and not canonical.handles(str(each))]
    left = [str(each) for each in left if torch.Tag.nondeterministic_seeded not in each.tags]  # these become hashes
    assert {op.split(".")[1] for op in left if not ops.is_storable(op)} <= {"_embedding_bag"}  # see mends/functions.py


@pytest.mark.parametrize("package", ["capture", "passes", "recipe", "analysis"])
def test_every_operator_that_the_code_names_has_a_row(package):
    """This finds a node that a pass makes but no artifact can hold, and a misspelt name that would never match."""
    trees = [ast.parse(path.read_text()) for path in (PACKAGE / package).rglob("*.py")]
    texts = {node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    named = [text for text in texts if isinstance(text, str) and re.fullmatch(r"aten\.\w+\.\w+", text)]
    assert [op for op in named if not ops.is_storable(op) and not canonical.handles(op)] == []


def test_rows_and_guard_rules_name_each_other():
    assert {rule for row in ops.rows() for rule in row.indices.values()} == INDEX_RULES.keys()
    assert {rule for row in ops.rows() for rule in row.guards} == RULES.keys()


def test_a_tensor_that_is_named_like_an_index_is_guarded():
    for row in ops.rows():
        tensors = [name for name, parameter in row.parameters.items() if "Tensor" in parameter.kind]
        suspects = {name for name in tensors if re.search("index|indices|offsets|pivots|sorter", name)}
        assert suspects <= row.indices.keys(), f"{row.op} needs index=ARGUMENT:RULE"


def test_traits_that_belong_together():
    for row in ops.rows():
        assert row.view_of or not (row.whole or row.may_copy or row.overlapping), row.op
        assert not row.view_of or (row.cost == "free" and not row.fresh), row.op
        assert not row.in_place or row.fresh, row.op


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("1 lookup aten.take.default(self: Tensor, index: Tensor) -> Tensor | index=index", "cannot have the trait"),
        ("1 lookup aten.take.default(self: Tensor, index: Tensor) -> Tensor | index=i:flat", "cannot have the trait"),
        ("1 free aten.t.default(self: Tensor) -> Tensor | view_of=input", "cannot have the trait"),
        ("1 elements aten.neg.default(self: Tensor) -> Tensor | inplace", "cannot have the trait 'inplace'"),
        ("1 cheap aten.neg.default(self: Tensor) -> Tensor", "the cost of aten.neg.default is none of"),
        ("1 elements aten.neg.default(self) -> Tensor", "'self' has no kind"),
    ],
)
def test_a_row_that_cannot_be_right_is_refused(line, problem):
    with pytest.raises(ValueError, match=problem):
        parse_row(line)


def test_binding_gives_the_rows_names_order_and_defaults():
    assert [*ops.describe("aten.add.Tensor").bind({"other": 2, "self": "x"}).items()] == [
        ("self", "x"),
        ("other", 2),
        ("alpha", 1),
    ]
    stored = {"grad_output": "g", "self": "x", "p": 2.0, "pdist": "d"}
    assert ops.describe("aten._pdist_backward.default").bind(stored) == {"grad": "g", "self": "x", "p": 2, "pdist": "d"}


def test_the_lowest_version_is_that_of_the_newest_operator(monkeypatch):
    monkeypatch.setitem(ops.table._LINES, "aten.new.default", "3 elements aten.new.default(self: Tensor) -> Tensor")
    assert ops.lowest_version([]) == ops.lowest_version(["aten.mm.default", "trainexport.commit"]) == 1
    assert ops.lowest_version(["aten.mm.default", "aten.new.default"]) == 3


def test_a_kernel_has_traits_and_cannot_be_stored():
    op = ops.declare_kernel("only_for_this_test", view_of="tensor")
    assert ops.describe(op).view_of == "tensor" and not ops.is_storable(op)


def test_an_unknown_operator_has_no_row_and_no_traits():
    with pytest.raises(KeyError):
        ops.describe("aten.from_file.default")
    assert ops.traits("aten.from_file.default") == ops.Operator("aten.from_file.default")


def test_the_table_and_its_readers_need_no_torch():
    modules = "ir.calls analysis.aliasing analysis.costs passes.dense_operands passes.recompute passes.guards.insertion"
    imports = "".join(f"import trainexport.{name}\n" for name in modules.split())
    code = f"import sys\nsys.modules['torch'] = None\n{imports}assert trainexport.ops.rows()"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=PACKAGE.parent)
