import copy
from functools import partial

import pytest
import torch
from helpers import build_small, cross_entropy, labelled, small_model, snapshot
from torch import nn, optim
from torch.optim import lr_scheduler as schedules

import trainexport
from cases.oracle import NUDGES, assert_any, assert_close, assert_gradients, assert_trains_as_eager, weights_of
from trainexport import BuildError, InputError


def over_all(kind, **options):
    return lambda model, lr: [kind(model.parameters(), lr=lr, **options)]


def split(model):
    return [[p for p in model.parameters() if (p.dim() == 2) == matrix] for matrix in (True, False)]


def grouped(model, lr):
    matrices, rest = split(model)
    return [
        optim.AdamW([{"params": matrices}, {"params": rest, "weight_decay": 0, "lr": lr / 3, "betas": (0.5, 0.9)}], lr)
    ]


def chained(optimizer, last):
    return schedules.ChainedScheduler([schedules.ConstantLR(optimizer, 0.1, 4), last(optimizer)])


def muon(model, lr, **options):
    return [optim.Muon(split(model)[0], lr, **options), optim.AdamW(split(model)[1], lr)]


def warm_up(optimizer):
    from transformers import get_cosine_schedule_with_warmup

    return get_cosine_schedule_with_warmup(optimizer, 5, 25)


def sequential(optimizer):
    parts = [schedules.LinearLR(optimizer, 0.1, total_iters=6), schedules.CosineAnnealingLR(optimizer, 20)]
    return schedules.SequentialLR(optimizer, parts, [6])


ADAMW, MOMENTUM = over_all(optim.AdamW), over_all(optim.SGD, momentum=0.9)
RECIPES = {
    "sgd": {"make": over_all(optim.SGD, weight_decay=0.01)},
    "sgd dampened": {"make": over_all(optim.SGD, momentum=0.8, dampening=0.3, maximize=True)},
    "sgd nesterov": {"make": over_all(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.01)},
    "adam": {"make": over_all(optim.Adam, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.1, amsgrad=True)},
    "adamw groups": {"make": grouped},
    "adagrad": {"make": over_all(optim.Adagrad, lr_decay=0.1, weight_decay=0.01, initial_accumulator_value=0.2)},
    "adadelta": {"make": over_all(optim.Adadelta, rho=0.8, weight_decay=0.01, maximize=True)},
    "adamax": {"make": over_all(optim.Adamax, weight_decay=0.01)},
    "nadam": {"make": over_all(optim.NAdam, weight_decay=0.01, momentum_decay=0.05, decoupled_weight_decay=True)},
    "radam": {"make": over_all(optim.RAdam, betas=(0.9, 0.95), weight_decay=0.01)},
    "rmsprop": {"make": over_all(optim.RMSprop)},
    "rmsprop centred": {"make": over_all(optim.RMSprop, momentum=0.5, centered=True, weight_decay=0.01)},
    "adafactor": {"make": over_all(optim.Adafactor, weight_decay=0.01)},
    "muon with adamw": {"make": muon},
    "muon matched": {"make": partial(muon, nesterov=False, adjust_lr_fn="match_rms_adamw")},
    "adamw that has stepped": {"earlier": 4, "schedule": lambda o: schedules.StepLR(o, 3, 0.8)},
    "sgd that has stepped": {"make": over_all(optim.SGD, momentum=0.8, dampening=0.3), "earlier": 2},
    "multi-step": {"schedule": lambda o: schedules.MultiStepLR(o, [4, 9, 9], 0.5)},
    "exponential": {"make": grouped, "schedule": lambda o: schedules.ExponentialLR(o, 0.9)},
    "linear": {"schedule": lambda o: schedules.LinearLR(o, 0.2, 0.9, 12)},
    "cosine": {"schedule": lambda o: schedules.CosineAnnealingLR(o, 12, 1e-3)},
    "one-cycle": {"schedule": lambda o: schedules.OneCycleLR(o, o.defaults["lr"], 31)},
    "one-cycle sgd": {
        "make": MOMENTUM,
        "schedule": lambda o: schedules.OneCycleLR(o, o.defaults["lr"], 31, three_phase=True),
    },
    "sequential": {"schedule": sequential},
    "chained": {"schedule": partial(chained, last=partial(schedules.ExponentialLR, gamma=0.9)), "earlier": 1},
    "chained table": {
        "schedule": partial(chained, last=partial(schedules.MultiplicativeLR, lr_lambda=lambda n: 0.9)),
        "total_steps": 40,
    },
    "lambda": {"schedule": lambda o: schedules.LambdaLR(o, lambda n: 1 / (1 + n % 7)), "total_steps": 40},
    "warm-up": {"schedule": warm_up},
    "clip by norm": {"make": MOMENTUM, "clip_grad_norm": 0.1},
    "clip by value": {"make": MOMENTUM, "clip_grad_value": 0.02},
    "accumulate": {"accumulate": 4, "clip_grad_norm": 0.2, "schedule": lambda o: schedules.ExponentialLR(o, 0.8)},
    "skip": {"skip_nonfinite": True, "accumulate": 2},
    "autocast": {"autocast": "bfloat16"},
}


