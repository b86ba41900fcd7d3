"""Each of the doctor's checks passes on a sound trainer, and fails on one with the fault that it looks for."""

import functools
import itertools
import os
import warnings
from types import SimpleNamespace

import pytest
import torch

from trainexport._torch.switches import count_synchronisations
from trainexport.artifact.manifest import COUNTER
from trainexport.doctor import correctness, repeats, speed
from trainexport.doctor.cases import CASES
from trainexport.doctor.contender import Contender
from trainexport.doctor.plan import SET_UP, Failed
from trainexport.doctor.worker import CHECKS
from trainexport.errors import InputError
from trainexport.runtime.trainer import Trainer

STEP, GRADIENTS, LOAD = Trainer.step, Trainer.gradients, Trainer.load_checkpoint


@pytest.fixture(scope="module")
def on_fx(tmp_path_factory):
    @functools.cache
    def contender(case):
        made = Contender("fx", CASES[case], "cpu", tmp_path_factory.mktemp(case))
        made.set_up()
        return made

    return contender


def steps_too_far(trainer, *batch):
    trainer.lr = 1.01e-3
    return STEP(trainer, *batch)


def scales_gradients(trainer, *batch):
    return {name: 1.01 * gradient for name, gradient in GRADIENTS(trainer, *batch).items()}


def loses_the_counter(trainer, path):
    LOAD(trainer, path)
    trainer._runner.write(COUNTER, 0)


def counts_a_bad_batch(trainer, *batch):
    try:
        return STEP(trainer, *batch)
    except InputError:
        trainer._runner.write(COUNTER, 99)
        raise


def repeats_its_mask(trainer, *batch):
    trainer._runner.write(COUNTER, 0)
    return STEP(trainer, *batch)


def draws_from_torch(trainer, *batch):
    trainer._runner.write(COUNTER, torch.randint(1 << 30, ()))
    return STEP(trainer, *batch)


def masks_backward_anew(trainer, *batch):
    trainer._runner.write(COUNTER, 99)
    return GRADIENTS(trainer, *batch)


@pytest.mark.parametrize(
    ("case", "check", "method", "fault", "words"),
    [
        ("nadam", "eager", "step", steps_too_far, "the change of"),
        ("nadam", "eager", "gradients", scales_gradients, "the gradient of"),
        ("nadam", "bad batch", "step", counts_a_bad_batch, "the state has changed"),
        ("attention-dropout", "resuming", "load_checkpoint", loses_the_counter, "not the same"),
        ("attention-dropout", "same seed", "step", draws_from_torch, "the losses are"),
        ("attention-dropout", "new masks", "step", repeats_its_mask, "repeat a mask"),
        ("attention-dropout", "backward mask", "gradients", masks_backward_anew, "forward pass's mask"),
    ],
)
def test_a_planted_fault_is_found(case, check, method, fault, words, on_fx, monkeypatch):
    CHECKS[check](on_fx(case))
    monkeypatch.setattr(Trainer, method, fault)
    with pytest.raises(Failed, match=words):
        CHECKS[check](on_fx(case))


@pytest.mark.parametrize(
    ("device", "loss", "varies", "passes"),
    [
        ("cuda", 1 + 1e-7, True, True),
        ("cuda", 1 + 1e-7, False, False),
        ("cuda", 1.001, True, False),
        ("cpu", 1, True, False),
    ],
)
def test_rounding_is_excused_only_on_a_gpu_that_does_not_repeat_itself(device, loss, varies, passes):
    runs = (repeats.Run([loss], bytes([number * varies])) for number in itertools.count())
    contender = SimpleNamespace(device=device, case=CASES["mlp"])
    compare = functools.partial(repeats.require_same, contender, repeats.Run([1.0], b"first"), lambda: next(runs))
    if passes:
        assert "but for rounding" in compare()
    else:
        with pytest.raises(Failed):
            compare()


def test_synchronisations_are_counted_from_python_and_from_a_library(monkeypatch):
    modes = [0]
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: modes[-1])
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)

    def step():
        for _ in range(2):
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        os.write(2, b"[W] Warning: called a synchronizing CUDA operation\n")

    assert count_synchronisations(step) == 3 and modes == [0, "warn", 0]


@pytest.mark.parametrize(("counts", "words"), [([1, 2], "2 times"), ([0], "none can be counted")])
def test_a_second_synchronisation_fails_and_so_does_a_blind_count(counts, words, on_fx, monkeypatch):
    real, left = on_fx("nadam"), iter(counts)
    on_gpu = SimpleNamespace(name="fx", device="cuda", trainer=real.trainer, batch=real.batch, snapshot=real.snapshot)
    monkeypatch.setattr(correctness.switches, "count_synchronisations", lambda action: next(left))
    with pytest.raises(Failed, match=words):
        correctness.synchronises_once(on_gpu)


def test_the_table_has_a_row_for_each_contender(tmp_path):
    speed.prepare(SET_UP, CASES["mlp"], "cpu", tmp_path)
    eager, fx = (line.split() for line in speed.table(["eager", "fx"], CASES["mlp"], "cpu", tmp_path).splitlines()[2:])
    assert (eager[0], eager[5], fx[0]) == ("eager", "1.00x", "fx") and 0 < float(fx[2]) <= float(fx[1]) <= float(fx[4])
