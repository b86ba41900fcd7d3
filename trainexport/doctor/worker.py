"""A child process of the doctor: ``python -m trainexport.doctor.worker JOB SCRATCH RESULTS``."""

import sys
import traceback
from pathlib import Path

import msgspec
import torch

from trainexport._torch.patches import use_gpu
from trainexport.backends.devices import find_device
from trainexport.doctor import correctness, machine, masks, speed
from trainexport.doctor.cases import CASES
from trainexport.doctor.contender import Contender
from trainexport.doctor.plan import SET_UP, Failed, Finding, Job, Skipped
from trainexport.errors import first_line

CHECKS = {
    SET_UP: Contender.set_up,
    "eager": correctness.follows_eager,
    "resuming": correctness.resumes,
    "bad batch": correctness.refuses_bad_batch,
    "synchronisations": correctness.synchronises_once,
    "same seed": masks.repeat_from_seed,
    "new masks": masks.differ_between_steps,
    "backward mask": masks.same_in_backward,
}


def _run(job: Job, check: str, scratch: Path, device: str) -> str:
    """What a check says if it passes."""
    if job.kind == "machine":
        return machine.details(device)
    case = CASES[job.case]
    if job.kind == "correctness":
        return CHECKS[check](Contender(job.contenders[0], case, device, scratch / job.title))
    if job.kind == "preparation":
        return speed.prepare(check, case, device, scratch / job.case)
    return f"{job.case}: {speed.table(job.contenders, case, device, scratch / job.case)}"


def finding_of(job: Job, check: str, scratch: Path) -> Finding:
    try:
        device = find_device(job.device)
        if device.type == "cuda":
            use_gpu(device)
        detail = _run(job, check, scratch, str(device))
        if device.type == "cuda":
            torch.cuda.synchronize()  # a late failure belongs to this check
    except Skipped as reason:
        return Finding(job, check, "skipped", str(reason))
    except Failed as problem:
        return Finding(job, check, "FAILED", str(problem))
    except Exception as error:
        return Finding(job, check, "FAILED", f"{type(error).__name__}: {first_line(error)}", traceback.format_exc())
    return Finding(job, check, "ok", detail)


def main() -> None:
    job, scratch, results = msgspec.json.decode(sys.argv[1], type=Job), Path(sys.argv[2]), Path(sys.argv[3])
    for check in job.checks:
        finding = finding_of(job, check, scratch)
        with results.open("ab") as file:
            file.write(msgspec.json.encode(finding) + b"\n")
        if finding.verdict == "FAILED" or (check == SET_UP and finding.verdict != "ok"):
            return


if __name__ == "__main__":
    main()
