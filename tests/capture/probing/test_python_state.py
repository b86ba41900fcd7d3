"""What a model does in Python, a graph would keep as it was on the first call."""

import contextlib
import itertools
from types import SimpleNamespace

import pytest
import torch
from helpers import build_small, cross_entropy, labelled
from torch import nn

import trainexport
from trainexport import BuildError, BuildWarning

calls = 0


class WarmUp(nn.Linear):
    calls = 0

    def __init__(self, where):
        super().__init__(5, 3)
        self.where, self.ticks, self.history = where, itertools.count(), []
        self.table, self.config = {"calls": 0}, SimpleNamespace(calls=0)

    def forward(self, x):
        global calls
        calls += self.where == "test_python_state.calls"
        WarmUp.calls += self.where == "WarmUp.calls"
        self.table["calls"] += self.where == "table.calls"
        self.config.calls += self.where == "config.calls"
        self.history += [1] * (self.where == "history")
        count = next(self.ticks) if self.where == "ticks" else self.table["calls"] + self.config.calls
        return super().forward(x) * (1.0 if count + calls + WarmUp.calls + len(self.history) < 500 else 0.3)


@pytest.mark.parametrize("where", ["WarmUp.calls", "test_python_state.calls", "ticks"])
def test_a_counter_is_refused_if_it_is_not_kept_in_the_models_own_objects(where, out):
    model = WarmUp(where)
    with pytest.raises(BuildError, match=f"'{where}' of .* changes at every call"):
        build_small(out, model)
    assert model.table["calls"] == model.config.calls == 0


def assert_same_losses(out, model, scales=(1, 1, 1, 1)):
    trainer = trainexport.load(build_small(out, model, optimizer={"name": "sgd", "lr": 0.0}))
    for scale in scales:
        x, y = labelled()
        assert trainer.step(x * scale, y).loss == pytest.approx(cross_entropy(model, x * scale, y).item(), rel=1e-5)


@pytest.mark.parametrize("where", ["table.calls", "config.calls"])
def test_a_counter_in_the_models_own_objects_becomes_state(where, out):
    model = WarmUp(where)
    model.table["calls"] = 497
    assert_same_losses(out, model)


def test_an_attribute_that_appears_on_the_second_call_is_followed(out):
    class Late(nn.Linear):
        def forward(self, x):
            setattr(self, "second" if hasattr(self, "first") else "first", 1)
            return super().forward(x) * (2 if hasattr(self, "second") else 1)

    assert_same_losses(out, Late(5, 3))


def test_a_growing_list_draws_a_warning(out):
    model = WarmUp("history")
    with pytest.warns(BuildWarning, match="'history' of .* grows"):
        build_small(out, model)
    assert model.history == []


@pytest.mark.parametrize("read", [lambda value: value, torch.Tensor.item])
def test_a_branch_on_a_value_is_followed_in_a_try_block_too(read, out):
    class Rescales(nn.Linear):
        def forward(self, x):
            with contextlib.suppress(RuntimeError):
                if read(x.abs().max()) > 8:
                    x = x / x.abs().max()
            return super().forward(x)

    assert_same_losses(out, Rescales(5, 3), scales=(1, 100))


def test_logits_whose_class_axis_is_in_doubt_draw_a_warning(out):
    with pytest.warns(BuildWarning, match="classes are on axis 1"):
        trainexport.build(nn.Conv1d(4, 3, 1), out, (torch.randn(6, 4, 3),), loss="cross_entropy", optimizer="sgd")
