"""Each optimizer's description agrees with torch's class, and the guide to adding one is true."""

import inspect
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from helpers import python

from trainexport.ops.definitions.optimizers import BY_CLASS_NAME, OPTIMIZERS, STOCK_CLASSES

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("name", STOCK_CLASSES)
def test_the_slots_are_those_that_torch_keeps(name):
    description, stock = BY_CLASS_NAME[name], STOCK_CLASSES[name]
    accepted = inspect.signature(stock).parameters
    switched_on = {option: True for option in description.switches if option in accepted}
    for options in ({}, switched_on | ({"momentum": 0.5} if "momentum" in accepted else {})):
        param = torch.nn.Parameter(torch.randn(3, 4))
        param.grad, optimizer = torch.randn(3, 4), stock([param], **options)
        optimizer.step()
        kept = {slot: tensor.shape for slot, tensor in optimizer.state[param].items() if tensor is not None}
        assert (kept.pop("step", None) is not None) == description.counts_steps
        assert {slot: t.shape for slot, t in description.first_slots(optimizer.param_groups[0], param).items()} == kept
        assert set(description.switches) <= optimizer.defaults.keys()


@pytest.mark.parametrize("op", OPTIMIZERS)
def test_its_file_explains_each_slot_and_option(op):
    update = OPTIMIZERS[op].update
    shared = {"param", "grad", "step", "lr", "momentum", "weight_decay", "maximize"}
    headings = " ".join(re.findall(r"(?m)^    ([\w, ]+):", inspect.getmodule(update).__doc__))
    assert inspect.signature(update).parameters.keys() - shared <= set(re.findall(r"\w+", headings))


WITH_RPROP = """
import copy, sys, torch, trainexport
from helpers import build_small, cross_entropy, labelled, small_model
from trainexport.artifact.reader import Artifact

torch.manual_seed(0)
start, backends = small_model(), sys.argv[1:]
named = {"name": "rprop", "lr": 0.02, "etas": [0.4, 1.3]}
build_small("artifact", start, optimizer=named, **dict.fromkeys(backends, True))
assert Artifact("artifact").manifest.version == 2
for backend in ("fx", *backends):
    model, trainer = copy.deepcopy(start), trainexport.load("artifact", backend=backend)
    optimizer = torch.optim.Rprop(model.parameters(), 0.02, (0.4, 1.3))
    for step in range(8):
        if step == 4:
            optimizer = torch.optim.Rprop(model.parameters(), 0.02, (0.4, 1.3))
            trainer.copy_to(model, optimizer)
        batch = labelled()
        model.zero_grad()
        cross_entropy(model, *batch).backward()
        optimizer.step()
        trainer.step(*batch)
        for key, weight in trainer.state_dict().items():
            torch.testing.assert_close(torch.as_tensor(weight), model.state_dict()[key])
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["onnx", "native"])
def test_following_the_guide_adds_an_optimizer(backend, tmp_path):
    guide = (ROOT / "docs/contributing/optimizer.md").read_text()
    source, row = (re.search(rf"(?s)```{language}\n(.*?)```", guide)[1] for language in ("python", "text"))
    package = shutil.copytree(ROOT / "trainexport", tmp_path / "trainexport")
    (package / "ops/definitions/optimizers/rprop.py").write_text(source)
    with (package / "ops/table.txt").open("a") as table:
        table.write(row)
    versions = package / "artifact/versions.py"
    versions.write_text(versions.read_text().replace("NEWEST_READABLE = 1", "NEWEST_READABLE = 2"))
    paths = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT / 'tests'}"}
    python(WITH_RPROP, backend, cwd=tmp_path, env=os.environ | paths)
