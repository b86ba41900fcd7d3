"""Every allowed operator through the native path, against ATen, on ordinary values, ties, infinities and NaN."""

import pytest
import torch
from native_graphs import compiled, second_axis_last, with_second_axes_innermost

import trainexport
from cases.operators import KINDS, expected_of, graph_of, inputs_of, samples
from trainexport.backends.fx import lowering
from trainexport.backends.native.passes.aten_calls import is_left_to_inductor

FLOATS, WIDE_INTEGERS = (torch.float32, torch.complex64), (torch.int64, torch.bool)
# The mean of a row with an infinity is that infinity or NaN, by the order of the sum. ATen's own kernels differ in it.
RUNNING_MEANS = ("var_mean", "native_group_norm", "native_layer_norm")


def is_generated(sample):
    return is_left_to_inductor(graph_of([sample]).nodes[0])


def can_be_traced(sample):
    return not ("shift" in sample.operator and sample.dtype == torch.bool)


# Which samples, whether their operands are channels-last or transposed, and in how many compilations.
GROUPS = {
    "called": (lambda each: not is_generated(each) and each.dtype in FLOATS, True, 3),
    "called-integers": (lambda each: not is_generated(each) and each.dtype == torch.int64, False, 1),
    "floats": (lambda each: is_generated(each) and each.dtype in FLOATS, False, 3),
    "transposed": (lambda each: is_generated(each) and each.dtype in FLOATS, True, 3),
    "integers": (lambda each: is_generated(each) and each.dtype in WIDE_INTEGERS, False, 3),
    "other-dtypes": (lambda each: is_generated(each) and each.dtype not in FLOATS + WIDE_INTEGERS, False, 4),
}


def differences(run, chosen, transposed):
    found = []
    for kind in KINDS:
        inputs = [second_axis_last(each) if transposed else each for each in inputs_of(chosen, kind)]
        for result, (sample, expected) in zip(run(inputs), expected_of(chosen, kind), strict=True):
            if kind == "extreme" and sample.operator == "convolution_backward":
                continue  # whether an infinity meets the zeros of the padding depends on ATen's choice of kernel
            if kind == "extreme" and sample.operator in RUNNING_MEANS:
                result, expected = (each.masked_fill(each.isinf(), torch.nan) for each in (result, expected))
            limits = {"rtol": 1e-4, "atol": 1e-5} if expected.dtype in FLOATS else {}
            try:
                torch.testing.assert_close(result, expected, equal_nan=True, **limits)
            except AssertionError as error:
                found.append(f"{sample.name} on {kind} values: {' '.join(str(error).split())}")
    return found


@pytest.mark.slow
@pytest.mark.parametrize(("group", "part"), [(name, n) for name, (*_, parts) in GROUPS.items() for n in range(parts)])
def test_the_library_agrees_with_aten(group, part, tmp_path):
    belongs, transposed, parts = GROUPS[group]
    chosen = [sample for sample in samples() if can_be_traced(sample) and belongs(sample)][part::parts]
    graph = graph_of(chosen)
    run, _ = compiled(with_second_axes_innermost(graph) if transposed else graph, tmp_path)
    assert not (found := differences(run, chosen, transposed)), "\n".join(found)


@pytest.mark.slow
def test_kernels_that_need_contiguous_operands_get_them_on_fx():
    chosen = [sample for sample in samples() if sample.dtype in FLOATS]
    run = lowering.lower(with_second_axes_innermost(graph_of(chosen)), {}, torch.device("cpu"))
    assert not (found := differences(lambda inputs: run(*inputs), chosen, transposed=True)), "\n".join(found)


class ByteReductions(torch.nn.Module):
    """Each weight's gradient comes from one reduction of bytes."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(6))

    def forward(self, x):
        signed, unsigned = x.to(torch.int8), x.to(torch.uint8)
        extremes = [(-signed).amax(1), signed.amin(1), unsigned.amin(1), (-signed).amax()]
        sums = [(each + 1).sum(1, dtype=each.dtype) for each in (signed, unsigned)]
        return (self.weight * torch.stack([each.float().sum() for each in extremes + sums])).sum()


@pytest.mark.compiled
def test_reductions_of_bytes_train_as_eager(tmp_path):
    model, x = ByteReductions(), torch.randint(2, 9, (6, 37), generator=torch.Generator().manual_seed(0)).float()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    trainexport.build(model, tmp_path / "artifact", (x,), optimizer=optimizer, native=True)
    trainer = trainexport.load(tmp_path / "artifact", backend="native")
    trainer.step(x)
    model(x).backward()
    optimizer.step()
    assert torch.equal(trainer.state_dict()["weight"], model.weight)
