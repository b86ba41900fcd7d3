import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import torch
from helpers import labelled, python, small_model
from safetensors.torch import load_file
from torch import nn

import trainexport
from trainexport.cli import schemas

ROOT = Path(__file__).parent.parent
RECIPE = """
loss = "cross_entropy"
clip_grad_norm = 1.0
[optimizer]
name = "adamw"
lr = 0.5
groups = [{ parameters = "*.bias", weight_decay = 0 }]
[scheduler]
name = "warmup"
warmup_steps = 2
"""


def schema(name):
    return json.loads((ROOT / f"schemas/{name}.schema.json").read_text())


@pytest.fixture
def data(tmp_path):
    x, y = labelled(50)
    np.savez(tmp_path / "data.npz", x=x, y=y)
    return tmp_path / "data.npz"


def test_build_from_a_program_with_a_recipe_and_options_over_it(cli, tmp_path):
    program = torch.export.export(small_model(), labelled()[:1], dynamic_shapes=({0: torch.export.Dim("n")},))
    torch.export.save(program, "model.pt2")
    Path("recipe.toml").write_text(RECIPE, encoding="utf-8-sig", newline="\r\n")
    options = "--recipe recipe.toml --lr 0.1 --optimizer-option betas=0.8,0.9 --total-steps 10 --accumulate 2"
    assert cli("build", "model.pt2", "-o", "a", *options.split())[0] == 0
    recipe = trainexport.inspect("a")["recipe"]
    assert (recipe["accumulate"], recipe["clip_grad_norm"]) == (2, 1.0)
    assert [(g["options"]["betas"], g["options"]["weight_decay"]) for g in recipe["groups"]] == [
        ([0.8, 0.9], d) for d in (0.01, 0)
    ]
    trainer = trainexport.load("a")
    for _ in range(4):
        trainer.step(*labelled())
    assert trainer.lr == [0.1, 0.1]
    assert "the exported program only" in cli("inspect", "a")[1]
    for wrong, right in (("clip_grad_norm", "clip_grad_nrom"), ("warmup_steps", "warmup_step"), ("lr", "lrr")):
        Path("recipe.toml").write_text(RECIPE.replace(wrong, right))
        code, text = cli("build", "model.pt2", "-o", "b", "--recipe", "recipe.toml", "--total-steps", "9")
        assert code == 1 and f"Did you mean '{wrong}'" in text and "Traceback" not in text


def test_build_from_a_function(cli):
    Path("mine.py").write_text(
        "import torch\ndef make(): return dict(source=torch.nn.Linear(2, 1), args=(torch.ones(3, 2),))"
    )
    assert (
        cli(
            "build", "mine.py:make", "-o", "a", "--loss", "mse", "--optimizer", "sgd", "--momentum", "0.9", "--nesterov"
        )[0]
        == 0
    )
    assert "the original model" in cli("inspect", "a")[1]
    assert cli("build", "mine.py:mak", "-o", "a") == (1, "Error: mine.py has no function 'mak'. Did you mean 'make'?\n")


