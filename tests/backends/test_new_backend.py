"""A backend is one folder and one line. The fourth backend here is the one that docs/contributing/backend.md shows."""

import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import build_small, cross_entropy, files, labelled, python, small_model, snapshot, twin

import trainexport
from cases.oracle import assert_trains_as_eager
from trainexport import ArtifactError, BuildError, InputError, backends
from trainexport.artifact.reader import Artifact
from trainexport.backends import registry
from trainexport.builder.backend_check import add_backend

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs/contributing/backend.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL)


def write_the_folder(root):
    """Each of the guide's Python blocks starts with a comment that names its file."""
    for code in blocks("python"):
        file = root / code.splitlines()[0].removeprefix("# ")
        assert file.parent == root / "trainexport/backends/stepwise"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(code)


@pytest.fixture
def stepwise(tmp_path, monkeypatch):
    """Registers the guide's backend in this process."""
    write_the_folder(tmp_path)
    monkeypatch.setattr(backends, "__path__", [*backends.__path__, str(tmp_path / "trainexport/backends")])
    monkeypatch.setattr(registry, "NAMES", (*registry.NAMES, "stepwise"))
    yield
    for name in [name for name in sys.modules if name.startswith("trainexport.backends.stepwise")]:
        del sys.modules[name]


COMMANDS = """
import sys
from trainexport.cli import main
for command in sys.argv[1:]:
    sys.argv = command.split()
    try:
        main()
    except SystemExit as stop:
        assert not stop.code, command
"""


@pytest.mark.slow
def test_the_folder_and_the_line_are_all_that_the_commands_need(small, tmp_path):
    package = shutil.copytree(ROOT / "trainexport", tmp_path / "trainexport")
    write_the_folder(tmp_path)
    old, new = (line[1:] for line in blocks("diff")[0].splitlines())
    listing = package / "backends/registry.py"
    listing.write_text(listing.read_text().replace(old, new))
    shutil.copytree(small, tmp_path / "artifact")
    np.savez(tmp_path / "data.npz", **dict(zip("xy", labelled(40), strict=True)))

    printed = python(COMMANDS, *blocks("sh")[0].splitlines(), cwd=tmp_path, env=os.environ | {"PYTHONPATH": "."})

    assert "stepwise on cpu: agrees" in printed and "epoch 1: train loss" in printed
    assert Artifact(tmp_path / "artifact").manifest.id == Artifact(small).manifest.id
    trainexport.load(small).load_checkpoint(tmp_path / "artifact.checkpoint.safetensors")


def test_it_trains_as_eager_and_a_bad_batch_changes_nothing(stepwise, out, tmp_path):
    model = small_model()
    build_small(out, model)
    assert "`trainexport stepwise`" in trainexport.inspect(out)["backends"]["stepwise"]["reason"]
    with pytest.raises(ArtifactError, match=r"has no stepwise programs\. Run `trainexport stepwise "):
        trainexport.load(out, backend="stepwise")

    add_backend(out, "stepwise")

    assert trainexport.inspect(out)["backends"]["stepwise"]["available"]
    trainer = trainexport.load(out, backend="stepwise")
    assert_trains_as_eager(trainer, *twin(model, lr=0.01), [labelled(rows) for rows in (6, 3, 9)], cross_entropy)
    before = snapshot(trainer, tmp_path)
    with pytest.raises(InputError, match="holds values from 7 to 7"):
        trainer.step(torch.randn(2, 5), torch.tensor([7, 7]))
    assert snapshot(trainer, tmp_path) == before


def test_the_check_refuses_a_wrong_exporter_and_says_where(stepwise, small, out, monkeypatch):
    from trainexport.backends.stepwise import exporter

    right = exporter.translate
    monkeypatch.setattr(exporter, "translate", lambda graph: right(graph).replace(b"aten.tanh.", b"aten.sin."))
    before = files(shutil.copytree(small, out))
    with pytest.raises(BuildError, match=r"stepwise backend does not train as.*first part at aten\.tanh"):
        add_backend(out, "stepwise")
    assert files(out) == before
