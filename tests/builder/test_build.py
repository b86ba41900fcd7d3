import copy
import random
import zipfile

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import build_small, cross_entropy, files, labelled, small_model, twin
from torch import nn

import trainexport
from cases import hard_models
from cases.oracle import assert_close, assert_trains_as_eager
from trainexport import ArtifactError, BuildError, BuildWarning, InputError
from trainexport.artifact.reader import Artifact

BATCH = ({0: torch.export.Dim("batch")},)
LOSSES = {
    "cross_entropy": ((6, 5), lambda: torch.randint(3, (6,)), F.cross_entropy),
    "cross_entropy over time": ((6, 4, 5), lambda: torch.randint(3, (6, 4)), lambda o, y: F.cross_entropy(o.mT, y)),
    "mse": ((6, 5), lambda: torch.randn(6, 3), F.mse_loss),
    "l1": ((6, 5), lambda: torch.randn(6, 3), F.l1_loss),
    "bce_with_logits": ((6, 5), lambda: torch.rand(6, 3), F.binary_cross_entropy_with_logits),
    "callable": ((6, 5), lambda: torch.randint(3, (6,)), nn.CrossEntropyLoss(torch.rand(3), label_smoothing=0.1)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_attached_losses(name, out):
    shape, target, function = LOSSES[name]
    model, loss = small_model(), function if name == "callable" else name.split()[0]
    trainexport.build(model, out, (torch.randn(shape),), loss=loss, target=target(), optimizer="adamw")
    batches = [(torch.randn(shape)[:n], target()[:n]) for n in (6, 2, 1)]
    assert_trains_as_eager(trainexport.load(out), *twin(model), batches, lambda m, x, y: function(m(x), y))


@pytest.mark.parametrize("saved", [False, True])
def test_program_with_ties_batchnorm_and_dropout(saved, out, tmp_path):
    model = small_model(nn.BatchNorm1d(8), nn.Dropout(0.4), nn.Linear(8, 8), nn.Linear(8, 8))
    model[4].weight = model[3].weight
    source = torch.export.export(model, labelled()[:1], dynamic_shapes=BATCH)
    if saved:
        torch.export.save(source, source := tmp_path / "model.pt2")
    trainexport.build(source, out, loss="cross_entropy", optimizer=torch.optim.AdamW(model.parameters()))
    trainer, (eager, optimizer) = trainexport.load(out), twin(model)
    assert_trains_as_eager(trainer, eager, optimizer, [labelled(n) for n in (6, 9, 2)], cross_entropy, draws=True)
    x, y = labelled()
    trainer.copy_to(eager)
    assert_close("evaluate", trainer.evaluate(x, y).loss, cross_entropy(eager.eval(), x, y))
    assert_close("predict", trainer.predict(x[:1]), eager(x[:1]))
    with pytest.raises(InputError, match="at least 2"):
        trainer.step(x[:1], y[:1])
    assert Artifact(out).manifest.verification.against == "program"


class OwnMode(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (2 if self.training else 1)


def test_eval_mode_that_a_program_cannot_give_needs_a_second_program(out):
    model, (x, y) = OwnMode(5, 3), labelled()
    program = torch.export.export(model, (x,), dynamic_shapes=BATCH)
    trainexport.build(program, out, loss="cross_entropy", optimizer="sgd")
    with pytest.raises(ArtifactError, match="eval_source"):
        trainexport.load(out).evaluate(x, y)
    second = torch.export.export(model.eval(), (x,), dynamic_shapes=BATCH)
    trainexport.build(program, out, loss="cross_entropy", optimizer="sgd", eval_source=second)
    assert_close("predict", trainexport.load(out).predict(x), model(x))


def test_static_program_says_how_to_export_again(out):
    with pytest.warns(BuildWarning, match="dynamic_shapes"):
        trainexport.build(
            torch.export.export(small_model(), labelled()[:1]), out, loss="cross_entropy", optimizer="sgd"
        )
    with pytest.raises(InputError, match=r"torch\.export\.Dim"):
        trainexport.load(out).step(*labelled(4))


def test_build_leaves_everything_as_it_found_it_and_repeats_its_bytes(tmp_path):
    model = small_model(nn.BatchNorm1d(8), nn.Dropout())
    optimizer = torch.optim.AdamW(model.parameters())
    cross_entropy(model, *labelled()).backward()
    optimizer.step()

    def everything():
        state = (model.state_dict(), [p.grad for p in model.parameters()], optimizer.state_dict()["state"])
        return copy.deepcopy((*state, torch.get_rng_state(), np.random.get_state()[1], random.getstate()[1]))

    before = everything()
    build_small(tmp_path / "first", model, optimizer=optimizer)
    torch.testing.assert_close(everything(), before, rtol=0, atol=0)
    assert all(layer.training for layer in model.modules())
    torch.manual_seed(5)
    build_small(tmp_path / "second", model, optimizer=optimizer)
    assert files(tmp_path / "first") == files(tmp_path / "second")
    assert not [
        name for name, data in files(tmp_path / "first").items() if __file__.rpartition("/")[0].encode() in data
    ]


class OnePercentOff(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * (1.01 if torch.compiler.is_compiling() else 1.0)


class Sly(nn.Module):
    def forward(self, x):
        return OnePercentOff.apply(x)


def test_check_catches_one_percent_through_dropout_and_keeps_the_old_artifact(out):
    before = files(build_small(out))
    with pytest.raises(BuildError, match=r"the gradient of '0\.weight'"):
        build_small(out, small_model(Sly(), nn.Dropout()))
    assert files(out) == before and [path.name for path in out.parent.iterdir()] == [out.name]


def test_other_folders_are_never_overwritten(out):
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    with pytest.raises(BuildError, match="not an artifact"):
        build_small(out)
    assert files(out) == {"notes.txt": b"mine"}


def test_missing_gradients_are_explained(out):
    def middle(m, h):
        return hard_models.AddListed.apply(h, [m.listed, m.listed]) + m.stopped.detach()

    parts = {name: nn.Parameter(torch.ones(4)) for name in ("listed", "stopped", "spare")}
    model, make_batch = hard_models.net(middle, **parts)
    with pytest.warns(BuildWarning) as caught:
        trainexport.build(model.eval(), out, make_batch(0), optimizer="sgd")
    text = "\n".join(str(each.message) for each in caught)
    for expected in (
        "'listed' (handed to AddListed",
        "*args",
        "'stopped' (behind no_grad",
        "'spare' (unused",
        "eval mode",
    ):
        assert expected in text


def test_frozen_layers_cost_no_backward_work_and_no_state(out):
    model = small_model()
    model[0].requires_grad_(False)
    artifact = Artifact(build_small(out, model))
    assert {node.layer for node in artifact.graph("step").nodes if node.phase == "backward"} <= {"", "2"}
    assert not [key for key in artifact.manifest.state if key.endswith("/0.weight")]


class Deep(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(5, 256), nn.GELU(), nn.Linear(256, 5)) for _ in range(6))

    def forward(self, x):
        for block in self.blocks:
            x = x + self.call(block, x)
        return x


def test_activation_checkpointing_keeps_its_memory_saving(tmp_path):
    def activations(call):
        path = build_small(tmp_path / "artifact", Deep(call))
        memory = trainexport.inspect(path, batch_size=1000)["memory"]
        return memory["peak"] - memory["resting"]

    saving = activations(lambda block, x: hard_models.checkpoint(block, x, use_reentrant=False))
    assert saving < 0.4 * activations(lambda block, x: block(x))


def test_usual_mistakes_get_an_answer(out, tmp_path):
    model, (x, y) = small_model(), labelled()
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    with zipfile.ZipFile(tmp_path / "script.pt", "w") as archive:  # torch 2.16 can no longer write one
        for name in ("data.pkl", "code/__torch__.py", "constants.pkl", "version"):
            archive.writestr(f"script/{name}", "")
    (tmp_path / "cut.pt2").write_bytes((tmp_path / "weights.pt").read_bytes()[:200])
    usual = {"source": model, "args": (x,), "loss": "cross_entropy", "target": y, "optimizer": "sgd"}
    for change, answer in [
        ({"source": model.state_dict()}, "state dict"),
        ({"source": tmp_path / "weights.pt"}, "state dict"),
        ({"source": tmp_path / "script.pt"}, "TorchScript"),
        ({"source": tmp_path / "cut.pt2"}, "cut-off"),
        ({"loss": None, "target": None}, "floating-point scalar"),
        ({"loss": "crossentropy"}, "Did you mean 'cross_entropy'"),
        ({"source": small_model().requires_grad_(False)}, "nothing to train"),
        ({"optimizer": torch.optim.SGD(small_model().parameters())}, "not parameters of this model"),
        ({"optimizer": None}, "Expected an optimizer"),
        ({"args": (x[:, :2],)}, "fails on the example"),
    ]:
        with pytest.raises(BuildError, match=answer):
            trainexport.build(out=out, **usual | change)
    assert not out.exists()


def test_an_attached_target_shares_the_inputs_batch(out):
    model, ids = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9)), torch.randint(9, (3, 5))
    free = (dict.fromkeys((0, 1), torch.export.Dim.AUTO),)
    trainexport.build(model, out, (ids,), loss="cross_entropy", target=ids, optimizer="sgd", dynamic_shapes=free)
    with pytest.raises(trainexport.InputError, match="batch is 3 in"):
        trainexport.load(out).step(ids, ids[:2])
