"""Every contender on every workload, in interleaved rounds. Run it on an idle machine: python -m benchmarks.compare"""

import argparse
import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from benchmarks import results as report
from benchmarks.contenders import CONTENDERS, REFERENCES, Job
from cases.workloads import WORKLOADS

ROOT = Path(__file__).parent.parent
_BATCHES, _ROUND_SECONDS = 4, 0.15
_MIN_ROUNDS, _ENOUGH_SECONDS = 7, 180
_STOLEN_SHARE, _ATTEMPTS = 0.05, 3
# Left out unless they are asked for by name, as they would double the length of a run, or its memory.
_LEFT_OUT = {
    "distilgpt2": {"executorch", "onnx, from C"},
    "lora": {"executorch", "onnx, from C", "torch.compile, optimizer too"},
    "gpt_dropout": {"executorch", "onnxruntime-training", "torch.compile, optimizer too"},
}


class Failed(Exception):
    pass


def stolen_seconds():
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK")


class Worker:
    """It is stopped between its turns, so that its spinning threads take nothing from the next contender."""

    def __init__(self, mode, name, job, root=ROOT, **environment):
        own = name in CONTENDERS and CONTENDERS[name].own_environment
        python = ROOT / f".venv-{name}/bin/python" if own else Path(sys.executable)
        if not python.exists() or (own and job.device != "cpu"):
            raise Failed("not installed")
        self.log = job.folder / f"{name}.{mode}.log"
        environment |= {
            "OMP_NUM_THREADS": str(job.threads),
            "TORCHINDUCTOR_CACHE_DIR": str(job.folder.parent / f"cache-{name.replace(' ', '').replace(',', '-')}"),
        }
        environment["PATH"] = f"{python.parent}{os.pathsep}{os.environ['PATH']}"
        command = [
            python,
            "-m",
            "benchmarks.worker",
            mode,
            name,
            job.workload,
            job.folder,
            job.device,
            str(job.threads),
        ]
        if mode != "build" and name in CONTENDERS and CONTENDERS[name].command:
            command = CONTENDERS[name].command(mode, job)
        self.started = time.perf_counter()
        with self.log.open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self.process = subprocess.Popen(command, cwd=root, env=os.environ | environment, text=True, **pipes)

    def answer(self):
        if not (line := self.process.stdout.readline()):
            errors = [line for line in self.log.read_text().splitlines() if "Error" in line or "Exception" in line]
            raise Failed(f"fails: {errors[-1][:200] if errors else f'exit code {self.process.wait()}'}")
        return json.loads(line)

    def round(self):
        """A round is taken again where the host of a virtual machine held back the cores. The calmest one counts."""
        self.process.send_signal(signal.SIGCONT)
        attempts = []
        while len(attempts) < _ATTEMPTS and (not attempts or min(attempts)[0] > _STOLEN_SHARE):
            started, stolen = time.perf_counter(), stolen_seconds()
            print(_ROUND_SECONDS, file=self.process.stdin, flush=True)
            seconds = self.answer()
            attempts.append(((stolen_seconds() - stolen) / (time.perf_counter() - started) / os.cpu_count(), seconds))
        self.process.send_signal(signal.SIGSTOP)
        return min(attempts)[1]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()


def prepare(job):
    torch.manual_seed(0)
    model, make_batch = WORKLOADS[job.workload]()
    save_file({key: tensor.clone() for key, tensor in model.state_dict().items()}, job.folder / "weights.safetensors")
    for name, tensors in zip("xy", zip(*(make_batch() for _ in range(_BATCHES)), strict=True), strict=True):
        np.save(job.folder / f"{name}.npy", torch.stack(tensors).numpy())


def require_same_step(job, name, losses, known):
    """On one batch again and again, the loss must start where the reference's does and fall as far."""
    if (like := CONTENDERS[name].like) is None:
        return
    if like in REFERENCES and like not in known:
        with Worker("time", like, job) as worker:
            known[like] = (worker.answer(), worker.answer())[1]
    expected, slack = known.setdefault(like, losses), 10 if job.workload == "gpt_dropout" else 1
    allowed = slack * (1e-4 * expected[0] + 0.02 * abs(expected[0] - expected[-1]))
    if not np.allclose(losses, expected, rtol=0, atol=allowed):
        raise Failed(f"takes another step: its losses are {np.round(losses, 4)}, not {np.round(expected, 4)}")


@contextlib.contextmanager
def noting_failure(found):
    try:
        yield
    except Failed as why:
        found.clear()
        found["failed"] = str(why)
    except BrokenPipeError:
        found.clear()
        found["failed"] = "was killed, perhaps for lack of memory"


def build(job, name):
    """A kept folder's build is used again, with the seconds that it took then."""
    if not (record := job.folder / f"{name}.seconds").exists():
        with Worker("build", name, job) as worker:
            record.write_text(str(worker.answer()))
    return float(record.read_text())


def start(job, name, found, known, stack):
    worker = stack.enter_context(Worker("time", name, job))
    found["first_call"] = worker.answer()
    found["first_step"] = time.perf_counter() - worker.started
    require_same_step(job, name, worker.answer(), known)
    worker.round()
    return worker


def run(job, names, rounds, memory):
    prepare(job)
    found, known, workers = {name: {} for name in names}, {}, {}
    for name in (name for name in names if CONTENDERS[name].build):  # first, while no other contender holds memory
        with noting_failure(found[name]):
            found[name]["build"] = build(job, name)
    with contextlib.ExitStack() as stack:
        for name in (name for name in names if "failed" not in found[name]):
            with noting_failure(found[name]):
                workers[name] = start(job, name, found[name], known, stack)
            print(job.workload, name, found[name], file=sys.stderr, flush=True)
        end = time.perf_counter() + _ENOUGH_SECONDS
        for _ in itertools.takewhile(lambda done: done < _MIN_ROUNDS or time.perf_counter() < end, range(rounds)):
            for name in (name for name in workers if "failed" not in found[name]):
                with noting_failure(found[name]):
                    found[name].setdefault("rounds", []).append(workers[name].round())
    for name in (name for name in names if memory and "rounds" in found[name] and name != "floor"):
        # With a fixed threshold, glibc returns each freed tensor to the system, so that RSS follows live memory.
        with Worker("memory", name, job, MALLOC_MMAP_THRESHOLD_="65536") as worker:
            found[name] |= worker.answer()
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--memory", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--out", type=Path, default=ROOT / "out/benchmark", help="for results.json and speed.svg")
    parser.add_argument("--keep", type=Path, help="keep builds and compiler caches here, and use those already there")
    options, results = parser.parse_args(), {}
    options.out.mkdir(parents=True, exist_ok=True)
    with contextlib.nullcontext(options.keep.resolve()) if options.keep else tempfile.TemporaryDirectory() as work:
        # distilgpt2 goes first, so that it meets each contender's compiler cache empty.
        for workload in sorted(options.workloads, key=lambda name: name != "distilgpt2"):
            names = options.contenders or [name for name in CONTENDERS if name not in _LEFT_OUT.get(workload, ())]
            job = Job(workload, Path(work, workload), options.device, options.threads)
            job.folder.mkdir(parents=True, exist_ok=True)
            results[workload] = run(job, list(dict.fromkeys(["eager", *names])), options.rounds, options.memory)
            ordered = {name: results[name] for name in options.workloads if name in results}
            (options.out / "results.json").write_text(json.dumps(ordered, indent=1))
    report.show(options.out / "results.json")


if __name__ == "__main__":
    main()
