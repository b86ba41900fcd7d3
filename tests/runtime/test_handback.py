"""copy_to: training state goes back into the user's own objects, and only into those that train the same way."""

import copy

import pytest
import torch
from helpers import build_small, labelled, small_model
from torch import nn, optim

import trainexport
from trainexport import InputError
from trainexport.artifact.reader import Artifact

NAMES = ("lr", "momentum", "exp_avg", "updates", "group0/lr", "inner.lr")


class AwkwardNames(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Module()
        for name in NAMES:
            owner = self.inner if "." in name else self
            owner.register_parameter(name.removeprefix("inner."), nn.Parameter(torch.randn(5, 3)))

    def forward(self, x):
        return sum((x * number).sin() @ weight for number, weight in enumerate(self.parameters(), 1))


def test_a_parameter_may_be_named_like_the_optimizers_own_state(out):
    model = AwkwardNames()
    trainer = trainexport.load(build_small(out, model, optimizer=optim.Adam(model.parameters(), 0.05)))
    state = Artifact(out).state
    assert {(each.parameter, each.slot, each.group) for each in state.values() if each.slot} == {
        *((name, slot, None) for name in NAMES for slot in ("exp_avg", "exp_avg_sq")),
        (None, "lr", 0),
        (None, "momentum", 0),
    }
    for _ in range(3):
        trainer.step(*labelled())
    optimizer = optim.Adam(model.parameters(), 1.0)
    trainer.copy_to(model, optimizer)
    assert all(optimizer.state[each].keys() == {"step", "exp_avg", "exp_avg_sq"} for each in model.parameters())
    batch = labelled()
    for name, gradient in trainer.gradients(*batch).items():
        model.get_parameter(name).grad = gradient
    optimizer.step()
    trainer.step(*batch)
    torch.testing.assert_close(trainer.state_dict(), dict(model.state_dict()))


class Child(optim.AdamW):
    pass


class Grandchild(Child):
    pass


class Adam(optim.SGD):
    """It has the name alone."""


DECOUPLED = {"decoupled_weight_decay": True}


@pytest.mark.parametrize(
    ("built", "taken", "refused"),
    [
        (
            (optim.Adam, {}),
            [(optim.Adam, {"weight_decay": 0.1})],
            [(optim.AdamW, {}), (Child, {}), (Adam, {}), (optim.Adam, DECOUPLED), (optim.Adam, {"amsgrad": True})],
        ),
        ((optim.AdamW, {}), [(Grandchild, {}), (optim.Adam, DECOUPLED)], [(optim.Adam, {})]),
        ((optim.NAdam, DECOUPLED), [(optim.NAdam, DECOUPLED)], [(optim.NAdam, {}), (optim.AdamW, {})]),
    ],
    ids=["Adam", "AdamW", "NAdam"],
)
def test_state_goes_only_into_an_optimizer_with_the_same_rule(built, taken, refused, out):
    model = small_model()
    trainer = trainexport.load(build_small(out, model, optimizer=built[0](model.parameters(), **built[1])))
    trainer.step(*labelled())
    before = copy.deepcopy(model.state_dict())
    for kind, options in refused:
        optimizer = kind(model.parameters(), **options)
        with pytest.raises(InputError, match=f"group 0 to be {built[0].__name__}'s.* found {kind.__name__}"):
            trainer.copy_to(model, optimizer)
        assert not optimizer.state
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    for kind, options in taken:
        optimizer = kind(model.parameters(), **options)
        trainer.copy_to(model, optimizer)
        assert [state["step"] for state in optimizer.state.values()] == [1] * 4


def test_a_scheduler_reports_the_rate_that_was_set_on_the_trainer(out):
    model = small_model()
    optimizer = optim.SGD(model.parameters(), 0.01)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    trainer = trainexport.load(build_small(out, model, optimizer=optimizer, scheduler=scheduler))
    trainer.lr = 0.2
    for _ in range(2):
        trainer.step(*labelled())
    trainer.copy_to(model, optimizer, scheduler)
    assert scheduler.get_last_lr() == [optimizer.param_groups[0]["lr"]] == [pytest.approx(0.1)]
