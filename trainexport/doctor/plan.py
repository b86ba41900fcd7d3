"""What the doctor can be asked to do, as jobs for child processes, and what they find."""

from dataclasses import dataclass
from typing import Literal

import msgspec

PARTS = ("correctness", "speed")
CASES = ("mlp", "cnn", "gpt", "gpt-dropout", "lstm", "nadam", "bfloat16", "attention-dropout")
CUDA_GRAPH, COMPILE, EAGER = "cuda-graph", "torch.compile", "eager"
CONTENDERS = ("fx", CUDA_GRAPH, "onnx", "native")  # the quickest to set up come first, in case time runs out
ADDED = ("onnx", "native")
SET_UP = "set-up"  # a job's other checks need this one
_TIMED = ("mlp", "cnn", "gpt-dropout", "lstm")

Kind = Literal["machine", "correctness", "preparation", "timing"]
Verdict = Literal["ok", "skipped", "FAILED", "not run"]


class Job(msgspec.Struct, frozen=True):
    """Checks that share a process, for as long as none of them fails."""

    kind: Kind
    device: str
    checks: tuple[str, ...]
    case: str = ""
    contenders: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        if self.kind == "correctness":
            return f"{self.case} on {self.contenders[0]}"
        return f"{self.kind} of {self.case}" if self.case else self.kind


class Finding(msgspec.Struct, frozen=True):
    """The result of one check. ``log`` has a traceback, or the last that a process printed."""

    job: Job
    check: str
    verdict: Verdict
    detail: str
    log: str = ""


class Skipped(Exception):
    """A check cannot run on this machine, for the reason given."""


class Failed(Exception):
    """A check has found something wrong."""


@dataclass(frozen=True)
class Choice:
    """What the user asked for."""

    device: str
    parts: tuple[str, ...] = PARTS
    cases: tuple[str, ...] = CASES
    contenders: tuple[str, ...] = CONTENDERS

    def timed_cases(self) -> list[str]:
        return [case for case in self.cases if case in _TIMED and "speed" in self.parts]


def correctness_jobs(choice: Choice) -> list[Job]:
    jobs = []
    for contender in choice.contenders if "correctness" in choice.parts else ():
        for case in choice.cases:
            checks: tuple[str, ...] = ("eager", "resuming", "bad batch", "synchronisations")
            if case == "attention-dropout":
                checks = ("same seed", "resuming", "new masks", "backward mask")
            jobs.append(Job("correctness", choice.device, (SET_UP, *checks), case, (contender,)))
    return jobs


def preparation_jobs(choice: Choice) -> list[Job]:
    """Building and compiling for the timing, which can share the machine as the timing itself cannot."""
    checks = (SET_UP, COMPILE, *(name for name in ADDED if name in choice.contenders))
    return [Job("preparation", choice.device, checks, case) for case in choice.timed_cases()]


def timing_jobs(choice: Choice, findings: list[Finding]) -> list[Job]:
    """A contender is timed if it was prepared, and has failed no check on that case."""
    jobs = []
    for case in choice.timed_cases():
        own = [each for each in findings if each.job.case == case]
        ready = {each.check for each in own if each.job.kind == "preparation" and each.verdict == "ok"}
        failed = {name for each in own if each.verdict == "FAILED" for name in each.job.contenders}
        if SET_UP in ready:
            ready |= {EAGER, "fx"} if choice.device == "cpu" else {EAGER, "fx", CUDA_GRAPH}
            contenders = tuple(name for name in (EAGER, COMPILE, *choice.contenders) if name in ready - failed)
            jobs.append(Job("timing", choice.device, ("steps",), case, contenders))
    return jobs
