"""Step time and peak memory, beside eager PyTorch and ``torch.compile``."""

import functools
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from trainexport.artifact.reader import Artifact
from trainexport.backends import registry
from trainexport.doctor.cases import Case, Size
from trainexport.doctor.contender import Contender
from trainexport.doctor.memory import Step, with_peak
from trainexport.doctor.plan import COMPILE, EAGER, SET_UP, Skipped
from trainexport.errors import first_line
from trainexport.runtime.inputs import dimensions

_WARM_UP, _ROUNDS, _SECONDS_A_ROUND = 5, 7, 0.1
_EXAMPLE_SHARE = 4  # a build for a GPU takes a quarter of the batch, as its own check runs on the CPU


def _size(case: Case, device: str) -> Size:
    return case.small if device == "cpu" else case.large


def _pytorch_step(case: Case, device: str, compiled: bool) -> Step:
    """The usual loop at its best: a fused optimizer, and no waiting for the loss."""
    size = _size(case, device)
    model, batch = size.model().to(device), [tensor.to(device) for tensor in size.batch(0)]
    optimizer = case.optimizer(model.parameters(), fused=True)
    forward = torch.compile(model, mode="reduce-overhead") if compiled else model

    def step() -> None:
        optimizer.zero_grad()
        if compiled:
            torch.compiler.cudagraph_mark_step_begin()
        forward(*batch).backward()
        optimizer.step()

    return step


def _warm_step(name: str, case: Case, device: str, folder: Path) -> Step:
    if name in (EAGER, COMPILE):
        step = _pytorch_step(case, device, name == COMPILE)
    else:
        contender = Contender(name, case, device, folder)
        step = functools.partial(contender.trainer().step, *contender.placed(_size(case, device).batch(0)))
    for _ in range(_WARM_UP):
        step()
    return step


def prepare(name: str, case: Case, device: str, folder: Path) -> str:
    """Build the artifact, add a backend to it, or fill the cache of ``torch.compile``."""
    size, contender = _size(case, device), Contender(name, case, device, folder)
    if name == SET_UP:
        folder.mkdir(exist_ok=True)
        case.build(size, contender.artifact, None if device == "cpu" else size.shape[0] // _EXAMPLE_SHARE)
    elif name == COMPILE:
        try:
            _warm_step(name, case, device, folder)
        except Exception as error:  # it is only a yardstick
            raise Skipped(f"it does not work here ({first_line(error)})") from error
    else:
        contender.require_usable()
        contender.add_to_artifact()
        manifest = Artifact(contender.artifact).manifest
        dims = dimensions(manifest.signatures["train"], [tuple(tensor.shape) for tensor in size.batch(0)])
        if not registry.find(name).has_own_code(manifest, device, "step", dims):
            raise Skipped("it does not cover this size of batch, which would run as on fx")
    return "ready"


def _seconds(step: Step, count: int, device: str) -> float:
    """The mean time of a step, until the device has finished them all."""
    wait = torch.cpu.synchronize if device == "cpu" else torch.cuda.synchronize
    wait()
    start = time.perf_counter()
    for _ in range(count):
        step()
    wait()
    return (time.perf_counter() - start) / count


def table(names: Sequence[str], case: Case, device: str, folder: Path) -> str:
    """The contenders take turns in each round, so that a change in the machine's load reaches them all."""
    steps, peaks = {}, {}
    for name in names:
        make = functools.partial(_warm_step, name, case, device, folder)
        steps[name], peaks[name] = with_peak(make, device, on_torch=name != "onnx")
    counts = {name: max(3, round(_SECONDS_A_ROUND / _seconds(step, 3, device))) for name, step in steps.items()}
    rounds = [{name: _seconds(step, counts[name], device) for name, step in steps.items()} for _ in range(_ROUNDS)]
    eager, size = statistics.median(each[EAGER] for each in rounds), _size(case, device)
    parameters = sum(each.numel() for each in size.model().parameters())
    memory = "MiB above state" if device == "cpu" else "peak MiB"
    lines = [
        f"{parameters:,} parameters, inputs of {list(size.shape)}, median of {_ROUNDS} rounds",
        f"    {'':14}{'ms a step':>10}{'range':>20}{'speed-up':>10}{memory:>17}",
    ]
    for name, peak in peaks.items():
        times = [each[name] * 1e3 for each in rounds]
        median, spread = statistics.median(times), f"{min(times):.3f} to {max(times):.3f}"
        mebibytes = "unknown" if peak is None else f"{peak / 2**20:.1f}"
        lines.append(f"    {name:14}{median:10.3f}{spread:>20}{eager * 1e3 / median:9.2f}x{mebibytes:>17}")
    return "\n".join(lines)
