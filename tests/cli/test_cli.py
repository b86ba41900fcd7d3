import json
import re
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
from trainexport.cli.recipe_file import read_recipe

ROOT = Path(__file__).parents[2]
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


def test_renamed_columns_are_a_doubt_that_a_map_settles(cli, small):
    table = np.column_stack(labelled(12))
    np.savetxt("first.txt", table, header="a b c d e y")
    np.savetxt("other.txt", table[:, [1, 0, 2, 3, 4, 5]], header="b a c d e_cm y")
    options = ["train", small, "--data", "first.txt", "--validation"]
    code, text = cli(*options, "other.txt")
    assert code == 1 and "'e_cm'" in text and "--validation-map" in text
    code, text = cli(*options, "first.txt", "--log", "same")
    assert code == 0 and "The input 'target' takes the column 'y' of first.txt" in text and "on 12 rows" in text
    assert cli(*options, "other.txt", "--validation-map", "input=a,b,c,d,e_cm", "--log", "mapped")[0] == 0
    assert Path("same").read_text() == Path("mapped").read_text()
    resuming = ["train", small, "--data", "other.txt", "--resume", "--epochs", 2]
    assert cli(*resuming)[0] == 1
    code, text = cli(*resuming, "--map", "input=a,b,c,d,e_cm")
    assert code == 0 and "Warning: until now, the input 'input' took 'a', 'b', 'c', 'd', 'e'." in text


def test_options_settle_a_csv_files_doubts(cli, small):
    rows = [f'"n,{",".join(map(str, row))}' for row in np.column_stack(labelled(8))]
    Path("data.csv").write_text("\n".join(["name,0,1,2,3,4,0", *rows, "Total,1,1,1,1,1,2"]))
    options = ["train", small, "--data", "data.csv", "--map", "target=7"]
    for option in ("--header", "--no-quotes", "--keep-totals"):
        code, text = cli(*options)
        assert code == 1 and option in text
        options.append(option)
    code, text = cli(*options)
    assert code == 0 and "Training on 9 rows" in text


@pytest.mark.parametrize("encoding", "utf-8 utf-8-sig utf-16 utf-32 cp1252".split())
def test_a_recipe_in_any_encoding(encoding, tmp_path):
    (tmp_path / "recipe.toml").write_text('# Größe\nloss = "größe"\n', encoding=encoding, newline="\r")
    assert read_recipe(tmp_path / "recipe.toml") == {"loss": "größe"}


class Observed(nn.Module):
    """Has buffers that are infinite from the start, and one that an input can overflow."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 2, bias=False)
        self.register_buffer("lowest", torch.full((3,), torch.inf))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.register_buffer("energy", torch.zeros(()))

    def forward(self, x, index):
        if self.training:
            self.lowest.copy_(torch.minimum(self.lowest, x.amin(0) - self.mask[1] * (torch.arange(3) + 1)))
            self.energy.add_(x[:, 2].square().sum())
        return self.linear(x * torch.tensor([1.0, 1, 0])) * torch.ones(2)[index, None]


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    """Its loss, a distance, is finite at zero, where its gradient is not."""
    return trainexport.build(
        Observed(),
        tmp_path_factory.mktemp("fragile") / "artifact",
        (torch.randn(4, 3), torch.zeros(4, dtype=torch.int64)),
        target=torch.randn(4, 2),
        loss=lambda output, target: (output - target).square().sum(1).sqrt().mean(),
        optimizer="adam",
        accumulate=2,
        onnx=True,
    )


def fragile_run(artifact, zero_row=None, huge_row=None, bad_row=None):
    """The command for five batches of four rows."""
    x, index, target = np.random.default_rng(0).normal(size=(20, 3)), np.zeros(20, int), np.ones((20, 2))
    if zero_row is not None:
        x[zero_row], target[zero_row] = 0, 0
    if huge_row is not None:
        x[huge_row, 2] = 1e30
    if bad_row is not None:
        index[bad_row] = 5
    np.savez("data.npz", x=x, index=index, target=target)
    return ["train", artifact, "--data", "data.npz", "--batch-size", "4", "--no-shuffle", "--checkpoint", "run"]


@pytest.mark.parametrize("backend", ["fx", "onnx"])
@pytest.mark.parametrize(
    ("fault", "options", "message"),
    [
        ({"zero_row": 19}, [], "After step 10 .* in 'linear.weight'"),  # by the flush at the end
        ({"zero_row": 4}, ["--checkpoint-every", 7], "After step 7 .* in 'linear.weight'"),
        ({"zero_row": 0}, ["--checkpoint-every", 6], "After step 6 .* not finite"),  # in the accumulated gradient
        ({"zero_row": 4, "bad_row": 8}, [], "Batch 3 of epoch 2: .* After step 7"),
        ({"huge_row": 3}, [], "After step 10 .* in 'energy'"),
    ],
)
def test_a_state_that_is_not_finite_never_replaces_a_checkpoint(cli, fragile, backend, fault, options, message):
    assert cli(*fragile_run(fragile), "--backend", backend)[0] == 0
    before = Path("run").read_bytes()
    code, text = cli(*fragile_run(fragile, **fault), *options, "--backend", backend, "--resume", "--epochs", 2)
    assert code == 1 and re.search(message, text) and "run holds step 5." in text
    assert Path("run").read_bytes() == before


def test_a_refused_save_says_what_is_on_disk(cli, fragile, monkeypatch):
    assert "No checkpoint has been written" in cli(*fragile_run(fragile, zero_row=19))[1] and not Path("run").exists()
    assert "run holds step 4." in cli(*fragile_run(fragile, zero_row=19), "--checkpoint-every", 2)[1]
    assert trainexport.inspect(fragile, "run")["checkpoint"]["notes"]["position"]["step"] == 4
    before, step = Path("run").read_bytes(), trainexport.Trainer.step

    def interrupted(self, **batch):
        signal.raise_signal(signal.SIGTERM)
        return step(self, **batch)

    monkeypatch.setattr(trainexport.Trainer, "step", interrupted)
    code, text = cli(*fragile_run(fragile, zero_row=0))
    assert code == 1 and "After step 1 " in text and "run is from an earlier run, and is unchanged" in text
    assert Path("run").read_bytes() == before and not Path("run.previous").exists()


@pytest.mark.slow
def test_every_rank_stops_at_a_state_that_is_not_finite(cli, fragile):
    command = [*map(str, fragile_run(fragile, zero_row=19)), "--checkpoint-every", "1"]
    launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m trainexport".split()
    done = subprocess.run([sys.executable, *launcher, *command], capture_output=True, text=True, timeout=300)
    assert done.returncode and "run holds step 2." in done.stderr and "Lost contact" not in done.stderr
    assert all(not tensor.isnan().any() for tensor in load_file("run").values())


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
