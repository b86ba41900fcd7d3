"""A failure of the device is no bad batch, and the state that it leaves is never saved."""

import itertools

import numpy as np
import pytest
import torch
from helpers import labelled, small_model, snapshot

import trainexport
from trainexport.backends.fx.runner import FxRunner
from trainexport.cli.ranks import joined

FAILURES = [
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED",
    "GET was unable to find an engine to execute this computation",
    "CUDA error: an illegal memory access was encountered",
    "CUDA error: out of memory",
    "CUDA driver error: invalid argument",
    "[ONNXRuntimeError] : 1 : FAIL : CUBLAS failure 3: the resource allocation failed",
]


def fail_call(monkeypatch, number, error, late=False):
    """The nth call of any graph fails. A `late` failure shows only when a result is read, as on a GPU."""
    entry, calls = FxRunner.entry, itertools.count(1)

    class Unreadable:
        def item(self):
            raise error

    def failing_entry(runner, name):
        run = entry(runner, name)

        def failing(*tensors):
            if next(calls) != number:
                return run(*tensors)
            if late:
                return [Unreadable() for _ in run(*tensors)]
            raise error

        return failing

    monkeypatch.setattr(FxRunner, "entry", failing_entry)


@pytest.mark.parametrize(("message", "late"), [*((each, False) for each in FAILURES), (FAILURES[3], True)])
def test_nothing_is_saved_until_a_checkpoint_is_loaded(message, late, small, monkeypatch, tmp_path):
    fail_call(monkeypatch, 2, RuntimeError(message), late)
    trainer = trainexport.load(small)
    trainer.step(*labelled())
    good = snapshot(trainer, tmp_path)
    with pytest.raises(trainexport.Error, match="The device failed") as raised:
        trainer.step(*labelled())
    assert not isinstance(raised.value, trainexport.InputError)
    trainer.step(*labelled())
    with pytest.raises(trainexport.Error, match="not saved"):
        snapshot(trainer, tmp_path)
    assert (tmp_path / "snapshot").read_bytes() == good
    trainer.load_checkpoint(tmp_path / "snapshot")
    assert snapshot(trainer, tmp_path) == good


def test_a_stage_is_not_saved_either(out, monkeypatch, tmp_path):
    x = labelled()[0]
    trainexport.build_stage(small_model(), out, (x,), optimizer="sgd")
    fail_call(monkeypatch, 2, RuntimeError(FAILURES[0]))
    stage = trainexport.load_stage(out)
    output, saved = stage.forward(x)
    with pytest.raises(trainexport.Error, match="The device failed"):
        stage.backward(saved, torch.ones_like(output))
    with pytest.raises(trainexport.Error, match="not saved"):
        snapshot(stage, tmp_path)


def test_running_out_of_memory_leaves_the_trainer_usable(small, monkeypatch, tmp_path):
    fail_call(monkeypatch, 1, torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."))
    trainer = trainexport.load(small)
    before = snapshot(trainer, tmp_path)
    with pytest.raises(torch.OutOfMemoryError):
        trainer.step(*labelled())
    assert snapshot(trainer, tmp_path) == before
    trainer.step(*labelled())
    assert snapshot(trainer, tmp_path) != before


@pytest.mark.parametrize("resume", [False, True])
def test_train_keeps_the_last_good_checkpoint(resume, small, cli, monkeypatch, tmp_path):
    x, y = labelled(24)
    np.savez(tmp_path / "data.npz", x=x, y=y)
    command = ["train", small, "--data", "data.npz", "--batch-size", 6, "--checkpoint", "run"]
    assert cli(*command)[0] == 0
    good = (tmp_path / "run").read_bytes()
    fail_call(monkeypatch, 3, RuntimeError(FAILURES[0]))
    code, text = cli(*command, "--epochs", 2, *["--resume"] * resume)
    assert code == 1 and "The device failed" in text and ("holds step 4" if resume else "is unchanged") in text
    assert (tmp_path / "run").read_bytes() == good


@pytest.mark.parametrize(
    ("device", "fails", "destroyed"), [("cuda", True, False), ("cuda", False, True), ("cpu", True, True)]
)
def test_an_nccl_group_is_not_waited_for_after_an_error(device, fails, destroyed, monkeypatch):
    calls, errors = [], []
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("trainexport.backends.devices.find_device", torch.device)
    monkeypatch.setattr("trainexport._torch.patches.use_gpu", lambda device: None)
    for name in ("init_process_group", "get_rank", "get_world_size", "destroy_process_group"):
        monkeypatch.setattr(torch.distributed, name, lambda *args, name=name, **kwargs: calls.append(name))
    try:
        with joined(device):
            if fails:
                raise trainexport.Error("the cause")
    except trainexport.Error as error:
        errors.append(str(error))
    assert ("destroy_process_group" in calls) == destroyed and errors == ["the cause"] * fails
