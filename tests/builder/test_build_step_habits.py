"""Things that people do in their loops, each followed beside eager over a few steps."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import labelled, small_model
from torch import nn

import trainexport
from cases.loops import minimise
from trainexport import BuildError, InputError, Method

X, Y = labelled(seed=0)


def objects():
    torch.manual_seed(0)
    model = small_model()
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)}


def assert_same_weights(trainer, state):
    weights = trainer.state_dict()
    for name, tensor in state["model"].state_dict().items():
        torch.testing.assert_close(weights[f"model.{name}"], tensor)


def assert_follows_eager(step, state, out, steps=6):
    trainer = trainexport.load(trainexport.build_step(step, out, (X, Y), state=state))
    for seed in range(steps):
        batch = labelled(seed=seed)
        assert float(trainer.step(*batch).loss) == pytest.approx(torch.as_tensor(step(*batch)).item(), rel=1e-5)
    assert_same_weights(trainer, state)
    return trainer


def test_a_gradient_scaler_grows_and_skips_as_in_eager(out):
    state = objects() | {"scaler": torch.amp.GradScaler("cpu", init_scale=2.0**126, growth_interval=2)}
    model, optimizer, scaler = state.values()

    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        scaler.scale(loss * 64).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    trainer = assert_follows_eager(step, state, out, steps=12)
    assert 0 < trainer.updates < 12


def test_a_copy_of_the_model_inside_the_step_is_its_teacher(out):
    state = objects()

    def step(x, y):
        teacher = copy.deepcopy(state["model"])
        logits = state["model"](x)
        loss = F.cross_entropy(logits, y) + F.mse_loss(logits, teacher(x / 2).detach())
        return minimise(loss, state["optimizer"])

    assert_follows_eager(step, state, out)


def test_methods_put_the_weights_aside_and_bring_them_back(out):
    state = objects() | {"saved": []}
    model = state["model"]

    def step(x, y):
        return minimise(F.cross_entropy(model(x), y), state["optimizer"])

    def store():
        state["saved"] = [parameter.clone() for parameter in model.parameters()]

    def restore():
        for parameter, saved in zip(model.parameters(), state["saved"], strict=False):
            parameter.data.copy_(saved.data)

    methods = {"store": Method(store), "restore": Method(restore)}
    trainer = trainexport.load(trainexport.build_step(step, out, (X, Y), state=state, methods=methods))
    trainer.step(X, Y), trainer.call("store"), trainer.step(X, Y), trainer.call("restore")
    step(X, Y), store(), step(X, Y), restore()
    assert_same_weights(trainer, state)


def test_a_hook_that_a_late_step_adds_is_refused(out):
    state = objects() | {"count": 0}

    def step(x, y):
        state["count"] += 1
        if state["count"] == 50:
            state["model"][0].weight.register_hook(lambda gradient: gradient * 0)
        return minimise(F.cross_entropy(state["model"](x), y), state["optimizer"])

    with pytest.raises(BuildError, match="hook"):
        trainexport.build_step(step, out, (X, Y), state=state)


def test_an_integer_that_outgrows_64_bits_stops_the_step(out):
    state = objects() | {"power": 1}

    def step(x, y):
        state["power"] *= 1000
        return minimise(F.cross_entropy(state["model"](x), y) / state["power"], state["optimizer"])

    trainer = assert_follows_eager(step, state, out)
    with pytest.raises(InputError):
        trainer.step(X, Y)


def test_scaling_a_list_of_16_bit_tensors_rounds_as_in_eager(out):
    state = {"model": nn.Linear(1, 1), "values": torch.linspace(1, 2, 100).bfloat16()}

    def step(x):
        torch._foreach_mul_([state["values"]], 1.1547)
        return state["values"] + x

    zeros = torch.zeros(100)
    trainer = trainexport.load(trainexport.build_step(step, out, (zeros,), state=state))
    assert torch.equal(trainer.step(zeros).outputs, step(zeros))


def _bare(total):
    return 1 / total


def _caught(total):
    try:
        return 1 / total
    except ZeroDivisionError:
        return -1.0


def _passed_on(total):
    try:
        return 1 / total
    except ZeroDivisionError:
        raise


@pytest.mark.parametrize("invert", [_bare, _caught, _passed_on])
def test_a_division_by_zero_is_a_guard_unless_it_is_caught(invert, out):
    def step(x):
        return invert(x.sum().item())

    trainer = trainexport.load(trainexport.build_step(step, out, (X,), state={"model": nn.Linear(1, 1)}))
    assert float(trainer.step(X).loss) == pytest.approx(step(X))
    if invert is _caught:
        assert float(trainer.step(X * 0).loss) == -1.0
    else:
        with pytest.raises(InputError, match="division by zero"):
            trainer.step(X * 0)
