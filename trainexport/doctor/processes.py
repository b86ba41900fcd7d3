"""Running jobs in child processes, so that a crash, a hang or a poisoned GPU costs one check and no more."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from trainexport.doctor.plan import SET_UP, Finding, Job, Verdict

WORKER = (sys.executable, "-m", "trainexport.doctor.worker")
PATIENCE = 240.0  # seconds for one check
_POLL_SECONDS = 0.05
_SECONDS_TO_DIE = 5
_LOG_LINES = 30
_MOST_AT_ONCE = 6  # each holds a CUDA context


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Child:
    """A process that runs a job's checks in order, and adds a line to a file for each. It stops at a failure."""

    def __init__(self, job: Job, scratch: Path, threads: int | None) -> None:
        self.job, self.left = job, list(job.checks)
        self._results, self._log = scratch / f"{job.title}.jsonl", scratch / f"{job.title}.log"
        self._results.write_bytes(b"")
        self._heard_at = time.monotonic()
        environment = os.environ | {"PYTHONFAULTHANDLER": "1"}
        if threads:
            environment.setdefault("OMP_NUM_THREADS", str(threads))
            environment.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(threads))
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [*WORKER, msgspec.json.encode(job).decode(), str(scratch), str(self._results)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                start_new_session=True,  # so that its compilers can be stopped with it
            )

    def stop(self) -> None:
        if sys.platform == "win32":
            self._process.kill()
        else:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # one that is stuck in a driver cannot be killed
            self._process.wait(_SECONDS_TO_DIE)

    def _failure(self, detail: str) -> Finding:
        lines = self._log.read_text(errors="replace").splitlines()
        shown = lines if len(lines) <= 2 * _LOG_LINES else [*lines[:_LOG_LINES], "...", *lines[-_LOG_LINES:]]
        return Finding(self.job, self.left.pop(0), "FAILED", detail, "\n".join(shown))

    def news(self) -> list[Finding]:
        """What it has found since the last call. A crash or a hang counts against the check in hand."""
        code = self._process.poll()
        lines = self._results.read_bytes().split(b"\n")[len(self.job.checks) - len(self.left) : -1]
        if lines:
            self._heard_at, self.left = time.monotonic(), self.left[len(lines) :]
            return [msgspec.json.decode(line, type=Finding) for line in lines]
        if code is not None:
            how = f"the signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"the exit code {code}"
            return [self._failure(f"its process crashed, with {how}")]
        if time.monotonic() - self._heard_at > PATIENCE:
            return [self._failure(f"it hung: there was no result after {PATIENCE:g} seconds")]
        return []


def run_jobs(jobs: Sequence[Job], scratch: Path, until: float, found: Callable[[Finding], None], alone: bool) -> None:
    """Call ``found`` for each check, by the ``time.monotonic()`` given. Jobs run side by side, unless ``alone``.

    The checks after a failed one get a new process. Those after a set-up that did not succeed are dropped.
    """
    at_once = 1 if alone else max(1, min(_MOST_AT_ONCE, cores(), len(jobs)))
    waiting, running = deque(jobs), list[_Child]()

    def attend(child: _Child) -> None:
        news = child.news()
        verdicts: dict[str, Verdict] = {each.check: each.verdict for each in news}
        is_set_up = verdicts.get(SET_UP, "ok") == "ok"
        if not child.left or not is_set_up or "FAILED" in verdicts.values():
            child.stop()
            running.remove(child)
            if child.left and is_set_up:
                waiting.appendleft(msgspec.structs.replace(child.job, checks=tuple(child.left)))
        for finding in news:
            found(finding)

    try:
        while (waiting or running) and time.monotonic() < until:
            while waiting and len(running) < at_once:
                running.append(_Child(waiting.popleft(), scratch, None if alone else cores() // at_once))
            time.sleep(_POLL_SECONDS)
            for child in list(running):
                attend(child)
    finally:
        for child in running:
            child.stop()
        for job, checks in [*((child.job, child.left) for child in running), *((job, job.checks) for job in waiting)]:
            why = "the time limit was reached" if time.monotonic() >= until else "the doctor was interrupted"
            found(Finding(job, ", ".join(checks), "not run", why))
