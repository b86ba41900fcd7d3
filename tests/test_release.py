"""What a release promises: its public names, its files, its packaging and its README."""

import inspect
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import typer
from helpers import python
from safetensors.torch import load_file

import trainexport
from cases.oracle import assert_close
from trainexport.artifact.reader import Artifact
from trainexport.cli import app
from trainexport.ops.definitions import DEFINITIONS

ROOT = Path(__file__).parent.parent
GOLDEN = ROOT / "tests/golden/format-1"
SHARED = "copy_to load_checkpoint load_state_dict lr reset_optimizer save_checkpoint state_dict updates"
RECIPE = "optimizer scheduler total_steps clip_grad_norm clip_grad_value"
PUBLIC = {
    "build": f"source out args kwargs loss target {RECIPE} accumulate autocast skip_nonfinite outputs "
    "memory_budget_mb frozen dynamic_shapes reference eval_source methods onnx native",
    "build_step": "step out args kwargs state methods frozen dynamic_shapes onnx native",
    "Method": "args dynamic_shapes kwargs",
    "build_stage": f"source out args kwargs {RECIPE} autocast skip_nonfinite recompute dynamic_shapes reference",
    "load": "path device backend seed process_group cuda_graph",
    "load_stage": "path device seed",
    "graphs": "path device",
    "inspect": "path checkpoint batch_size",
    "Trainer": f"{SHARED} call evaluate flush gradients join predict step",
    "Stage": f"{SHARED} backward forward update",
    "Result": "grad_norm loss outputs skipped updated",
}
FLAGS = {
    "build": "out recipe loss optimizer lr weight-decay momentum nesterov optimizer-option scheduler scheduler-option "
    "total-steps clip-grad-norm clip-grad-value accumulate autocast skip-nonfinite outputs memory-budget-mb "
    "frozen eval-source onnx native",
    "train": "data epochs batch-size validation checkpoint checkpoint-every resume log-file lr seed shuffle each-epoch "
    "backend device map decimal validation-map header quotes keep-totals",
    "inspect": "checkpoint batch-size dim json graph html log all",
    "verify": "data device native map decimal header quotes keep-totals",
    "compile": "device parallel inference",
    "weights": "out checkpoint trainable",
    "inference": "out checkpoint",
    "onnx": "",
    "doctor": "device out part case backend minutes",
}


def test_public_names():
    errors = {"Error", "ArtifactError", "BuildError", "InputError", "BuildWarning"}
    assert set(trainexport.__all__) == PUBLIC.keys() | errors
    for name, expected in PUBLIC.items():
        if inspect.isclass(found := getattr(trainexport, name)):
            assert {each for each in dir(found) if not each.startswith("_")} == set(expected.split())
        else:
            assert list(inspect.signature(found).parameters) == expected.split()
    commands = typer.main.get_command(app).commands
    options = {name: [p for p in each.params if p.param_type_name == "option"] for name, each in commands.items()}
    assert {name: " ".join(p.opts[0][2:] for p in params) for name, params in options.items()} == FLAGS


def replay_training(folder, backends):
    for name, backend in backends:
        expected = load_file(folder / name / "expected.safetensors")
        for resumed in (False, True):
            trainer = trainexport.load(folder / name / "artifact", backend=backend)
            first = trainer.load_checkpoint(folder / name / "checkpoint.safetensors")["step"] if resumed else 0
            for step in range(first, len(expected["losses"])):
                assert_close(
                    name, trainer.step(expected["x"][step], expected["y"][step]).loss, expected["losses"][step], 0, 1e-4
                )
            for key, tensor in trainer.state_dict().items():
                assert_close(key, tensor, expected[f"weights/{key}"], 1e-6, 1e-4)


def replay_goldens(folder, backends):
    replay_training(folder, backends)
    stage, expected = (
        trainexport.load_stage(folder / "stage/artifact"),
        load_file(folder / "stage/expected.safetensors"),
    )
    torch.testing.assert_close(
        stage.backward(stage.forward(expected["x"])[1], expected["tangent"]), (expected["x_grad"],)
    )
    stage.update()
    torch.testing.assert_close(stage.state_dict(), {key: expected[key] for key in ("0.weight", "0.bias")})


RUNS = [("images", "fx"), ("images", "onnx"), ("text", "fx"), ("optimizers", "fx")]


def test_golden_artifacts_and_checkpoints_replay():
    replay_goldens(GOLDEN, RUNS)


def test_golden_artifacts_use_every_operator_of_our_own():
    artifacts = map(Artifact, GOLDEN.parent.glob("format-*/*/artifact"))
    graphs = [artifact.graph(entry) for artifact in artifacts for entry in artifact.manifest.entry_points]
    assert DEFINITIONS.keys() <= {node.op for graph in graphs for node in graph.nodes}


@pytest.mark.parametrize("backend", ["fx", "onnx"])
def test_golden_artifacts_with_paths_objects_and_methods_replay(backend):
    folder = GOLDEN.with_name("format-2")
    versions = {each.name: Artifact(each / "artifact").manifest.version for each in folder.iterdir()}
    assert versions == {"loop": 2, "foreign": 2, "speech": 2, "packed": 2, "plain": 1}
    replay_training(folder, [(name, backend) for name in versions])
    trainer, expected = (
        trainexport.load(folder / "loop/artifact", backend=backend),
        load_file(folder / "loop/expected.safetensors"),
    )
    trainer.load_checkpoint(folder / "loop/checkpoint.safetensors")
    assert_close("the method", trainer.call("averaged", expected["x"][0]), expected["averaged"], 1e-6, 1e-4)


@pytest.mark.slow
@pytest.mark.skipif(
    "OTHER_PYTHON" not in os.environ, reason="needs $OTHER_PYTHON, with another torch and trainexport[dev]"
)
def test_artifacts_move_between_torch_versions(tmp_path):
    pythons, paths = [sys.executable, os.environ["OTHER_PYTHON"]], {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"}
    replay = "import pathlib, sys, test_release as t; t.replay_goldens(pathlib.Path(sys.argv[1]), t.RUNS)"
    for number, (builder, loader) in enumerate((pythons, pythons[::-1])):
        subprocess.run(
            [builder, ROOT / "tests/golden/write.py", tmp_path / str(number)], check=True, env=os.environ | paths
        )
        subprocess.run([loader, "-c", replay, tmp_path / str(number)], check=True, env=os.environ | paths)
    assert len({trainexport.inspect(tmp_path / n / "text/artifact")["built_with"]["torch"] for n in "01"}) == 2


def snippets(language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


def test_the_readmes_snippets_run(cli, tmp_path):
    python("\n".join(snippets("python")), cwd=tmp_path)
    commands = [line for block in snippets("sh") for line in block.splitlines() if line.startswith("trainexport ")]
    assert len(commands) >= 3
    for command in commands:
        code, text = cli(*shlex.split(command, comments=True)[1:])
        assert code == 0, text


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_outside_the_checkout_and_runs_the_main_job(source, tmp_path):
    pip, requirement = [sys.executable, "-m", "pip", "--quiet"], f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", requirement], check=True)
    code = "\n".join([*snippets("python"), "print(trainexport.__file__)"])
    home = Path(python(code, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}).split()[-1]).parent
    assert (
        tmp_path in home.parents and (home / "py.typed").exists() and (home / "schemas/manifest.schema.json").exists()
    )
