import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from helpers import build_small, cross_entropy, labelled, python, small_model, twin
from torch import nn

import trainexport
from cases.hard_models import CASES
from cases.oracle import assert_close, assert_trains_as_eager
from cases.survey import documented, outcome
from trainexport.artifact.reader import Artifact
from trainexport.backends.onnx.passes.packed_updates import pack_updates
from trainexport.builder.backend_check import add_backend
from trainexport.ops.definitions import OPTIMIZERS

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def portable(small, tmp_path_factory):
    add_backend(path := shutil.copytree(small, tmp_path_factory.mktemp("portable") / "artifact"), "onnx")
    return path


@pytest.mark.parametrize("name", ["mlp", "cnn", pytest.param("gpt", marks=pytest.mark.slow)])
def test_workloads_match_eager(workload, name, out):
    model, make_batch, path = workload(name)
    add_backend(shutil.copytree(path, out), "onnx")
    batches = [[tensor[: {7: 3, 8: 1}.get(step)] for tensor in make_batch()] for step in range(10)]
    assert_trains_as_eager(trainexport.load(out, backend="onnx"), *twin(model), batches, ties=5 if name == "cnn" else 0)


@pytest.mark.parametrize("name", [n if n == "lstm_first" else pytest.param(n, marks=pytest.mark.slow) for n in CASES])
def test_hard_models(name, out):
    found = outcome(name, "onnx", out)
    assert found.verdict == documented()[name]["onnx"], found


def test_models_are_standard_and_the_manifest_says_what_feeds_what(portable):
    listed = json.loads((portable / "manifest.json").read_text())["onnx"]["models"]
    assert {"step", "gradients", "evaluate", "predict"} <= listed.keys()
    assert listed["step"]["feeds"]["next/0.weight"] == "state/0.weight"
    for each in listed.values():
        model = onnx.load(portable / each["file"])
        onnx.checker.check_model(model, full_check=True)
        assert ([(o.domain, o.version) for o in model.opset_import], model.ir_version) == ([("", 20)], 9)
        assert not model.graph.initializer and not model.functions
    assert onnx.load(portable / "onnx/predict.onnx").graph.output[0].type.tensor_type.shape.dim[0].dim_param == "batch"


def test_a_run_moves_between_backends_and_resumes_exactly(portable, tmp_path):
    steady, batches, path = trainexport.load(portable, seed=5), [labelled() for _ in range(20)], tmp_path / "run"
    steady.save_checkpoint(path)
    for number, backend in enumerate(["fx", "onnx", "onnx", "fx"]):
        moved, previous = trainexport.load(portable, backend=backend), locals().get("moved")
        moved.load_checkpoint(path)
        for batch in batches[5 * number : 5 * number + 5]:
            assert_close("the loss", loss := moved.step(*batch).loss, steady.step(*batch).loss)
            assert number != 2 or previous.step(*batch).loss == loss
        moved.save_checkpoint(path)


class Odd(nn.Module):
    def forward(self, x):
        return torch.linalg.svdvals(x).sum() + torch.linalg.matrix_exp(x.T @ x / 99).sum() + x


def test_every_operator_without_a_translation_is_named_with_its_layer(out):
    with pytest.raises(trainexport.BuildError, match=r"svd in the layer '1'.*matrix_exp in the layer '1'"):
        build_small(out, small_model(Odd()), onnx=True)
    assert not out.exists()


def test_the_check_catches_a_wrong_translation(out, monkeypatch):
    from trainexport.backends.onnx.rules.registry import RULES

    monkeypatch.setitem(RULES, "tanh_backward", lambda e, grad, y: e.Mul(grad, e.Sub(e.cast(1.01), e.Mul(y, y))))
    where = "first part at aten.tanh_backward, in the backward pass of the layer '1'"
    with pytest.raises(trainexport.BuildError, match=rf"gradient of '0\.weight' is off.*{where}"):
        build_small(out, onnx=True)


WITHOUT_TORCH = """
import sys
from trainexport.cli import main
for command in sys.argv[1].split(";"):
    sys.argv[1:] = command.split()
    try:
        main()
    except SystemExit as stop:
        assert not stop.code
assert "torch" not in sys.modules and "onnx" not in sys.modules
"""


def test_train_inspect_and_weights_never_import_torch(portable, tmp_path):
    np.savez(tmp_path / "data.npz", **dict(zip("xy", labelled(40), strict=True)))
    commands = "train {0} --data data.npz --backend onnx {1}; inspect {0} {1}; weights {0} {1} -o model"
    assert "Movement" in python(WITHOUT_TORCH, commands.format(portable, "--checkpoint run"), cwd=tmp_path)
    assert (tmp_path / "model").exists()


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("digits")
    subprocess.run([sys.executable, ROOT / "examples/digits/demo.py", "--out", folder, "--backend", "onnx"], check=True)
    return folder


def accuracy(folder, checkpoint):
    trainer, data = trainexport.load(folder / "digits"), np.load(folder / "test.npz")
    trainer.load_checkpoint(checkpoint)
    return (trainer.predict(data["x"]).argmax(1).numpy() == data["y"]).mean()


@pytest.mark.slow
def test_the_slim_install_trains_the_digits(digits, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "slim"], check=True)
    pip = [tmp_path / "slim/bin/pip", "install", "--quiet"]
    subprocess.run([*pip, "--requirement", ROOT / "requirements-slim.txt"], check=True)
    subprocess.run([*pip, "--no-deps", ROOT], check=True)
    assert subprocess.run([tmp_path / "slim/bin/python", "-c", "import torch"], capture_output=True).returncode
    command = f"train digits --data train.npz --epochs 15 --backend onnx --checkpoint {tmp_path / 'run'}"
    subprocess.run([tmp_path / "slim/bin/trainexport", *command.split()], cwd=digits, check=True)
    assert accuracy(digits, tmp_path / "run") >= 0.97


@pytest.mark.parametrize("optimizer", [{"name": "adamw", "amsgrad": True}, {"name": "sgd", "momentum": 0.9}])
def test_small_parameters_are_updated_as_one_within_their_group(optimizer, out):
    model = nn.Sequential(nn.Linear(5, 5), nn.LayerNorm(5), nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3))
    kind = getattr(torch.optim, {"adamw": "AdamW", "sgd": "SGD"}[optimizer["name"]])
    options = {key: value for key, value in optimizer.items() if key != "name"}
    groups = [{"params": model[:3].parameters()}, {"params": model[3:].parameters(), "lr": 0.003}]
    build_small(out, model, optimizer=(eager := kind(groups, lr=0.02, **options)), onnx=True)
    updates = [node for node in pack_updates(Artifact(out).graph("step")).nodes if node.op in OPTIMIZERS]
    assert sorted(node.result.dims for node in updates) == [(3,), (3, 4), (9, 5), (19,)]
    batches = [labelled() for _ in range(3)]
    assert_trains_as_eager(trainexport.load(out, backend="onnx"), model, eager, batches, cross_entropy)


def test_a_huge_gradient_overflows_no_sooner_than_in_eager(out):
    model, x = nn.Linear(1, 1, bias=False), torch.ones(2, 1)
    trainexport.build(
        model, out, (x,), loss=lambda found, y: (found * y).mean(), target=x, optimizer="adamw", onnx=True
    )
    trainer, (model, optimizer) = trainexport.load(out, backend="onnx"), twin(model)
    for size in (1.0, 1e20, 1.0):
        trainer.step(x, x * size)
        model.weight.grad = torch.full((1, 1), size)
        optimizer.step()
    assert_close("the weight", trainer.state_dict()["weight"], model.weight, 1e-6, 0)
