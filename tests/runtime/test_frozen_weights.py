"""Frozen weights stay in the file, and what training changes goes in and out without them."""

import copy
import shutil
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import build_small, files, labelled, python, small_model, snapshot
from language_models import FREE, Adapted, text
from safetensors.torch import load_file
from torch import nn

import trainexport
from cases.oracle import assert_close, weights_of
from trainexport.backends.onnx import inference

ADAPTER = {"narrow.weight", "widen.weight"}
pytestmark = pytest.mark.filterwarnings("ignore:.*frozen matrices are stored")


class Predictor(Adapted):
    def forward(self, ids):
        return self.logits(ids)[:, -1]


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    ids, labels = text(2, 6, ignored=0)
    options = {"loss": "cross_entropy", "target": labels[:, 0], "dynamic_shapes": (FREE,), "optimizer": "adamw"}
    return trainexport.build(
        Predictor(), tmp_path_factory.mktemp("packed") / "a", (ids,), frozen="int4", onnx=True, **options
    )


def trained(path, backend="fx"):
    trainer, (ids, labels) = trainexport.load(path, backend=backend), text(3, 5, ignored=0)
    trainer.step(ids, labels[:, 0])
    return trainer


@pytest.mark.parametrize("backend", ["fx", "onnx"])
def test_the_adapter_goes_out_and_in_without_reading_a_frozen_weight(packed, backend, monkeypatch):
    first, second = trained(packed, backend), trainexport.load(packed, backend=backend)
    read, usual = [], type(first._runner).read
    monkeypatch.setattr(type(first._runner), "read", lambda runner, key: read.append(key) or usual(runner, key))
    adapter = first.state_dict(trainable=True)
    second.load_state_dict(adapter, strict=False)
    assert adapter.keys() == ADAPTER and not [key for key in read if key.startswith("packed/")]
    assert all(torch.equal(tensor, weights_of(second)[name]) for name, tensor in weights_of(first).items())


def test_what_training_changes_includes_statistics(out):
    model = small_model(nn.BatchNorm1d(8, affine=False))
    model[0].requires_grad_(False)
    found = trainexport.load(build_small(out, model)).state_dict(trainable=True)
    assert found.keys() == model.state_dict().keys() - {"0.weight", "0.bias"}


def test_a_part_needs_strict_false_and_still_its_right_names(packed):
    trainer = trainexport.load(packed)
    with pytest.raises(trainexport.InputError, match="pass strict=False"):
        trainer.load_state_dict(trainer.state_dict(trainable=True))
    with pytest.raises(trainexport.InputError, match=r"narow\.weight"):
        trainer.load_state_dict({"narow.weight": torch.zeros(2, 40)}, strict=False)


@pytest.mark.parametrize("backend", ["fx", "onnx"])
def test_a_packed_weight_takes_only_the_values_that_it_has(packed, backend, tmp_path):
    trainer = trained(packed, backend)
    before, weights = snapshot(trainer, tmp_path), weights_of(trainer)
    trainer.load_state_dict(weights)
    with pytest.raises(trainexport.InputError, match=r"up\.weight.* in fewer bits"):
        trainer.load_state_dict({name: weights[name] + 1 for name in ("widen.weight", "up.weight")}, strict=False)
    assert snapshot(trainer, tmp_path) == before


@pytest.mark.parametrize("backend", ["fx", "onnx"])
def test_replacing_a_mapped_weight_changes_neither_the_file_nor_another_trainer(backend, out):
    model, batch = small_model(), labelled()
    model[0].requires_grad_(False)
    before = files(build_small(out, model, onnx=True))
    one, other = (trainexport.load(out, backend=backend) for _ in range(2))
    loss = float(other.evaluate(*batch).loss)
    one.load_state_dict({"0.weight": torch.ones(8, 5)}, strict=False)
    assert float(one.evaluate(*batch).loss) != loss == float(other.evaluate(*batch).loss) and files(out) == before
    build_small(out)  # a new artifact takes the folder's place
    assert float(other.evaluate(*batch).loss) == loss


