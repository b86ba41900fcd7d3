"""Every allowed operator on a real GPU, against ATen on the CPU."""

import pytest
import torch

from cases.operators import expected_of, graph_of, inputs_of, samples
from trainexport.backends.fx import lowering

pytestmark = pytest.mark.cuda
PARTS = 8


def difference(sample, kind):
    run = lowering.lower(graph_of([sample]), {}, torch.device("cuda", 0))
    found = run(*(each.cuda() for each in inputs_of([sample], kind)))
    for result, (_, expected) in zip(found, expected_of([sample], kind), strict=True):
        limits = {"rtol": 1e-4, "atol": 1e-5} if expected.dtype in (torch.float32, torch.complex64) else {}
        torch.testing.assert_close(result.cpu(), expected, equal_nan=True, **limits)


@pytest.mark.parametrize("part", range(PARTS))
def test_fx_agrees_with_the_cpu(part):
    found = []
    for sample in samples()[part::PARTS]:
        try:
            difference(sample, "ordinary")
        except (AssertionError, RuntimeError) as error:
            found.append(f"{sample.name}: {' '.join(str(error).split())[:200]}")
    assert not found, "\n".join(found)
