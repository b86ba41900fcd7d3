import copy
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import build_small, cross_entropy, labelled, small_model
from lion_pytorch import Lion
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import trainexport
from trainexport.runtime import buckets

TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--nproc-per-node",
    "2",
    "--standalone",
    "--local-addr",
    "127.0.0.1",
]


def beside_ddp(rank, folder, model, backend):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    trainer = trainexport.load(folder / "artifact", backend=backend, process_group=dist.group.WORLD)
    model = copy.deepcopy(model)
    wrapped, optimizer = nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.1, 0.9)
    for step in range(10):
        x, y = labelled(4 + rank * (step % 2), seed=2 * step + rank)
        if step == 5:
            with pytest.raises(trainexport.InputError, match="class labels" if rank else "Rank 1"):
                trainer.step(x, y + 9 * rank)
        optimizer.zero_grad()
        (loss := cross_entropy(wrapped, x, y)).backward()
        total = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        result = trainer.step(x, y)
        torch.testing.assert_close((result.loss, result.grad_norm), (loss.detach(), total))
    for buffer in model.buffers():
        dist.broadcast(buffer, 0)
    torch.testing.assert_close(trainer.state_dict(), dict(model.state_dict()))
    for _ in range(3 * rank):
        trainer.step(*labelled())
    trainer.join()
    assert trainer.updates == 13
    trainer.save_checkpoint(folder / f"rank{rank}")
    dist.destroy_process_group()


@pytest.mark.parametrize("backend", ["fx", pytest.param("native", marks=pytest.mark.slow)])
def test_two_ranks_match_distributed_data_parallel(out, backend, cli):
    model = small_model(nn.BatchNorm1d(8))
    build_small(out, model, optimizer={"name": "sgd", "lr": 0.1, "momentum": 0.9}, clip_grad_norm=0.5)
    assert backend == "fx" or cli("compile", out, "--parallel")[0] == 0
    torch.multiprocessing.spawn(beside_ddp, (out.parent, model, backend), nprocs=2)
    assert (out.parent / "rank0").read_bytes() == (out.parent / "rank1").read_bytes()


@pytest.mark.slow
def test_a_killed_rank_ends_the_job_which_then_resumes_exactly(small, tmp_path):
    x, y = labelled(203)
    np.savez(tmp_path / "data.npz", x=x, y=y)

    def start(name, *more):
        options = f"--data data.npz --epochs 30 --batch-size 4 --checkpoint {name} --checkpoint-every 20"
        options += f" --log-file {name}.log"
        return subprocess.Popen([*TORCHRUN, "-m", "trainexport", "train", small, *options.split(), *more], cwd=tmp_path)

    assert start("whole").wait(300) == 0
    job = start("broken")
    while not (tmp_path / "broken").exists():
        assert job.poll() is None
        time.sleep(0.005)
    workers = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
    os.kill(int(workers[-1]), signal.SIGKILL)
    assert job.wait(60) != 0
    assert trainexport.inspect(small, tmp_path / "broken")["checkpoint"]["step"] < 750
    assert start("broken", "--resume").wait(300) == 0
    assert (tmp_path / "broken").read_bytes() == (tmp_path / "whole").read_bytes()
    assert json.loads((tmp_path / "broken.log").read_text().splitlines()[-1])["step"] == 750


class SometimesDeeper(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x) if x.shape[0] > 4 else x)


def with_own_paths(rank, folder, model):
    """Only the second rank uses the first layer, and only at odd steps. At the others it must not decay."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    trainer, model = trainexport.load(folder / "artifact", process_group=dist.group.WORLD), copy.deepcopy(model)
    optimizer = Lion(model.parameters(), 0.01, weight_decay=0.5)
    for step in range(6):
        batches = [labelled(4 + each * (step % 2), seed=2 * step + each) for each in range(2)]
        optimizer.zero_grad()
        sum(cross_entropy(model, *batch) / 2 for batch in batches).backward()
        optimizer.step()
        trainer.step(*batches[rank])
    torch.testing.assert_close(trainer.state_dict(), dict(model.state_dict()))
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_take_their_own_paths_and_one_update_of_any_optimizer(out):
    model = SometimesDeeper(nn.Linear(5, 5), nn.Linear(5, 3))
    build_small(out, model, optimizer=Lion(model.parameters(), 0.01, weight_decay=0.5))
    torch.multiprocessing.spawn(with_own_paths, (out.parent, model), nprocs=2)


def overlapping(rank, folder, model):
    """Its four large layers fill several buckets."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    buckets._BYTES, events, all_reduce = 1 << 20, [], dist.all_reduce
    trainer, model = trainexport.load(folder / "artifact", process_group=dist.group.WORLD), copy.deepcopy(model)
    dist.all_reduce = lambda *args, **options: events.append("sent") or all_reduce(*args, **options)

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            events.extend(["backward"] if "tanh_backward" in str(func) else [])
            return func(*args, **(kwargs or {}))

    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        batches = [labelled(seed=2 * step + each) for each in range(2)]
        trainer.gradients(*batches[rank])
        with pytest.raises(trainexport.InputError):
            trainer.step(batches[rank][0], batches[rank][1] + 9 * rank)
        events.clear()
        with Products():
            trainer.step(*batches[rank])
        assert events.count("sent") > 2 and events.index("sent") < len(events) - events[::-1].index("backward")
        optimizer.zero_grad()
        sum(cross_entropy(model, *batch) / 2 for batch in batches).backward()
        optimizer.step()
    torch.testing.assert_close(trainer.state_dict(), dict(model.state_dict()))

    trainer.save_checkpoint(folder / f"rank{rank}")
    if rank:
        trainer.load_state_dict({"0.bias": torch.zeros(600)}, strict=False)
    for _ in range(2):
        with pytest.raises(trainexport.ArtifactError, match="ranks have different weights"):
            trainer.step(*batches[rank])
    if rank:
        trainer.load_checkpoint(folder / "rank1")
    assert trainer.step(*batches[rank]).updated and trainer.updates == 4
    dist.destroy_process_group()


@pytest.mark.slow
def test_gradients_travel_during_the_backward_pass_and_ranks_must_load_the_same(out):
    hidden = [layer for _ in range(4) for layer in (nn.Linear(600, 600), nn.Tanh())]
    model = nn.Sequential(nn.Linear(5, 600), nn.Tanh(), *hidden, nn.Linear(600, 3))
    build_small(out, model, optimizer={"name": "sgd", "lr": 0.1})
    torch.multiprocessing.spawn(overlapping, (out.parent, model), nprocs=2)
