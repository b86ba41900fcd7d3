"""Each way of taking a step. ``start(job)`` returns ``step(x, y) -> loss``; some need ``build(job)`` first.

Every import is inside a function, so that a contender's process pays for its own libraries alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import from_c, peers

LR = 1e-3


@dataclass(frozen=True)
class Job:
    """``folder`` has the workload's weights and batches, so that every contender starts from the same."""

    workload: str
    folder: Path
    device: str
    threads: int

    def model(self):
        from safetensors.torch import load_file

        from cases.workloads import WORKLOADS

        model = WORKLOADS[self.workload]()[0]
        model.load_state_dict(load_file(self.folder / "weights.safetensors"))
        return model.to(self.device)

    def batches(self, as_numpy=False):
        import numpy as np

        pairs = zip(*(np.load(self.folder / f"{name}.npy") for name in "xy"), strict=True)
        if as_numpy:
            return list(pairs)
        import torch

        return [tuple(torch.tensor(array, device=self.device) for array in pair) for pair in pairs]


def eager(job, fused=None, compiles=(), kind="AdamW"):
    import torch

    model = job.model()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = getattr(torch.optim, kind)(trained, lr=LR, fused=fused)
    forward = torch.compile(model) if "model" in compiles else model
    update = torch.compile(optimizer.step) if "optimizer" in compiles else optimizer.step

    def step(x, y):
        loss = forward(x, y)
        loss.backward()
        update()
        optimizer.zero_grad()
        return loss.detach()

    return step


def floor(job):
    """Replays the matrix products, convolutions and attention calls of one eager step, and nothing else."""
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_map_only

    import torch  # isort: skip

    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            name = func.overloadpacket.__name__
            if name in ("mm", "addmm", "bmm") or "convolution" in name or "_attention" in name:
                calls.append((func, tree_map_only(torch.Tensor, torch.Tensor.detach, args), kwargs or {}))
            return func(*args, **(kwargs or {}))

    model, batch = job.model(), job.batches()[0]
    with Record():
        model(*batch).backward()

    def step(x, y):
        with torch.inference_mode():
            for func, args, kwargs in calls:
                func(*args, **kwargs)
        return float("nan")

    return step


def build_ours(backend, job):
    import time

    import trainexport

    model, batch, build = job.model(), job.batches()[0], trainexport.build
    started, extras = (
        time.perf_counter(),
        {"onnx": backend == "onnx", "native": backend == "native" and job.device == "cpu"},
    )
    build(model, job.folder / backend, batch, optimizer={"name": "adamw", "lr": LR}, **extras)
    if backend == "native" and job.device != "cpu":
        from trainexport.builder.backend_check import add_backend

        add_backend(job.folder / backend, backend, job.device)
    return time.perf_counter() - started


def ours(backend, job):
    import trainexport

    trainer = trainexport.load(job.folder / backend, job.device, backend)
    return lambda x, y: trainer.step(x, y).loss


def c_worker(mode, job):
    x, y = zip(*job.batches(as_numpy=True), strict=True)
    return from_c.command(mode, job.folder / "onnx", [x, y])


@dataclass(frozen=True)
class Contender:
    """``build`` returns its seconds, less imports and making the model. ``like`` is whose losses it must repeat."""

    start: Callable
    build: Callable | None = None
    like: str | None = "eager"
    takes_numpy: bool = False
    own_environment: bool = False
    command: Callable | None = None  # for a program that takes worker.py's place, given its mode and the job


CONTENDERS = {
    "eager": Contender(eager),
    "fused eager": Contender(partial(eager, fused=True)),
    "torch.compile": Contender(partial(eager, fused=True, compiles=["model"])),
    "torch.compile, optimizer too": Contender(partial(eager, compiles=["model", "optimizer"])),
    "onnxruntime-training": Contender(peers.start_ort, peers.build_ort, takes_numpy=True, own_environment=True),
    "executorch": Contender(peers.start_executorch, peers.build_executorch, "eager SGD", own_environment=True),
    **{
        name: Contender(partial(ours, name), partial(build_ours, name), takes_numpy=name == "onnx")
        for name in ("fx", "native", "onnx")
    },
    "onnx, from C": Contender(None, partial(build_ours, "onnx"), command=c_worker),
    "floor": Contender(floor, like=None),
}
REFERENCES = {"eager SGD": Contender(partial(eager, kind="SGD"), like=None)}
