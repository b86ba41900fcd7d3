"""Build and load time by depth, memory over a long run and at load, and inspect's estimate beside measurement.

python -m benchmarks.scaling (Linux only, as it reads /proc)
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import trainexport
from benchmarks.worker import megabytes
from cases.workloads import WORKLOADS, Classifier, labelled


def by_depth(folder):
    for layers in (4, 4, 10, 20, 40):  # the first round pays for the imports
        blocks = (nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True) for _ in range(layers))
        model, batch = Classifier(*blocks, nn.Flatten(), nn.Linear(512, 10)), labelled(4, 8, 64)()
        started = time.perf_counter()
        trainexport.build(model, folder, batch, optimizer="adamw")
        print(f"{layers} layers: build {time.perf_counter() - started:.1f} s, ", end="", flush=True)
        in_new_process(first_step, folder, batch)


def in_new_process(function, folder, batch, *arguments, **environment):
    """Away from what a build leaves in this one, which takes memory and slows the garbage collector."""
    torch.save(batch, f"{folder}.batch")
    command = [sys.executable, "-m", "benchmarks.scaling", function.__name__, folder, *arguments]
    subprocess.run(command, env=os.environ | environment, check=True)


def first_step(folder):
    batch, started = torch.load(f"{folder}.batch"), time.perf_counter()
    trainexport.load(folder).step(*batch)
    print(f"load and first step {time.perf_counter() - started:.2f} s")


def measure(folder, steps):
    batch, before = torch.load(f"{folder}.batch"), megabytes("VmRSS")
    trainer = trainexport.load(folder)
    loading = megabytes("VmHWM") - before
    for _ in range(2):
        trainer.step(*batch)
    resting = megabytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    for _ in range(int(steps)):
        trainer.step(*batch)
    estimate = trainexport.inspect(folder, batch_size=len(batch[0]))["memory"]
    print(
        f"loading took {loading:.0f} MB for {estimate['resting'] / 1e6:.0f} MB of state; a step took "
        f"{megabytes('VmHWM') - resting:.1f} MB, estimated at {(estimate['peak'] - estimate['resting']) / 1e6:.1f}; "
        f"{steps} steps left {megabytes('VmRSS') - resting:.2f} MB more"
    )


def memory(folder):
    for name, steps in {"mlp": 10_000, "cnn": 3, "gpt": 3, "distilgpt2": 2}.items():
        model, make_batch = WORKLOADS[name]()
        trainexport.build(model, folder, make_batch(), optimizer="adamw")
        print(f"{name}: ", end="", flush=True)
        in_new_process(measure, folder, make_batch(), str(steps), MALLOC_MMAP_THRESHOLD_="65536")


if __name__ == "__main__":
    if sys.argv[1:]:
        {"first_step": first_step, "measure": measure}[sys.argv[1]](*sys.argv[2:])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            by_depth(f"{scratch}/artifact")
            memory(f"{scratch}/artifact")
