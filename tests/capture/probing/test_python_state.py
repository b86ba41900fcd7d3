"""What a model does in Python, a graph would keep as it was on the first call."""

import contextlib
import itertools
from types import SimpleNamespace

import pytest
import torch
from helpers import build_small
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


@pytest.mark.parametrize("where", ["table.calls", "config.calls", "WarmUp.calls", "test_python_state.calls", "ticks"])
def test_a_counter_is_refused_wherever_it_is_kept(where, out):
    model = WarmUp(where)
    with pytest.raises(BuildError, match=f"'{where}' of .* changes at every call"):
        build_small(out, model)
    assert model.table["calls"] == model.config.calls == 0


def test_an_attribute_that_appears_on_the_second_call_is_refused(out):
    class Late(nn.Linear):
        def forward(self, x):
            setattr(self, "second" if hasattr(self, "first") else "first", 1)
            return super().forward(x)

    with pytest.raises(BuildError, match=r"'second' of .* changes at every call"):
        build_small(out, Late(5, 3))


def test_a_growing_list_draws_a_warning(out):
    model = WarmUp("history")
    with pytest.warns(BuildWarning, match="'history' of .* grows"):
        build_small(out, model)
    assert model.history == []


@pytest.mark.parametrize("read", [lambda value: value, torch.Tensor.item])
def test_a_branch_on_a_value_cannot_hide_in_a_try_block(read, out):
    class Rescales(nn.Linear):
        def forward(self, x):
            with contextlib.suppress(RuntimeError):
                if read(x.abs().max()) > 8:
                    x = x / x.abs().max()
            return super().forward(x)

    with pytest.raises(BuildError, match=r"test_python_state.py.*needs a tensor's value"):
        build_small(out, Rescales(5, 3))


def test_logits_whose_class_axis_is_in_doubt_draw_a_warning(out):
    with pytest.warns(BuildWarning, match="classes are on axis 1"):
        trainexport.build(nn.Conv1d(4, 3, 1), out, (torch.randn(6, 4, 3),), loss="cross_entropy", optimizer="sgd")


@pytest.mark.parametrize("validates", [None, False])
def test_a_distributions_own_checks_are_refused_with_a_remedy_that_works(validates, out):
    class Policy(nn.Linear):
        def forward(self, x, action):
            return (
                -torch.distributions.Categorical(logits=super().forward(x), validate_args=validates)
                .log_prob(action)
                .mean()
            )

    model, batch = Policy(5, 3), (torch.randn(6, 5), torch.randint(3, (6,)))
    if validates is None:
        with pytest.raises(BuildError, match="validate_args=False"):
            trainexport.build(model, out, batch, optimizer="sgd")
    else:
        trainer = trainexport.load(trainexport.build(model, out, batch, optimizer="sgd"))
        torch.testing.assert_close(trainer.step(*batch).loss, model(*batch))
