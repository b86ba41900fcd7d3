"""The ONNX files by themselves, driven by the manual's recipe, refuse every batch that Python refuses."""

import itertools
import json

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import build_small, labelled, small_model
from safetensors.numpy import load_file
from torch import nn

import trainexport
from trainexport.artifact.signature import WRONG_SIZES
from trainexport.builder.backend_check import add_backend


class Bare:
    def __init__(self, path, entry="step"):
        manifest, stored = json.loads((path / "manifest.json").read_text()), load_file(path / "weights.safetensors")
        self.model, self.guards = manifest["onnx"]["models"][entry], manifest["signatures"]["train"]["guards"]
        self.session = onnxruntime.InferenceSession(path / self.model["file"])
        state = {
            key: stored.get(key, np.zeros(each["shape"], each["dtype"])) for key, each in manifest["state"].items()
        }
        self.state = {name: state[key] for name, (role, key) in self.model["inputs"].items() if role == "state"}

    def problem(self, **batch):
        """That of the batch's fault, or None. The state must change exactly if there is none."""
        names = list(self.model["outputs"])
        found = dict(zip(names, self.session.run(names, self.state | batch), strict=True))
        is_unchanged = all(np.array_equal(found[new], self.state[old]) for new, old in self.model["feeds"].items())
        assert is_unchanged == bool(found["fault"]) or not self.model["feeds"]
        return self.guards[found["fault"] - 1]["problem"] if found["fault"] else None


def rows(count, labels=None):
    x, y = labelled(count)[0], labelled(count if labels is None else labels)[1]
    return {"input": x.numpy(), "target": y.numpy()}


@pytest.mark.parametrize("entry", ["step", "gradients"])
def test_one_row_through_batch_norm_and_one_target_for_many_rows(entry, out):
    bare = Bare(build_small(out, small_model(nn.BatchNorm1d(8)), accumulate=2, onnx=True), entry)
    assert bare.problem(**rows(4)) is None
    assert bare.problem(**rows(1)).startswith(f"{WRONG_SIZES} batch must be at least 2.")
    assert bare.problem(**rows(0)).startswith(f"{WRONG_SIZES} batch must be at least 2.")
    assert bare.problem(**rows(4, labels=1)) == f"{WRONG_SIZES} 'target' must have shape [batch]."
    assert "class labels" in bare.problem(**rows(4) | {"target": np.full(4, 7)})


class Pairs(nn.Linear):
    def forward(self, x, y):
        hidden = super().forward(x.reshape(x.shape[0], -1, 2)).reshape(x.shape)
        return (hidden[:, 1:] - y).square().mean()


def test_it_agrees_with_python_on_ranges_constraints_and_computed_sizes(out):
    batch, length = torch.export.Dim("batch", max=3), torch.export.Dim("length", min=4, max=8)
    shapes = {0: batch, 1: length}, {0: batch, 1: length - 1}
    trainexport.build(
        Pairs(2, 2), out, (torch.ones(2, 6), torch.ones(2, 5)), dynamic_shapes=shapes, onnx=True, optimizer="sgd"
    )
    bare, trainer, taken = Bare(out), trainexport.load(out), 0
    for first, second, columns, fewer in itertools.product(range(5), (1, 2), range(1, 11), (0, 1)):
        x, y = np.ones((first, columns), np.float32), np.ones((second, columns - fewer), np.float32)
        if bare.problem(x=x, y=y):
            with pytest.raises(trainexport.InputError):
                trainer.step(x, y)
        else:
            taken += trainer.step(x, y).updated
    assert taken == 6


class Narrow(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3, dtype=torch.float16))

    def forward(self, x, y):
        hidden = x * self.weight
        return (hidden + y).square().mean(), hidden, x


def test_a_16_bit_input_that_is_returned_gives_a_fault_too(out):
    x, y = torch.ones(4, 3, dtype=torch.float16), torch.ones(4, 3)
    bare = Bare(trainexport.build(Narrow(), out, (x, y), optimizer="sgd", outputs=True, onnx=True))
    assert bare.problem(x=x[:2].numpy(), y=y[:3].numpy()) == f"{WRONG_SIZES} 'y' must have shape [batch, 3]."


def test_exporting_again_adds_no_guards(out):
    before = (build_small(out, onnx=True) / "manifest.json").read_bytes()
    add_backend(out, "onnx")
    assert (out / "manifest.json").read_bytes() == before


def test_an_inference_model_never_gives_the_results_of_zeros(out, cli, tmp_path):
    model, x = small_model(), labelled(9)[0]
    build_small(out, model, dynamic_shapes=({0: torch.export.Dim("batch", max=7)},), onnx=True)
    assert cli("inference", out, "-o", "model.onnx")[0] == 0
    output, fault = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["output", "fault"], {"input": x.numpy()})
    np.testing.assert_allclose(output, model(x).detach(), atol=1e-6)
    assert fault