def eager_update(model, optimizers, schedulers, sums, count, options):
    for name, parameter in model.named_parameters():
        parameter.grad = sums[name] / count
    if "clip_grad_value" in options:
        nn.utils.clip_grad_value_(model.parameters(), options["clip_grad_value"])
    total = (
        nn.utils.clip_grad_norm_(model.parameters(), options["clip_grad_norm"]) if "clip_grad_norm" in options else None
    )
    for each in (*optimizers, *schedulers):
        each.step()
    return total


@pytest.mark.parametrize(
    "backend", ["fx", pytest.param("onnx", marks=pytest.mark.slow), pytest.param("native", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", RECIPES)
def test_thirty_steps_match_the_eager_loop(name, backend, out):
    for lr in (0.01, 3.0) if backend != "native" else (3.0,):
        options = dict(RECIPES[name])
        model, schedule = small_model(), options.pop("schedule", None)
        optimizers = options.pop("make", ADAMW)(model, lr)
        schedulers = [schedule(optimizers[0])] if schedule else []
        for _ in range(options.pop("earlier", 0)):
            model.zero_grad()
            cross_entropy(model, *labelled()).backward()
            for each in (*optimizers, *schedulers):
                each.step()
        build_small(
            out,
            model,
            optimizer=optimizers,
            scheduler=schedulers,
            **options,
            **({} if backend == "fx" else {backend: True}),
        )
        follow(trainexport.load(out, backend=backend), model, optimizers, schedulers, options, backend, name)


def nudged_updates(model, optimizers, start, saved, gradients):
    """The compiled step's gradients differ from eager's in their last bits. Now and then that rounds one element of
    Muon's bfloat16 input the other way, which moves the update by percents. Eager does the same with such gradients.
    """
    generator = torch.Generator().manual_seed(0)
    for _ in range(NUDGES):
        for each, state in zip((model, *optimizers), copy.deepcopy((start, *saved)), strict=True):
            each.load_state_dict(state)
        nudged = {
            key: g + 3e-7 * g.abs().max() * torch.randn(g.shape, generator=generator) for key, g in gradients.items()
        }
        eager_update(model, optimizers, [], nudged, 1, {})
        yield model


def follow(trainer, model, optimizers, schedulers, options, backend, name):
    sums, count, start, nudged_steps = {}, 0, weights_of(trainer), 0
    # Muon magnifies the rounding of bfloat16 products, which ONNX Runtime sums in another order.
    relative = 0.05 if backend == "onnx" and "muon" in name else 2e-4

    def same_change(model):
        for key, value in weights_of(trainer).items():
            assert_close(key, value - start[key], model.state_dict()[key] - start[key], 5e-7, relative)

    for step in range(30):
        x, y = labelled(3 + step % 5)
        # The weights start afresh, so that a huge rate cannot saturate the model. The optimizer's state runs on.
        for side in (model, trainer):
            side.load_state_dict(start)
        if "skip_nonfinite" in options and step % 7 == 3:
            result = trainer.step(x * float("inf"), y)
            assert result.skipped and not result.updated
        model.zero_grad()
        with torch.autocast("cpu", enabled="autocast" in options):
            loss = cross_entropy(model, x, y)
        loss.backward()
        gradients = {key: torch.as_tensor(value) for key, value in trainer.gradients(x, y).items()}
        assert_gradients(gradients, model, 1e-4)
        sums, count = {key: value + sums.get(key, 0) for key, value in gradients.items()}, count + 1
        saved = copy.deepcopy([each.state_dict() for each in optimizers])
        result = trainer.step(x, y)
        assert_close("the loss", result.loss, loss, relative=1e-5)
        assert result.updated == (count == options.get("accumulate", 1))
        if step == 29 and not result.updated:
            result = trainer.flush()
        if result.updated:
            total, sums, count = eager_update(model, optimizers, schedulers, sums, count, options), {}, 0
            assert (
                result.grad_norm is None
                if total is None
                else float(result.grad_norm) == pytest.approx(float(total), 1e-4)
            )
        rates = [group["lr"] for each in optimizers for group in each.param_groups]
        assert trainer.lr == pytest.approx(rates if len(rates) > 1 else rates[0], rel=1e-9, abs=1e-15)
        ties = backend == "native" and "muon" in name
        others = nudged_updates(model, optimizers, start, saved, gradients) if ties else ()
        nudged_steps += assert_any(same_change, model, others)
    assert nudged_steps <= 4
    assert trainer.flush() is None


def test_the_learning_rate_can_be_set_for_each_group(out, tmp_path):
    model = small_model()
    trainer = trainexport.load(build_small(out, model, optimizer=grouped(model, 0.3)))
    trainer.lr = 0.5
    trainer.lr[1] = 0
    assert trainer.lr == [0.5, 0.0]
    trainer.step(*labelled())
    moved = {key for key, value in trainer.state_dict().items() if not torch.equal(value, model.state_dict()[key])}
    assert moved == {"0.weight", "2.weight"}
    before = snapshot(trainer, tmp_path)
    for bad in ([0.1], [0.1, -1], float("nan"), "0.1", None):
        with pytest.raises(InputError):
            trainer.lr = bad
    assert snapshot(trainer, tmp_path) == before


def test_a_subclass_that_overrides_step_is_not_taken_for_its_parent(out):
    class Twice(optim.SGD):
        def step(self, closure=None):
            super().step()
            super().step()

    model = small_model()
    trainer = trainexport.load(build_small(out, model, optimizer=(optimizer := Twice(model.parameters(), 0.1))))
    assert_trains_as_eager(trainer, model, optimizer, [labelled(), labelled()], cross_entropy)
    with pytest.raises(BuildError, match="Twice"):
        trainexport.build_stage(model, out, labelled()[:1], optimizer=optimizer)


def test_an_optimizer_that_needs_a_closure_is_refused(out):
    model = small_model()
    with pytest.raises(BuildError, match=r"LBFGS.step.. missing .* 'closure'"):
        build_small(out, model, optimizer=optim.LBFGS(model.parameters()))


@pytest.mark.parametrize(
    "name", ["adamw that has stepped", "one-cycle sgd", "chained", "nadam", "adafactor", "muon with adamw"]
)
def test_training_state_goes_back_into_torch(name, out):
    def made(model):
        optimizers = RECIPES[name].get("make", ADAMW)(model, 0.05)
        return optimizers, [RECIPES[name]["schedule"](optimizers[0])] if "schedule" in RECIPES[name] else []

    model = small_model()
    trainer = trainexport.load(
        build_small(out, model, **dict(zip(("optimizer", "scheduler"), made(model), strict=True)))
    )
    for _ in range(5):
        trainer.step(*labelled())
    model = copy.deepcopy(model)
    optimizers, schedulers = made(model)
    trainer.copy_to(model, optimizers, schedulers)
    for _ in range(3):
        batch = labelled()
        eager_update(model, optimizers, schedulers, trainer.gradients(*batch), 1, {})
        trainer.step(*batch)
    torch.testing.assert_close(trainer.state_dict(), dict(model.state_dict()))
    with pytest.raises(InputError, match="group"):
        trainer.copy_to(model, optim.Adagrad(model.parameters()))
