"""An exception from a signal handler can come between any two instructions. These tests try each place in turn."""

import contextlib
import itertools
import random
import shutil
import signal
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import build_small, labelled, small_model, snapshot
from torch import nn
from torch.overrides import TorchFunctionMode

import trainexport
from trainexport import InputError
from trainexport.builder.backend_check import add_backend

# The code that changes state, or stands between those changes.
WATCHED = ("<trainexport graph>", "writes.py", "fused_update.py", "interrupts.py", "session.py", "trainer.py")
WATCHED += ("stage.py", "parallel.py", "onnx/runner.py", "onnx/bound.py", "fx/runner.py")


def interrupt_at(instruction, action):
    """Returns whether the action got as far as that instruction."""
    count = itertools.count()

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.endswith(WATCHED):
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and next(count) == instruction:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


def state_of(session):
    """All that a checkpoint would hold, without the cost of a file."""
    tensors = [np.asarray(session._runner.read(key)).tobytes() for key in session._manifest.state]
    return tensors, set(session._replaced)


def resetter(session):
    values, replaced = {key: session._runner.read(key) for key in session._manifest.state}, set(session._replaced)
    return lambda: session._load(values, replaced)


def assert_all_or_nothing(session, action, stride=7):
    """No write takes fewer than ``stride`` instructions, so the gap between any two of them is tried."""
    reset, before = resetter(session), state_of(session)
    action()
    after = state_of(session)
    for instruction in itertools.count(0, stride):
        reset()
        if not interrupt_at(instruction, action):
            break
        assert state_of(session) in (before, after), f"torn at instruction {instruction}"
    assert instruction > 0 and state_of(session) == after
    return before != after


class Noise(nn.Module):
    def forward(self, x):
        return x + torch.rand_like(x)


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    """It has a frozen weight, buffers, draws, accumulation, and two groups that need a kernel call each."""
    torch.manual_seed(0)
    model = small_model(nn.BatchNorm1d(8), Noise())
    model[0].bias.requires_grad_(False)
    optimizer = {"name": "adamw", "lr": 0.01, "groups": [{"parameters": ["4.*"], "lr": 0.1}]}
    out = tmp_path_factory.mktemp("interrupts") / "artifact"
    return build_small(out, model, optimizer=optimizer, accumulate=2, onnx=True)


@pytest.mark.parametrize("backend", ["fx", "onnx"])
def test_each_call_of_a_trainer_is_all_or_nothing(backend, artifact, tmp_path):
    trainer, (x, y) = trainexport.load(artifact, backend=backend), labelled()
    trainer.save_checkpoint(tmp_path / "start")
    weights = {name: value + (name == "0.bias") for name, value in trainer.state_dict().items()}
    trainer.step(x, y)
    assert assert_all_or_nothing(trainer, lambda: trainer.step(x, y))
    trainer.step(x, y)
    assert assert_all_or_nothing(trainer, trainer.flush)
    assert not assert_all_or_nothing(trainer, lambda: trainer.predict(x), stride=2)
    assert assert_all_or_nothing(trainer, lambda: setattr(trainer, "lr", 0.5))
    assert assert_all_or_nothing(trainer, lambda: trainer.load_state_dict(weights))
    assert assert_all_or_nothing(trainer, lambda: trainer.load_checkpoint(tmp_path / "start"), stride=11)


def test_a_load_outlasts_an_impatient_user(artifact, tmp_path, monkeypatch):
    trainer = trainexport.load(artifact)
    before, write, calls = snapshot(trainer, tmp_path), trainer._runner.write, itertools.count()
    trainer.step(*labelled())

    def interrupted_write(key, value):
        if next(calls) % 4 == 3:
            raise KeyboardInterrupt
        write(key, value)

    monkeypatch.setattr(trainer._runner, "write", interrupted_write)
    with pytest.raises(KeyboardInterrupt):
        trainer.load_checkpoint(tmp_path / "snapshot")
    assert snapshot(trainer, tmp_path) == before


def test_a_function_mode_gets_no_turn_between_the_writes(artifact):
    """torch.set_default_device installs one."""
    trainer, batch, states = trainexport.load(artifact), labelled(), []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            states.append(state_of(trainer))
            return func(*args, **(kwargs or {}))

    trainer.step(*batch)
    before = state_of(trainer)
    with Watching():
        trainer.step(*batch)
    assert states and all(each in (before, state_of(trainer)) for each in states)


def test_a_stages_calls_are_all_or_nothing_and_can_be_tried_again(out):
    x, tangent = labelled()[0], torch.randn(6, 3)
    trainexport.build_stage(small_model(nn.BatchNorm1d(8)), out, (x,), optimizer="adam")
    stage = trainexport.load_stage(out)
    assert assert_all_or_nothing(stage, lambda: stage.forward(x))

    reset = resetter(stage)
    stage.backward(stage.forward(x)[1], tangent)
    once = state_of(stage)
    for instruction in itertools.count(0, 7):
        reset()
        saved = stage.forward(x)[1]
        if not interrupt_at(instruction, lambda saved=saved: stage.backward(saved, tangent)):
            break
        with contextlib.suppress(InputError):
            stage.backward(saved, tangent)
        assert state_of(stage) == once

    assert assert_all_or_nothing(stage, stage.update)


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_a_ranks_step_is_all_or_nothing(artifact, one_rank):
    trainer, batch = trainexport.load(artifact, process_group=one_rank), labelled()
    trainer.step(*batch)
    assert assert_all_or_nothing(trainer, lambda: trainer.step(*batch), stride=11)


class SecondOfTwo:
    def rank(self):
        return 1

    def size(self):
        return 2


def test_a_rank_that_was_stopped_while_exchanging_saves_but_does_not_go_on(artifact, one_rank, tmp_path, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    trainer = trainexport.load(artifact, process_group=one_rank)
    first_ranks = snapshot(trainer, tmp_path)
    monkeypatch.setattr(trainer, "_group", SecondOfTwo())
    trainer.load_checkpoint(tmp_path / "snapshot")
    with monkeypatch.context() as patch:
        patch.setattr(trainer._runner, "save", interrupt)
        before = state_of(trainer)
        with pytest.raises(KeyboardInterrupt):
            trainer.save_checkpoint(tmp_path / "other")
        assert state_of(trainer) == before != state_of(trainexport.load(artifact))
        patch.setattr(trainer._buckets, "finish", interrupt)
        with pytest.raises(KeyboardInterrupt):
            trainer.step(*labelled())
    with pytest.raises(trainexport.Error, match="out of step"):
        trainer.step(*labelled())
    assert snapshot(trainer, tmp_path) == first_ranks


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["fx", "onnx", "native"])
def test_real_signals_leave_a_whole_number_of_steps(backend, artifact, out):
    shutil.copytree(artifact, out)
    if backend == "native":
        add_backend(out, "native")
    trainer, batch, delays = trainexport.load(out, backend=backend), labelled(), random.Random(0)
    reset, whole = resetter(trainer), [state_of(trainer)]
    for _ in range(50):
        trainer.step(*batch)
        whole.append(state_of(trainer))
    previous, interrupts = signal.signal(signal.SIGALRM, signal.default_int_handler), 0
    try:
        for _ in range(1000):
            reset()
            try:
                signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-5, 1e-3))
                for _ in range(50):
                    trainer.step(*batch)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupts += 1
            assert state_of(trainer) in whole
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert interrupts > 100
