import copy
import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import build_small, labelled
from mutation import write_sealed
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import trainexport
from trainexport.builder.backend_check import add_backend

HOSTILE = '[bold]<img src=x onerror=alert(1)>\x1b[2J"""\nraise SystemExit #\''


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    model = nn.Sequential()
    for name, layer in {
        HOSTILE: nn.Linear(5, 5),
        "torch": nn.Linear(5, 5),
        "class": nn.Linear(5, 3).requires_grad_(False),
    }.items():
        model.add_module(name, layer)
    model.torch.weight = model[0].weight
    return build_small(tmp_path_factory.mktemp("hostile") / "artifact", model)


def test_names_from_the_model_stay_text_in_the_terminal_and_the_code(hostile, cli):
    for options in ([], ["--graph", "step"], ["--graph", "forward"]):
        code, text = cli("inspect", hostile, *options)
        assert code == 0 and "[bold]<img" in text and "\x1b" not in text and "\nraise" not in text
    assert "tied to torch.weight" in cli("inspect", hostile)[1] and "frozen" in cli("inspect", hostile)[1]
    stored, batch = runpy.run_path(hostile / "graphs/step.py"), labelled()
    loss = stored["step"](stored["initial_state"](), *batch)[0]["loss"]["loss"]
    assert float(loss) == pytest.approx(float(trainexport.load(hostile).step(*batch).loss))


@pytest.fixture
def trained(hostile, cli):
    np.savez("data.npz", **dict(zip("xy", labelled(64), strict=True)))
    assert (
        cli("train", hostile, *"--data data.npz --validation data.npz --epochs 20 --checkpoint run --log log".split())[
            0
        ]
        == 0
    )
    assert cli("inspect", hostile, *"--checkpoint run --log log --html page.html".split())[0] == 0
    return Path("page.html").absolute()


def test_the_page_is_offline_and_names_stay_text(trained, page):
    requests, problems = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", problems.append), page.on("dialog", problems.append)
    page.goto(trained.as_uri())
    assert requests == [trained.as_uri()] and not problems and not page.query_selector("img, script")
    assert "<img src=x onerror=alert(1)>" in page.inner_text("body")
    labels = [chart.get_attribute("aria-label") for chart in page.query_selector_all("svg")]
    assert labels == ["Loss curve", "Cost of each layer", "Memory above the resting state"]


def test_a_checkpoint_shows_its_step_and_each_layers_movement(hostile, trained):
    progress, trainer = trainexport.inspect(hostile, "run")["checkpoint"], trainexport.load(hostile)
    before = trainer.state_dict()["torch.bias"]
    trainer.load_checkpoint("run")
    assert progress["step"] == 40 and "class" not in progress["moved"]
    assert progress["moved"]["torch"]["distance"] == pytest.approx(
        float((trainer.state_dict()["torch.bias"] - before).norm())
    )
    printed = subprocess.check_output(
        [sys.executable, Path(__file__).parents[2] / "examples/inspect_artifact.py", hostile], text=True
    )
    assert "checked against the model" in printed and "torch_bias_grad" in printed


def test_flops_are_torchs_own_count_and_no_weights_are_read(workload, out):
    model, make_batch, path = workload("cnn")
    (shutil.copytree(path, out) / "weights.safetensors").unlink()
    with FlopCounterMode(display=False) as counter:
        copy.deepcopy(model)(*(tensor[:5] for tensor in make_batch())).backward()
    operators = trainexport.inspect(out, batch_size=5)["operators"]
    assert (
        sum(operators[name]["flops"] for name in ("mm", "addmm", "convolution", "convolution_backward"))
        == counter.get_total_flops()
    )


def test_verify_compares_backends_and_its_exit_codes_tell_the_cases_apart(out, cli):
    add_backend(build_small(out), "onnx")
    np.savez("batch.npz", **dict(zip("xy", labelled(), strict=True)))
    code, text = cli("verify", out, "--data", "batch.npz")
    assert code == 0 and "onnx on cpu: agrees" in text and "native on cpu: skipped" in text
    data = (out / "onnx/gradients.onnx").read_bytes()
    write_sealed(out, "onnx/gradients.onnx", data.replace(b'"\x04Tanh', b'"\x04Relu'))
    code, text = cli("verify", out, "--data", "batch.npz")
    assert code == 3 and "DISAGREES" in text
    assert [
        cli("verify", *args)[0] for args in ([out], ["absent"], [out, "--nonsense"], [out, "--device", "cuda:99"])
    ] == [0, 1, 2, 1]


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"torch": "2.0.0"}, "built for torch 2.0.0"), ({"cpu_features": ["avx9000"]}, "a processor with avx9000")],
)
def test_a_library_for_another_machine_is_refused_with_the_reason(small, out, change, reason):
    from trainexport.backends.native import machine

    write_sealed(shutil.copytree(small, out), "library", b"not code")
    manifest = json.loads((out / "manifest.json").read_text())
    native = {"libraries": [{"entry": "step", "file": "library"}], "torch": torch.__version__, "cpu_features": []}
    manifest["native"] = {"cpu": native | {"platform": machine.platform_name()} | change}
    write_sealed(out, "manifest.json", json.dumps(manifest).encode())
    assert reason in trainexport.inspect(out)["backends"]["native"]["reason"]
    with pytest.raises(trainexport.ArtifactError, match=reason):
        trainexport.load(out, backend="native")
