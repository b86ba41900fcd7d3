"""Ways in which one tensor follows another without the graph's knowing."""

import pytest
import torch
from helpers import build_small, cross_entropy, labelled, small_model, twin
from torch import nn

import trainexport
from cases.oracle import assert_close, assert_trains_as_eager
from trainexport import ArtifactError, BuildError


class Sharing(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way, self.first, self.second = way, nn.Linear(8, 8), nn.Linear(8, 8)
        self.register_buffer("history", torch.ones(4, 8))
        view = self.first.weight.detach()
        self.read = (lambda: view) if way == "closure" else lambda: 0
        if way == "transposed":
            self.second.weight = nn.Parameter(self.first.weight.t())
        elif way == "data":
            self.second.weight.data = self.first.weight.data
        elif way == "attribute":
            self.view = view
        elif way in ("written slice", "constant slice"):
            self.view = self.history[:1]
        elif way == "columns":
            self.first.weight, self.second.weight = map(nn.Parameter, (torch.randn(8, 16) / 4).chunk(2, dim=1))

    def forward(self, x):
        if self.way == "written slice":
            self.view.mul_(0.9)
        elif self.way in ("attribute", "constant slice"):
            x = x + self.view.sum(0)
        return self.second(self.first(x + self.history.mean(0))) + (self.read() * torch.ones(8, 8)).sum(0)


@pytest.mark.parametrize("way", ["transposed", "data", "attribute", "closure", "written slice"])
def test_shared_memory_that_training_changes_is_refused(way, out):
    with pytest.raises(BuildError, match=r"'1\.(first\.weight|history)' and .* share memory"):
        build_small(out, small_model(Sharing(way)))


@pytest.mark.parametrize("way", ["constant slice", "columns"])
def test_shared_memory_that_ties_nothing_is_fine(way, out):
    model = small_model(Sharing(way))
    trainer = trainexport.load(build_small(out, model, optimizer="adamw"))
    assert_trains_as_eager(trainer, *twin(model), [labelled(), labelled()], cross_entropy)


class Merging(nn.Linear):
    """Its adapter starts at zero, so that at first the merging changes nothing."""

    def __init__(self):
        super().__init__(5, 3)
        self.weight.requires_grad_(False)
        self.adapter, self.merged = nn.Parameter(torch.zeros(3, 5)), False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += -self.adapter.data if mode else self.adapter.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.adapter.t())


class Caching(nn.Linear):
    def train(self, mode=True):
        self.cached = None if mode else self.weight.detach().tanh()
        return super().train(mode)

    def forward(self, x):
        return x @ (self.weight.tanh() if self.training else self.cached).t() + self.bias


@pytest.mark.parametrize("make", [Merging, lambda: Caching(5, 3)])
def test_what_eval_computes_from_the_weights_is_not_frozen_in(make, out):
    model, (x, y) = make(), labelled()
    trainer = trainexport.load(build_small(out, model))
    assert_close("the loss", trainer.step(x, y).loss, cross_entropy(model, x, y))
    with pytest.raises(ArtifactError, match=r"eval\(\) computes something from its weights"):
        trainer.predict(x)
