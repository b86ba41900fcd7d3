"""What the table says of each operator is true of its sample calls."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from cases.operators import graph_of, samples
from trainexport import ops
from trainexport.execution import interpreter
from trainexport.execution.operators import resolve
from trainexport.ir.graph import Ref
from trainexport.passes.guards.insertion import add_guards


def chosen(condition):
    return [sample for sample in samples() if condition(ops.describe(sample.op))]


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def call(op, arguments):
    args, kwargs = resolve(op).split(arguments)
    return tensors_in(resolve(op).function(*args, **kwargs))


def copied(sample, copy=torch.clone):
    return tree_map_only(torch.Tensor, copy, sample.arguments["ordinary"])


def shares_memory(first, second):
    return first.numel() > 0 and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def overlaps(tensor):
    places = torch.arange(tensor.untyped_storage().nbytes()).as_strided(tensor.shape, tensor.stride())
    return places.unique().numel() < tensor.numel()


def assert_gives_the_samples_results(found, sample):
    for ours, theirs in zip(found, sample.expected("ordinary"), strict=True):
        torch.testing.assert_close(ours, theirs, equal_nan=True, msg=lambda text: f"{sample.name}: {text}")


def test_only_a_view_shares_memory_with_an_operand():
    for sample in samples():
        row, arguments = ops.describe(sample.op), copied(sample)
        for result in call(sample.op, arguments):
            shared = {name for name, each in arguments.items() for x in tensors_in(each) if shares_memory(result, x)}
            assert shared <= {row.view_of}, sample.name
            assert not row.whole or result.numel() == arguments[row.view_of].numel(), sample.name
            if row.fresh or row.view_of:
                assert row.overlapping or not overlaps(result), sample.name


def test_an_operator_that_runs_in_place_gives_the_same_result():
    for row in ops.rows():
        assert not row.in_place or resolve(row.in_place_op).installed.parameters == row.parameters, row.op
    for sample in chosen(lambda row: row.in_place):
        arguments, [expected] = copied(sample), sample.expected("ordinary")
        if (arguments["self"].dtype, arguments["self"].shape) == (expected.dtype, expected.shape):
            call(ops.describe(sample.op).in_place_op, arguments)
            assert_gives_the_samples_results([arguments["self"]], sample)


def with_axes_reversed_in_memory(tensor):
    axes = list(reversed(range(tensor.dim())))
    return tensor.permute(axes).clone(memory_format=torch.contiguous_format).permute(axes)


def test_an_operator_that_is_not_dense_takes_any_layout():
    for sample in chosen(lambda row: not row.dense and row.results != ("number",)):
        if sample.dtype == torch.float32:
            assert_gives_the_samples_results(call(sample.op, copied(sample, with_axes_reversed_in_memory)), sample)


def test_torch_agrees_on_which_sizes_depend_on_the_data():
    tags = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    for row in ops.rows("aten"):
        if row.name != "index":  # only with a mask, which capture writes with nonzero
            assert row.sized_by_data == bool(tags.intersection(resolve(row.op).function.tags)), row.op


def test_an_integer_operand_beside_floats_is_an_index():
    """So an index is found whatever its name is."""
    for sample in chosen(lambda row: row.cost != "free" and not row.guards):
        if sample.dtype == torch.float32:
            arguments = sample.arguments["ordinary"].items()
            integers = {name for name, each in arguments for x in tensors_in(each) if x.dtype == torch.int64}
            integers -= {"fake_quant_enabled", "fake_quant_on", "observer_on"}  # switches
            assert integers <= ops.describe(sample.op).indices.keys(), f"{sample.op} needs index=ARGUMENT:RULE"


# No sample has a sorter, which test_bad_values.py tries.
GUARDED = sorted({row.name for row in ops.rows() if set(row.indices.values()) - {"already_safe", "sorter"}})


@pytest.mark.parametrize("operator", GUARDED)
def test_an_index_out_of_range_is_a_fault_and_does_no_harm(operator):
    spoiled = 0
    for sample in chosen(lambda row: row.name == operator):
        graph, guards = add_guards(graph_of([sample]))
        [node] = graph_of([sample]).nodes
        given = [node.args.get(name) for name in ops.describe(sample.op).indices]
        indices = {atom.name for atom in tree_leaves(given) if isinstance(atom, Ref)}
        inputs = dict(zip((port.value.name for port in graph.inputs), sample.inputs("ordinary"), strict=True))
        assert interpreter.run(graph, [*inputs.values()], torch.device("cpu"))[-1] == 0, sample.name
        for name in indices:
            if inputs[name].dtype in (torch.int64, torch.int32) and inputs[name].numel():
                bad = inputs | {name: torch.full_like(inputs[name], 10**6)}
                fault = interpreter.run(graph, [*bad.values()], torch.device("cpu"))[-1]
                assert fault > 0 and guards[fault - 1].inputs == (name,), sample.name
                spoiled += 1
    assert spoiled, "no sample has indices"
