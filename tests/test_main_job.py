"""Convolution, attention and every optimizer, on each backend. One model holds them all, so that it compiles once."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import trainexport
from cases.oracle import assert_close, assert_gradients, assert_same_state, same_draws, weights_of
from trainexport.artifact.reader import Artifact
from trainexport.ops.definitions import OPTIMIZERS

KINDS = {
    "SGD": {"momentum": 0.9}, "Adam": {"amsgrad": True}, "Adagrad": {}, "Adadelta": {"lr": 1.0}, "Adamax": {},
    "NAdam": {}, "RAdam": {}, "RMSprop": {"centered": True}, "Adafactor": {}, "Muon": {},
}  # fmt: skip


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.GELU(), nn.AvgPool2d(2), nn.Conv2d(8, 8, 2)
        )
        self.norm, self.project, self.drop = nn.LayerNorm(8), nn.Linear(8, 24, bias=False), nn.Dropout(0.1)
        self.branches = nn.ModuleDict({kind: nn.Linear(8, 8, bias=False) for kind in KINDS})
        self.head = nn.Linear(8, 4)

    def forward(self, images):
        tokens = self.stem(images).flatten(2).mT
        query, key, value = self.project(self.norm(tokens)).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)
        pooled = self.drop(tokens + attended).mean(1)
        return self.head(sum(branch(pooled).tanh() for branch in self.branches.values()))


def optimizers(model):
    rest = [parameter for name, parameter in model.named_parameters() if not name.startswith("branches.")]
    own = [getattr(optim, kind)(model.branches[kind].parameters(), **{"lr": 0.01, **KINDS[kind]}) for kind in KINDS]
    return [optim.AdamW(rest, lr=0.01), *own]


def batch(rows):
    return torch.randn(rows, 3, 8, 8), torch.randint(4, (rows,))


@pytest.mark.parametrize("backend", ["fx", "onnx", pytest.param("native", marks=pytest.mark.compiled)])
def test_it_trains_as_eager_does(backend, out):
    model, (x, y) = Mixed(), batch(6)
    extra = {} if backend == "fx" else {backend: True}
    trainexport.build(model, out, (x,), loss="cross_entropy", target=y, optimizer=optimizers(model), **extra)
    used = {node.op for node in Artifact(out).graph("step").nodes}
    assert {*OPTIMIZERS, "trainexport.attention_backward", "aten.convolution_backward.default"} <= used
    trainer, eager = trainexport.load(out, backend=backend), optimizers(model)
    for step, rows in enumerate([6, 6, 3, 9, 6, 2, 6, 7]):  # RAdam changes its rule at the sixth
        (x, y), before = batch(rows), weights_of(trainer)
        model.load_state_dict(before)
        model.zero_grad()
        with same_draws(step):
            (loss := F.cross_entropy(model(x), y)).backward()
        assert_gradients(trainer.gradients(x, y), model)
        assert_close("the loss", trainer.step(x, y).loss, loss, relative=1e-5)
        for each in eager:
            each.step()
        # Muon's update is in bfloat16, where a gradient's last bit moves it by percents, so it is compared apart.
        found, key, muon = weights_of(trainer), "branches.Muon.weight", model.branches["Muon"].weight
        assert_close(key, found[key] - before[key], muon - before[key], relative=0.05)
        muon.data.copy_(found[key])
        assert_same_state(found, model, before)
    model.load_state_dict(weights_of(trainer))
    assert_close("the prediction", trainer.predict(x), model.eval()(x))
