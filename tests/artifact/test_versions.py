"""Format versions, tried out by pretending that a version 2 exists."""

import json
import re
import shutil

import msgspec
import pytest
import torch
from helpers import build_small, files, labelled
from mutation import write_sealed
from safetensors import safe_open
from test_release import GOLDEN, RUNS, replay_goldens

import trainexport
from trainexport import ArtifactError, ops
from trainexport.artifact import checkpoint, versions
from trainexport.artifact.manifest import Manifest
from trainexport.artifact.reader import Artifact
from trainexport.artifact.signature import WRONG_SIZES
from trainexport.artifact.versions import Upgrade


def relu_as_clamp(graph):
    for node in graph["nodes"]:
        if node["op"] == "aten.relu.default":
            node["op"], node["args"]["min"] = "aten.clamp.default", 0


def rename_objective(manifest):
    if "objective" in manifest["recipe"]:
        manifest["recipe"]["loss"] = manifest["recipe"].pop("objective")


@pytest.fixture
def version_2(monkeypatch):
    """It has no relu, and it calls "loss" what version 1 might have called "objective"."""
    monkeypatch.setattr(versions, "NEWEST_READABLE", 2)
    steps = [Upgrade(2, "graph", relu_as_clamp), Upgrade(2, "manifest", rename_objective)]
    monkeypatch.setattr(versions, "UPGRADES", steps)


def edit_manifest(folder, old, new):
    text = (folder / "manifest.json").read_text()
    assert old in text
    write_sealed(folder, "manifest.json", text.replace(old, new, 1).encode())


def operators_of(folder):
    return {node.op for node in Artifact(folder).graph("step").nodes}


def test_the_golden_files_replay_after_an_upgrade(version_2):
    before = files(GOLDEN)
    assert b"aten.relu.default" in before["images/artifact/graphs/step.json"]
    assert "aten.relu.default" not in operators_of(GOLDEN / "images/artifact")
    replay_goldens(GOLDEN, RUNS)
    assert files(GOLDEN) == before


def test_a_backend_added_to_an_older_artifact_keeps_its_version_id_and_checkpoints(version_2, out, cli):
    shutil.copytree(GOLDEN / "images/artifact", out)
    shutil.rmtree(out / "onnx")
    old = json.loads((out / "manifest.json").read_text())
    del old["onnx"]
    old["files"] = {name: file for name, file in old["files"].items() if (out / name).exists()}
    old["recipe"]["objective"] = old["recipe"].pop("loss")
    (out / "manifest.json").write_text(json.dumps(old))
    code, text = cli("onnx", out)
    assert code == 0, text
    new = json.loads((out / "manifest.json").read_text())
    assert new.pop("onnx") and new.pop("files").items() > old.pop("files").items()
    for signature in new["signatures"].values():
        signature["guards"] = [each for each in signature["guards"] if not each["problem"].startswith(WRONG_SIZES)]
    assert new == old
    assert Artifact(out).manifest.recipe.loss == old["recipe"]["objective"]
    trainer = trainexport.load(out, backend="onnx")
    assert trainer.load_checkpoint(GOLDEN / "images/checkpoint.safetensors") == {"step": 3}


def test_a_step_is_not_taken_by_a_file_of_its_own_version(version_2, out):
    shutil.copytree(GOLDEN / "images/artifact", out)
    edit_manifest(out, '"version": 1', '"version": 2')
    assert "aten.relu.default" in operators_of(out)


def test_a_file_too_damaged_to_upgrade_is_named(version_2, out):
    shutil.copytree(GOLDEN / "text/artifact", out)
    edit_manifest(out, '"recipe"', '"receipt"')
    with pytest.raises(ArtifactError, match=r"manifest.json.*cannot be upgraded to version 2"):
        Artifact(out)


@pytest.mark.parametrize(
    ("version", "message"),
    [("3", "version 3, and this trainexport reads versions up to 2. Upgrade"), ("0", "0 is not a format version")],
)
def test_a_version_outside_the_range_is_refused(version_2, out, version, message):
    shutil.copytree(GOLDEN / "text/artifact", out)
    edit_manifest(out, '"version": 1', f'"version": {version}')
    with pytest.raises(ArtifactError, match=message):
        Artifact(out)


def saved_header(trainer, path):
    trainer.save_checkpoint(path)
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["trainexport"])


def test_an_artifact_gets_the_lowest_version_with_its_operators(version_2, monkeypatch, tmp_path):
    monkeypatch.setattr(ops, "lowest_version", lambda used: 2 if "aten.tanh.default" in set(used) else 1)
    assert Artifact(build_small(tmp_path / "plain", torch.nn.Linear(5, 3))).manifest.version == 1
    assert Artifact(build_small(tmp_path / "new")).manifest.version == 2
    trainer = trainexport.load(tmp_path / "new")
    trainer.step(*labelled())
    header = saved_header(trainer, tmp_path / "checkpoint")
    assert header["version"] == 1 and header.keys() == {"format", "version", "artifact", "sha256"}


def test_every_operator_is_of_a_readable_version():
    assert max(row.since for row in ops.rows()) <= versions.NEWEST_READABLE
    assert all(versions.OLDEST_READABLE < step.to <= versions.NEWEST_READABLE for step in versions.UPGRADES)
    assert [step.to for step in versions.UPGRADES] == sorted(step.to for step in versions.UPGRADES)


def test_a_newer_checkpoint_is_refused_whatever_artifacts_are_readable(version_2, monkeypatch, tmp_path):
    trainer = trainexport.load(GOLDEN / "text/artifact")
    with monkeypatch.context() as later:
        later.setattr(checkpoint, "VERSION", 2)
        trainer.save_checkpoint(tmp_path / "checkpoint")
        trainer.load_checkpoint(GOLDEN / "text/checkpoint.safetensors")
    with pytest.raises(ArtifactError, match=r"version 2, which is newer\. Upgrade trainexport"):
        trainer.load_checkpoint(tmp_path / "checkpoint")


@pytest.mark.parametrize("kind", [Manifest, checkpoint.Header])
def test_every_stored_field_is_explained(kind):
    unexplained = [
        f"{name}.{field}"
        for name, record in msgspec.json.schema(kind)["$defs"].items()
        for field in record["properties"].keys() - {"is"}
        if not re.search(rf"(?m)^ +{field}: \S", record.get("description", ""))
    ]
    assert not unexplained
