"""Building and loading LoRA on a language model, in eager steps' time: python -m benchmarks.building

It downloads the model. The build is for fx, in float32, with its check. Eager steps are timed before and after each
measurement, and their median is its unit. Use an idle machine.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch

import trainexport
from benchmarks import language_model

_EAGER_STEPS, _LOADS = 3, 5
# Each load has a new process. Importing torch is not counted, as it is not in an eager step.
_FIRST_STEP = """
import sys, time, numpy, torch, trainexport
ids, started = numpy.load(sys.argv[1] + "/rows.npy")[0], time.perf_counter()
trainexport.load(sys.argv[1] + "/artifact").step(input_ids=ids, labels=ids)
print(time.perf_counter() - started)
"""


def seconds(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def measure(options):
    language_model.write_rows(options)
    row = np.load(options.keep / "rows.npy")[0]
    step, _ = language_model.eager_calls(options)
    model, optimizer = language_model.adapted_model(options.model)

    def eager_steps(count):
        return [seconds(lambda: step(row)) for _ in range(count)]

    def build():
        batch = dict.fromkeys(("input_ids", "labels"), torch.from_numpy(row))
        lengths = {name: {1: torch.export.Dim.DYNAMIC} for name in batch}
        trainexport.build(model, options.keep / "artifact", kwargs=batch, dynamic_shapes=lengths, optimizer=optimizer)

    before = eager_steps(1 + _EAGER_STEPS)[1:]
    built = seconds(build)
    unit = statistics.median(before + eager_steps(_EAGER_STEPS))
    print(f"Building: {built:.0f} s, or {built / unit:.1f} eager steps of {unit:.2f} s")
    command = [sys.executable, "-c", _FIRST_STEP, options.keep]
    loads = [(float(subprocess.check_output(command)), *eager_steps(1)) for _ in range(_LOADS)]
    ratio = statistics.median(load / eager for load, eager in loads)
    print(
        f"Loading and the first step: {statistics.median(load for load, _ in loads):.1f} s, or {ratio:.2f} eager steps"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--length", type=int, default=256, help="tokens in the one row of a batch")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        options.keep = Path(scratch)
        measure(options)


if __name__ == "__main__":
    main()
