import functools
import os

import pytest
import torch

import trainexport
from cases.workloads import WORKLOADS

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def workload(tmp_path_factory):
    """`workload(name)` is (model, make_batch, artifact), built once with AdamW. Train a copy of the model, not it."""

    @functools.cache
    def built(name, native=False):
        torch.manual_seed(0)
        model, make_batch = WORKLOADS[name]()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
        out = tmp_path_factory.mktemp(name) / "artifact"
        return model, make_batch, trainexport.build(model, out, args=make_batch(), optimizer=optimizer, native=native)

    return built


@pytest.fixture
def out(tmp_path):
    return tmp_path / "artifact"
