"""The order of the doctor's jobs, and how they share the time."""

import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from trainexport.doctor import plan
from trainexport.doctor.plan import Choice, Finding, Job
from trainexport.doctor.processes import run_jobs

_TIMING_SHARE = 0.25  # of the time limit, which is kept for the timing


def examine(choice: Choice, seconds: float, show: Callable[[Finding], None]) -> list[Finding]:
    """Run what was chosen, and ``show`` each finding as it comes. Ctrl-C or SIGTERM ends it with what it has."""
    findings: list[Finding] = []
    end = time.monotonic() + seconds
    machine = Job("machine", choice.device, ("details",))

    def found(finding: Finding) -> None:
        findings.append(finding)
        show(finding)

    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="trainexport-doctor-", ignore_cleanup_errors=True) as folder:
        scratch = Path(folder)
        try:
            run_jobs([machine], scratch, end, found, alone=True)
            if findings[0].verdict == "ok":
                kept = seconds * _TIMING_SHARE if choice.timed_cases() else 0
                jobs = [*plan.correctness_jobs(choice), *plan.preparation_jobs(choice)]
                run_jobs(jobs, scratch, end - kept, found, alone=False)
                run_jobs(plan.timing_jobs(choice, findings), scratch, end, found, alone=True)
        except KeyboardInterrupt:
            findings.append(Finding(machine, "the rest", "not run", "the doctor was interrupted"))
        finally:
            signal.signal(signal.SIGTERM, handler)
    return findings
