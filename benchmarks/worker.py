"""One contender in a process of its own, so that none shares an allocator or a thread pool with another.

It answers on standard output, one JSON value a line. In `time` mode, each line of its input asks for a round.
"""

import json
import os
import re
import statistics
import sys
import time
from pathlib import Path

from benchmarks.contenders import CONTENDERS, REFERENCES, Job

_CHECKED_STEPS, _MIN_STEPS, _LONG_STEP = 4, 2, 1.0


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def measure_memory(job, step, batches):
    """The resting state is what the process holds between steps, once the optimizer's state exists."""
    for batch in batches[:2]:
        step(*batch)
    if job.device != "cpu":
        import torch

        torch.cuda.reset_peak_memory_stats()
        resting = torch.cuda.memory_allocated() / 1e6
        step(*batches[2])
        return {"resting": resting, "peak": torch.cuda.max_memory_allocated() / 1e6}
    resting = megabytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")
    for batch in batches[2:4]:
        step(*batch)
    return {"resting": resting, "peak": megabytes("VmHWM")}


def one_round(step, batches, seconds):
    """The median step. Reading the loss waits for a GPU."""
    times, end = [], time.perf_counter() + seconds
    while time.perf_counter() < end or (len(times) < _MIN_STEPS and sum(times) < _LONG_STEP):
        batch, started = batches[len(times) % len(batches)], time.perf_counter()
        float(step(*batch))
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def main(mode, name, workload, folder, device, threads):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a library prints must not look like an answer
    job, contender = Job(workload, Path(folder), device, int(threads)), (CONTENDERS | REFERENCES)[name]
    if mode == "build":
        return print(json.dumps(contender.build(job)), file=answers)
    step, batches = contender.start(job), job.batches(contender.takes_numpy)
    if mode == "memory":
        return print(json.dumps(measure_memory(job, step, batches)), file=answers)
    started = time.perf_counter()
    first = float(step(*batches[0]))
    print(json.dumps(time.perf_counter() - started), file=answers)
    print(json.dumps([first, *(float(step(*batches[0])) for _ in range(_CHECKED_STEPS - 1))]), file=answers)
    for line in sys.stdin:
        print(json.dumps(one_round(step, batches, float(line))), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
