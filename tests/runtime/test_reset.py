"""A trainer that serves many rounds: its seed from the system, and a reset of its optimizer."""

import copy
import shutil

import pytest
import torch
from helpers import build_small, cross_entropy, labelled, small_model
from lion_pytorch import Lion
from torch import nn

import trainexport
from cases.oracle import assert_close


def test_a_seed_from_the_system_differs_each_time_and_a_checkpoint_keeps_it(small, tmp_path):
    batch, trainers = labelled(50), [trainexport.load(small, seed=None) for _ in range(3)]
    trainers[0].save_checkpoint(tmp_path / "run")
    trainers[2].load_checkpoint(tmp_path / "run")
    first, second, resumed = (float(trainer.step(*batch).loss) for trainer in trainers)
    assert first == resumed != second


@pytest.mark.parametrize("backend", ["fx", pytest.param("onnx", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, Lion, pytest.param(torch.optim.Rprop, marks=pytest.mark.slow)])
def test_after_a_reset_it_trains_as_a_new_trainer_with_the_same_weights(kind, backend, out):
    model = small_model(nn.BatchNorm1d(8))
    optimizer = kind(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    cross_entropy(model, *labelled()).backward()
    optimizer.step()  # so a new trainer's optimizer is not zeros
    build_small(out, model, optimizer=optimizer, scheduler=scheduler, accumulate=2, onnx=backend == "onnx")
    used, new = (trainexport.load(out, backend=backend) for _ in range(2))
    shutil.rmtree(out)
    for _ in range(5):
        used.step(*labelled())
    new.load_state_dict(used.state_dict())
    used.reset_optimizer()
    assert (used.updates, used.lr, used.flush()) == (0, 0.01, None)
    for batch in [labelled() for _ in range(5)]:
        assert used.step(*batch).loss == new.step(*batch).loss
    assert used.lr == new.lr == 0.0025


class Annealed(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x).square().mean() / self.calls


def test_a_models_own_counter_goes_on(out):
    model, x = Annealed(5, 2), labelled()[0]
    model.calls = 0
    trainer = trainexport.load(trainexport.build(model, out, (x,), optimizer={"name": "sgd", "lr": 0.0}))
    first = trainer.step(x).loss
    trainer.reset_optimizer()
    assert_close("the loss", trainer.step(x).loss, first / 2)


def test_a_loop_starts_again_and_keeps_its_own_tensors(out):
    def objects(model, average):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, dampening=0.5)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return {"model": model, "optimizer": optimizer, "schedule": schedule, "average": average, "count": 0}

    def step(x, y):
        loss = cross_entropy(state["model"], x, y)
        loss.backward()
        state["count"] += 1
        if state["count"] % 2 == 0:
            state["optimizer"].step()
            state["optimizer"].zero_grad()
            state["schedule"].step()
        return state["average"].lerp_(loss.detach(), 0.5).clone()

    state = objects(small_model(), torch.zeros(()))
    trainer = trainexport.load(trainexport.build_step(step, out, labelled(), state=state))
    for _ in range(2):
        for batch in [labelled() for _ in range(5)]:
            assert_close("the average", trainer.step(*batch).loss, step(*batch))
        trainer.reset_optimizer()
        state["model"].zero_grad()
        state = objects(copy.deepcopy(state["model"]), state["average"])
