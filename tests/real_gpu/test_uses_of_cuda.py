"""What a user does with a real GPU, beyond one step after another."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from helpers import build_small, labelled, small_model, snapshot
from safetensors.torch import load_file
from torch import nn

import trainexport
from cases.oracle import assert_close
from trainexport.backends.fx.lowering import same_masks_as_cpu

pytestmark = pytest.mark.cuda
GOLDEN = Path(__file__).parent.parent / "golden"


@pytest.mark.parametrize("name", ["format-1/images", "format-1/text", "format-1/optimizers", "format-2/packed"])
def test_a_golden_checkpoint_resumes(name):
    expected, trainer = (
        load_file(GOLDEN / name / "expected.safetensors"),
        trainexport.load(GOLDEN / name / "artifact", "cuda"),
    )
    first = trainer.load_checkpoint(GOLDEN / name / "checkpoint.safetensors")["step"]
    with same_masks_as_cpu():
        for x, y, loss in zip(*(expected[key][first:] for key in ("x", "y", "losses")), strict=True):
            assert_close("the loss", trainer.step(x, y).loss, loss, 0, 1e-4)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_stage(recompute, out):
    model = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    x, tangent = torch.randn(4, 10, 16, requires_grad=True), torch.randn(4, 10, 16)
    trainexport.build_stage(model, out, (x,), optimizer={"name": "sgd", "lr": 0.1}, recompute=recompute)
    stage = trainexport.load_stage(out, "cuda")
    (found,) = stage.backward(stage.forward(x.cuda())[1], tangent.cuda())
    stage.update()
    model(x).backward(tangent)
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert_close("the input's gradient", found, x.grad)
    torch.testing.assert_close(dict(stage.state_dict()), dict(model.state_dict()))


def float16_loop(model):
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(init_scale=2.0**22)

    def step(x, y):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    return step, {"model": model, "optimizer": optimizer, "scaler": scaler}


def test_a_float16_loop_follows_eager_on_the_gpu_and_is_copied_back(out):
    model = small_model(nn.LayerNorm(8)).cuda()
    (step, state), (eager_step, eager_state) = float16_loop(model), float16_loop(copy.deepcopy(model))
    batches = [[each.cuda() for each in labelled()] for _ in range(12)]
    trainer = trainexport.load(trainexport.build_step(step, out, batches[0], state=state), "cuda")
    for batch in batches:
        assert_close("the loss", trainer.step(*batch).loss, eager_step(*batch).cpu())
    assert 0 < trainer.updates < len(batches)
    trainer.copy_to(state)
    assert state["scaler"].get_scale() == eager_state["scaler"].get_scale()
    assert_close("a loss after copy_to", step(*batches[0]), eager_step(*batches[0]).cpu())


def test_training_goes_on_from_an_optimizer_on_the_gpu_and_returns_to_it(out):
    model = small_model(nn.LayerNorm(8)).cuda()
    optimizer, (x, y) = torch.optim.AdamW(model.parameters(), 0.01, fused=True), (each.cuda() for each in labelled())

    def eager_step(model, optimizer):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    eager_step(model, optimizer)
    twin, twin_optimizer = copy.deepcopy((model, optimizer))
    trainexport.build(model, out, (x,), loss="cross_entropy", target=y, optimizer=optimizer)
    trainer = trainexport.load(out, "cuda")
    trainer.step(x, y)
    trainer.copy_to(model, optimizer)
    eager_step(model, optimizer)
    for _ in range(2):
        eager_step(twin, twin_optimizer)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_one_rank_on_nccl_trains_as_no_rank_does(out, tmp_path):
    build_small(out, small_model(nn.BatchNorm1d(8)), optimizer={"name": "sgd", "lr": 0.1}, clip_grad_norm=0.5)
    dist.init_process_group("nccl", f"file://{tmp_path}/meeting", rank=0, world_size=1)
    try:
        alone, ranked = trainexport.load(out), trainexport.load(out, "cuda", process_group=dist.group.WORLD)
        for x, y in (labelled() for _ in range(4)):
            with pytest.raises(trainexport.InputError, match="class labels"):
                ranked.step(x, y + 9)
            assert_close("the loss", ranked.step(x, y).loss, alone.step(x, y).loss)
        ranked.join()
    finally:
        dist.destroy_process_group()
    torch.testing.assert_close(dict(ranked.state_dict()), dict(alone.state_dict()))


def test_running_out_of_memory_loses_nothing(out, tmp_path):
    build_small(out, nn.Sequential(nn.Linear(5, 2**16), nn.Tanh(), nn.Linear(2**16, 3)))
    trainer = trainexport.load(out, "cuda")
    trainer.step(*labelled())
    trainer.save_checkpoint(tmp_path / "before")
    with pytest.raises((trainexport.Error, torch.OutOfMemoryError), match="memory"):
        trainer.step(*labelled(2**22))  # a terabyte of activations
    trainer.load_checkpoint(tmp_path / "before")
    assert snapshot(trainer, tmp_path) == (tmp_path / "before").read_bytes()
    assert trainer.step(*labelled()).loss.isfinite()


def test_the_command_line(out, cli, tmp_path):
    build_small(out, small_model(nn.Dropout(0.2)))
    x, y = labelled(50)
    np.savez(tmp_path / "data.npz", x=x, y=y)
    assert cli("compile", out, "--device", "cuda")[0] == 0
    code, printed = cli("verify", out, "--data", "data.npz", "--device", "cuda")
    assert code == 0 and "native" in printed, printed
    for device, backend in (("cpu", "fx"), ("cuda", "fx"), ("cuda", "native")):
        options = f"--data data.npz --validation data.npz --epochs 2 --batch-size 7 --checkpoint {device}-{backend}"
        code, printed = cli("train", out, *options.split(), "--device", device, "--backend", backend)
        assert code == 0, printed
        torch.testing.assert_close(load_file(f"{device}-{backend}"), load_file("cpu-fx"), rtol=1e-3, atol=1e-5)
