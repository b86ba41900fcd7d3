"""This checkout beside earlier commits, in interleaved rounds: python -m benchmarks.revisions COMMIT...

Each commit builds its own artifacts and runs them with its own code. Run it on an idle machine.
"""

import argparse
import contextlib
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

from benchmarks.compare import ROOT, Worker, prepare
from benchmarks.contenders import Job
from cases.workloads import WORKLOADS


def check_out(commit, folder):
    """The commit's package, beside this checkout's workloads and workers."""
    for name in ("benchmarks", "cases"):
        shutil.copytree(ROOT / name, folder / name)
    archive = subprocess.check_output(["git", "archive", commit, "trainexport"], cwd=ROOT)
    subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
    return folder


def measure(backend, jobs, roots, rounds):
    """For each version, the seconds that its build took, and its step time in each round."""
    builds, workers = {}, {}
    for name, job in jobs.items():
        with Worker("build", backend, job, roots[name]) as worker:
            builds[name] = worker.answer()
    with contextlib.ExitStack() as stack:
        for name, job in jobs.items():
            workers[name] = stack.enter_context(Worker("time", backend, job, roots[name]))
            workers[name].answer()  # the first call's time
            workers[name].answer()  # the first losses
            workers[name].round()
        times = [{name: worker.round() for name, worker in workers.items()} for _ in range(rounds)]
    return builds, times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commits", nargs="+")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["tiny", "mlp", "cnn", "gpt"])
    parser.add_argument("--backends", nargs="+", default=["fx", "onnx", "native"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    print("| Workload | Backend | Against | Step time, as a multiple | Seconds to build, now and then |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as work:
        roots = {"now": ROOT} | {commit: check_out(commit, Path(work, commit)) for commit in options.commits}
        for workload in options.workloads:
            jobs = {name: Job(workload, Path(work, name, workload), "cpu", options.threads) for name in roots}
            for job in jobs.values():
                job.folder.mkdir(parents=True)
                prepare(job)
            for backend in options.backends:
                builds, times = measure(backend, jobs, roots, options.rounds)
                for commit in options.commits:
                    low, median, high = statistics.quantiles([each["now"] / each[commit] for each in times], n=4)
                    ratio = f"{median:.3f} ± {(high - low) / 2:.3f}"
                    seconds = f"{builds['now']:.1f}, {builds[commit]:.1f}"
                    print(f"| {workload} | {backend} | {commit} | {ratio} | {seconds} |", flush=True)


if __name__ == "__main__":
    main()