@pytest.mark.parametrize("backend", ["fx", "onnx"])
def test_a_trainer_holds_no_graph_as_objects_and_needs_no_folder_for_a_first_call(packed, backend, tmp_path):
    paths = shutil.copytree(packed, tmp_path / "copy"), packed
    trainer, other = (trainexport.load(path, backend=backend) for path in paths)
    shutil.rmtree(tmp_path / "copy")
    ids, labels = text(2, 4, ignored=0)
    assert trainer.step(ids, labels[:, 0]).loss == other.step(ids, labels[:, 0]).loss
    assert np.array_equal(trainer.predict(ids), other.predict(ids))
    assert not trainer._artifact._graphs


_UNMAPPED_GROWTH = """
import re, sys, numpy as np, trainexport
def unmapped(): return int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
def stepped():
    trainer = trainexport.load(sys.argv[1], backend=sys.argv[2])
    trainer.step(np.ones((2, 2000), np.float32), np.ones(2, np.int64))
    return trainer
first, before = stepped(), unmapped()
second = stepped()
print(unmapped() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_second_trainer_has_no_copy_of_the_frozen_weights(out):
    model = nn.Sequential(nn.Linear(2000, 5000).requires_grad_(False), nn.Linear(5000, 2))
    batch = {"args": (torch.randn(2, 2000),), "target": torch.tensor([0, 1])}
    trainexport.build(model, out, **batch, loss="cross_entropy", optimizer="sgd", onnx=True)
    for backend in ("fx", "onnx"):
        assert int(python(_UNMAPPED_GROWTH, out, backend)) < model[0].weight.nbytes / 4


_GROWTH_OVER_LENGTHS = """
import re, sys, numpy as np, trainexport
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
def step(length): trainer.step(np.ones((16, length), np.int64), np.ones(16, np.int64))
trainer = trainexport.load(sys.argv[1], backend="onnx")
step(8)
start = peak()
step(160)
longest = peak()
for length in np.random.default_rng(0).permutation(np.arange(100, 159)):
    step(length)
print((peak() - longest) / (longest - start))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_onnx_runtime_does_not_grow_with_each_new_length(packed):
    """Its allocator may leave gaps, but 59 more lengths must not take as much as half of one step again."""
    assert float(python(_GROWTH_OVER_LENGTHS, packed)) < 0.5


def test_the_command_writes_the_adapter_or_the_whole_rounded_model(packed, cli, tmp_path):
    trainer = trained(packed)
    trainer.save_checkpoint(tmp_path / "run")
    for flags, expected in (((), trainer.state_dict()), (("--trainable",), trainer.state_dict(trainable=True))):
        assert cli("weights", packed, "--checkpoint", "run", "-o", "weights", *flags)[0] == 0
        found = load_file(tmp_path / "weights")
        assert found.keys() == expected.keys() and all(torch.equal(found[name], expected[name]) for name in found)


def test_inspect_names_the_packed_weights(packed, cli):
    code, printed = cli("inspect", packed)
    assert code == 0 and "frozen" in printed
    assert cli("verify", packed)[0] == 0


@pytest.mark.parametrize("is_large", [False, True])
def test_the_inference_model_needs_only_its_input(is_large, packed, cli, tmp_path, monkeypatch):
    if is_large:
        monkeypatch.setattr(inference, "_MOST_INSIDE", 0)
    trainer, model, (ids, _) = trained(packed), Predictor(), text(4, 3)
    trainer.save_checkpoint(tmp_path / "run")
    model.load_state_dict(trainer.state_dict())
    assert cli("inference", packed, "--checkpoint", "run", "-o", "model.onnx")[0] == 0
    assert (tmp_path / "model.onnx.data").exists() == is_large
    found = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["output"], {"ids": ids.numpy()})
    assert_close("the logits", np.asarray(found[0]), model(ids), relative=1e-5)


def test_the_inference_model_of_an_artifact_without_onnx(out, cli, tmp_path):
    model, (x, _) = small_model(nn.BatchNorm1d(8), nn.Dropout()), labelled()
    before = files(build_small(out, model))
    assert cli("inference", out, "-o", "model.onnx")[0] == 0 and files(out) == before
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (name,) = (each.name for each in session.get_inputs())
    assert_close("the output", session.run(None, {name: x.numpy()})[0], copy.deepcopy(model).eval()(x), relative=1e-5)
