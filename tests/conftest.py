import contextlib
import functools
import os
import shutil

import pytest
import torch
from helpers import build_small, small_model

import trainexport
from cases.workloads import WORKLOADS
from trainexport.cli import main
from trainexport.ir import pipeline

pipeline.VERIFY = True  # every pass in every test is held to its contract

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # child processes too: the thread count decides the order of sums
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda"):
            item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"))


@pytest.fixture(autouse=True)
def without_tf32(request):
    """On a GPU, cuDNN would round float32 operands to ten bits."""
    on_gpu = request.node.get_closest_marker("cuda")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False) if on_gpu else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def compiling_only_the_step(request, monkeypatch):
    """Each further entry point takes as long again to compile. The tests that are marked `inference` get them."""
    if not request.node.get_closest_marker("inference"):
        monkeypatch.setattr("trainexport.backends.native.exporter._inference_libraries", lambda *arguments: [])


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


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """An artifact with BatchNorm, dropout, a schedule, clipping and accumulation. Do not write to it."""
    torch.manual_seed(0)
    return build_small(
        tmp_path_factory.mktemp("small") / "artifact",
        small_model(torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.3)),
        scheduler={"name": "cosine", "T_max": 50},
        clip_grad_norm=0.5,
        accumulate=3,
    )


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """`cli("inspect", path)` runs the command in a scratch folder, and gives its exit code and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*args):
        monkeypatch.setattr("sys.argv", ["trainexport", *map(str, args)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def page():
    """A tab in headless Chromium, which must be on the PATH or named by $CHROMIUM."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which(os.environ.get("CHROMIUM", "chromium"))):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic", "--disable-gpu"])
        yield browser.new_page(viewport={"width": 900, "height": 640})
        browser.close()
