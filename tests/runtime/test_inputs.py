import numpy as np
import pytest
import torch
from helpers import labelled, snapshot
from torch import nn

import trainexport
from cases.oracle import assert_close, assert_trains_as_eager
from trainexport import ArtifactError, InputError


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.head = nn.Embedding(11, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)
        self.drop = nn.Dropout(0.2)

    def forward(self, ids):
        return self.head(self.drop(self.norm(self.table(ids).mean(1))))


def tagged(rows=6):
    return torch.randint(11, (rows, 5)), torch.randint(3, (rows,))


RECIPE = {"optimizer": {"name": "adamw", "lr": 0.01}, "loss": "cross_entropy", "clip_grad_norm": 100.0, "outputs": True}


@pytest.fixture(scope="module", params=["fx", pytest.param("native", marks=pytest.mark.slow), "onnx"])
def built(request, tmp_path_factory):
    torch.manual_seed(0)
    model, backend = Tagger(), request.param
    extra = {} if backend == "fx" else {backend: True}
    return (
        model,
        trainexport.build(model, tmp_path_factory.mktemp("tagger") / "a", tagged()[:1], **RECIPE, **extra),
        backend,
    )


@pytest.mark.xdist_group("tagger")
def test_each_backend_matches_eager_with_dropout_at_any_batch_size(built):
    model, path, backend = built
    eager = Tagger()
    optimizer, batches = torch.optim.AdamW(eager.parameters(), lr=0.01), [tagged(n) for n in (6, 2, 17, 5000, 3)]
    trainer = trainexport.load(path, backend=backend)
    assert_trains_as_eager(
        trainer, eager, optimizer, batches, lambda m, x, y: nn.functional.cross_entropy(m(x), y), draws=True
    )
    assert trainer.step(*tagged(4)).outputs.shape == (4, 3) and not torch.equal(model.head.weight, eager.head.weight)


@pytest.mark.xdist_group("tagger")
def test_a_bad_batch_is_named_and_changes_nothing(built, tmp_path):
    trainer, (x, y) = trainexport.load(built[1], backend=built[2]), tagged()
    trainer.step(x, y)
    before = snapshot(trainer, tmp_path)
    for batch, message in [
        ((x + 11, y), "ids from 0 to 10 in the layer 'table'"),
        ((x - 2**40, y), "'ids' holds values from"),
        ((x, y + 3), "class labels from 0 to 2"),
        ((x, y * 0 - 1), "class labels"),
        ((x.float(), y), "of int64, and found a (tensor|NumPy array) of float32"),
        ((x[:, :3], y), r"shape \[batch, 5\]"),
        ((x, y[:2]), "batch is 6"),
        ((x[:0], y[:0]), "at least 2"),
        ((x,), "missing"),
        ((x, y, y), "too many"),
        ((x.tolist(), y), "a list"),
        ((None, y), "None"),
    ]:
        for call in (trainer.step, trainer.gradients):
            with pytest.raises(InputError, match=message):
                call(*batch)
    trainer.gradients(x, y), trainer.evaluate(x, y), trainer.predict(x)
    assert snapshot(trainer, tmp_path) == before


@pytest.mark.xdist_group("tagger")
def test_numpy_and_strided_inputs_give_the_same_step(built):
    x, y = tagged()
    frozen = x.numpy().astype(">i8")
    frozen.flags.writeable = False
    forms = [x, x.t().contiguous().t(), np.asfortranarray(x.numpy()), x.numpy()[::-1].copy()[::-1], frozen]
    losses = {float(trainexport.load(built[1], backend=built[2]).step(form, target=y.numpy()).loss) for form in forms}
    assert len(losses) == 1


def test_the_callers_modes_do_not_reach_the_step(small):
    x, y = labelled()
    expected = trainexport.load(small).step(x, y).loss
    with torch.inference_mode():
        trainer = trainexport.load(small)
    with torch.autocast("cpu"), torch.no_grad():
        assert_close("loss", trainer.step(x.requires_grad_(), y).loss, expected, 0, 0)


def test_state_dict_is_a_copy_and_a_bad_one_changes_nothing(small, tmp_path):
    trainer = trainexport.load(small)
    weights, before = trainer.state_dict(), snapshot(trainer, tmp_path)
    weights["0.weight"].zero_()
    for bad, message in [
        (weights | {"4.bias": torch.zeros(9)}, "shape"),
        (weights | {"4.bais": 1}, "Did you mean"),
        ({}, "lacks"),
    ]:
        with pytest.raises(InputError, match=message):
            trainer.load_state_dict(bad)
    assert snapshot(trainer, tmp_path) == before
    trainer.load_state_dict(weights)
    assert not trainer.state_dict()["0.weight"].any()


def test_what_is_not_there_is_a_clear_error(small):
    for options, message in [
        ({"backend": "native"}, "trainexport compile"),
        ({"backend": "onnx"}, "trainexport onnx"),
        ({"device": "cuda:99"}, "Cannot use the device"),
    ]:
        with pytest.raises(ArtifactError, match=message):
            trainexport.load(small, **options)
