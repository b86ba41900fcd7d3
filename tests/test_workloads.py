import pytest
from fake_cuda import run_on_fake_cuda
from helpers import twin

import trainexport
from cases.oracle import assert_trains_as_eager

NAMES = ("tiny", "mlp", "cnn", "gpt")


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        pytest.param(name, backend, marks=[pytest.mark.slow] * (backend == "native" or name == "gpt"))
        for backend in ("fx", "native")
        for name in NAMES
    ],
)
def test_fifty_steps_match_eager(workload, name, backend):
    model, make_batch, path = workload(name, native=backend == "native")
    batches = [[tensor[: {7: 3, 8: 1}.get(step)] for tensor in make_batch()] for step in range(50)]
    assert_trains_as_eager(
        trainexport.load(path, backend=backend), *twin(model), batches, ties=15 if name == "cnn" else 0
    )


def test_bound_to_cuda_it_uses_fused_kernels_and_synchronises_once(workload):
    record = run_on_fake_cuda(workload("gpt")[2])
    assert record.synchronisations == 1
    fused = (
        "_fused_adamw_",
        "_scaled_dot_product_efficient_attention",
        "_scaled_dot_product_efficient_attention_backward",
    )
    assert {f"aten.{name}.default" for name in fused} <= record.operators
    assert run_on_fake_cuda(workload("cnn")[2]).synchronisations == 1