def test_train_logs_validates_and_writes_weights(cli, small, data):
    options = ["--data", data, "--validation", data, "--batch-size", 7, "--checkpoint", "run", "--log", "log"]
    code, text = cli("train", small, *options, "--epochs", 2)
    assert code == 0 and "epoch 2: train loss" in text
    records = [json.loads(line) for line in Path("log").read_text().splitlines()]
    assert [r["step"] for r in records if "loss" in r] == list(range(1, 15))  # the row left over joins the last batch
    assert cli("weights", small, "--checkpoint", "run", "-o", "model")[0] == 0
    model = small_model(nn.BatchNorm1d(8), nn.Dropout()).eval()
    model.load_state_dict(load_file("model"), strict=True)
    x, y = map(torch.from_numpy, np.load(data).values())
    assert records[-1]["validation_loss"] == pytest.approx(nn.functional.cross_entropy(model(x), y).item(), rel=1e-5)
    earlier = Path("run").read_bytes()
    assert cli("train", small, *options)[0] == 0 and Path("run.previous").read_bytes() == earlier
    assert cli("weights", small, "-o", "run")[0] == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_resuming_gives_the_same_bytes(cli, small, data, number):
    options = ["train", small, "--data", data, "--batch-size", "4", "--checkpoint", "run", "--log", "log"]
    job = subprocess.Popen([sys.executable, "-m", "trainexport", *options, "--epochs", "9999"])
    while not Path("log").exists() or Path("log").stat().st_size < 2000:
        assert job.poll() is None
        time.sleep(0.002)
    job.send_signal(number)
    assert job.wait(60) == 128 + number
    epochs = trainexport.inspect(small, "run")["checkpoint"]["notes"]["position"]["epoch"] + 2
    assert cli(*options, "--epochs", epochs, "--resume")[0] == 0
    assert cli(*options, "--epochs", epochs)[0] == 0
    for name in ("run", "log"):
        assert Path(name).read_bytes() == Path(f"{name}.previous").read_bytes()


def test_validation_and_resuming_keep_the_columns_in_their_first_order(cli, small):
    table = np.column_stack(labelled(12))
    for name, order in (("first.csv", [0, 1, 2, 3, 4, 5]), ("other.csv", [5, 3, 0, 4, 2, 1])):
        np.savetxt(name, table[:, order], delimiter=",", header=",".join("abcdey"[n] for n in order))
    for run, later in (("same", "first.csv"), ("mixed", "other.csv")):
        options = ["train", small, "--validation", later, "--checkpoint", run, "--log", f"{run}.log"]
        assert cli(*options, "--data", "first.csv")[0] == 0
        code, text = cli(*options, "--data", later, "--resume", "--epochs", 2)
        assert code == 0 and "in this order: 'a', 'b', 'c', 'd', 'e'" in text
    for suffix in ("", ".log"):
        assert Path(f"same{suffix}").read_bytes() == Path(f"mixed{suffix}").read_bytes()


def test_a_loss_that_is_not_finite_never_replaces_a_checkpoint(cli, small, data):
    assert cli("train", small, "--data", data, "--checkpoint", "run")[0] == 0
    before = Path("run").read_bytes()
    np.savez(data, x=np.full((50, 5), np.nan), y=np.zeros(50))
    code, text = cli("train", small, "--data", data, "--checkpoint", "run", "--resume", "--epochs", 2)
    assert code == 1 and "The loss is nan" in text and Path("run").read_bytes() == before


def test_schemas_are_current_and_describe_the_files(cli, small):
    for name, kind in schemas.DOCUMENTS.items():
        assert schema(name) == json.loads(schemas.render(kind)), "run: python -m trainexport.cli.schemas schemas"
    jsonschema.validate(json.loads((small / "manifest.json").read_text()), schema("manifest"))
    jsonschema.validate(json.loads((small / "graphs/step.json").read_text()), schema("graph"))
    jsonschema.validate(json.loads(cli("inspect", small, "--json")[1]), schema("inspect"))


def test_loading_and_stepping_import_no_compiler_or_exporter(small):
    code = """
import sys, numpy, trainexport
trainexport.load(sys.argv[1]).step(numpy.ones((4, 5), "float32"), numpy.zeros(4, "int64"))
print([name for name in "torch._dynamo torch._inductor sympy onnx trainexport.builder".split() if name in sys.modules])
"""
    assert python(code, small) == "[]\n"


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["fx", "native"])
def test_the_demo_reaches_97_percent(backend, tmp_path, monkeypatch):
    if backend == "fx":
        monkeypatch.setenv("CXX", "no-such-compiler")
    text = subprocess.check_output([sys.executable, ROOT / "examples/digits/demo.py", "--out", tmp_path], text=True)
    assert float(text.rpartition(f"trained on {backend}: ")[2].strip("%\n")) >= 97
    assert ("no C++ compiler" in text) == (backend == "fx")
