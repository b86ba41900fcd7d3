"""The command: its report, and that it outlives its checks."""

import re
import sys

import psutil
import pytest

from trainexport.doctor import cases, plan, processes, report
from trainexport.doctor.plan import Choice, Finding, Job

QUICK = ("doctor", "--part", "correctness", "--case", "mlp", "--backend", "fx")
# A worker without torch, whose checks do what their names say.
SCRIPTED = """
import subprocess, sys, time, msgspec
from trainexport.doctor.plan import Finding, Job
job = msgspec.json.decode(sys.argv[1], type=Job)
for check in job.checks:
    if check == "hang":
        print("helper", subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"]).pid, flush=True)
        time.sleep(100)
    with open(sys.argv[3], "ab") as file:
        file.write(msgspec.json.encode(Finding(job, check, "ok", "")) + b"\\n")
"""


def test_a_part_passes_and_says_what_it_skipped(cli, tmp_path):
    code, printed = cli(*QUICK, "--backend", "cuda-graph", "--out", "report.txt")
    text = (tmp_path / "report.txt").read_text()
    assert code == 0 and text in printed and "on cpu: PASSED (4 ok, 2 skipped)" in text
    assert re.search(r"(?m)^torch +2\.", text) and "CUDA graphs need --device cuda" in text


@pytest.mark.slow
def test_a_crash_and_an_error_are_reported_and_the_rest_still_run(cli, monkeypatch):
    code = """
import os, signal
from trainexport.doctor import worker
worker.CHECKS["eager"] = lambda contender: os.kill(os.getpid(), signal.SIGKILL)
worker.CHECKS["resuming"] = lambda contender: 1 / 0
worker.main()
"""
    monkeypatch.setattr(processes, "WORKER", (sys.executable, "-c", code))
    code, text = cli(*QUICK)
    assert code == 3 and "on cpu: FAILED" in text and "Traceback" in text
    assert re.search(r"FAILED +eager +its process crashed, with the signal 9", text)
    assert re.search(r"FAILED +resuming +ZeroDivisionError", text) and re.search(r"ok +bad batch", text)


def run_scripted(monkeypatch, tmp_path, seconds, *checks):
    monkeypatch.setattr(processes, "WORKER", (sys.executable, "-c", SCRIPTED))
    jobs, findings = [Job("correctness", "cpu", each, "mlp", ("fx",)) for each in checks], []
    processes.run_jobs(jobs, tmp_path, processes.time.monotonic() + seconds, findings.append, alone=True)
    return findings


def test_a_check_that_hangs_is_stopped_with_its_helpers(monkeypatch, tmp_path):
    monkeypatch.setattr(processes, "PATIENCE", 4)
    findings = run_scripted(monkeypatch, tmp_path, 60, ("first", "hang", "last"))
    assert [each.verdict for each in findings] == ["ok", "FAILED", "ok"] and "hung" in findings[1].detail
    helper = int(findings[1].log.split()[-1])
    assert not psutil.pid_exists(helper) or psutil.Process(helper).status() == psutil.STATUS_ZOMBIE


def test_what_the_time_limit_cuts_off_is_not_proved(monkeypatch, tmp_path):
    findings = run_scripted(monkeypatch, tmp_path, 4, ("first", "hang"), ("other",))
    assert [(each.check, each.verdict) for each in findings] == [
        ("first", "ok"), ("hang", "not run"), ("other", "not run")
    ]  # fmt: skip
    assert not report.is_proved(findings) and "INCOMPLETE" in report.text(Choice("cpu"), findings)


def test_a_device_that_is_not_there_fails_with_the_reason(cli):
    code, text = cli("doctor", "--device", "cuda:99")
    assert code == 3 and "Cannot use the device 'cuda:99'" in text


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--case", "resnet"], "one of 'mlp'"),
        (["--device", "tpu"], "'cuda:N'"),
        (["--out", "missing/report"], "Cannot write the report"),
        (["--part", "speed", "--case", "nadam"], "is timed"),
    ],
)
def test_mistakes_are_found_before_any_work(options, words, cli):
    code, text = cli("doctor", *options)
    assert code == 1 and words in text


def test_only_what_is_ready_and_right_is_timed():
    choice = Choice("cuda", cases=("mlp",))
    (prepared,), checked = plan.preparation_jobs(choice), plan.correctness_jobs(choice)
    findings = [Finding(prepared, check, "skipped" if check == "onnx" else "ok", "") for check in prepared.checks]
    findings.append(Finding(checked[-1], "eager", "FAILED", ""))
    assert plan.timing_jobs(choice, findings)[0].contenders == ("eager", "torch.compile", "fx", "cuda-graph")
    assert tuple(cases.CASES) == plan.CASES


@pytest.mark.slow
def test_the_whole_command(cli, tmp_path):
    code, printed = cli("doctor", "--minutes", 60)
    assert code == 0, printed
    text = (tmp_path / "trainexport-doctor.txt").read_text()
    assert len(re.findall(r"ok +eager", text)) == 7 * 3 and "not run" not in text
    for name in ("eager", "torch.compile", "fx", "onnx", "native"):
        assert len(re.findall(rf"(?m)^ +{name} +[\d.]+ .*x ", text)) == 4
