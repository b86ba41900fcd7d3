"""The doctor's findings as one page of plain text."""

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from trainexport.doctor.plan import CASES, CONTENDERS, Choice, Finding

_SPEED = ("preparation", "timing")


def is_proved(findings: Sequence[Finding]) -> bool:
    """Nothing failed, something passed, and the time limit cut off nothing but timings."""
    cut_off = any(each.verdict == "not run" and each.job.kind not in _SPEED for each in findings)
    passed = any(each.verdict == "ok" and each.job.kind in ("correctness", "timing") for each in findings)
    return passed and not cut_off and all(each.verdict != "FAILED" for each in findings)


def progress_line(finding: Finding) -> str:
    return f"{finding.verdict:8} {finding.job.title}: {finding.check}"


def _indented(text: str) -> str:
    return textwrap.indent(text, "    ")


def _correctness(findings: Sequence[Finding]) -> Iterator[str]:
    title = ""
    for each in sorted(
        findings, key=lambda each: (CONTENDERS.index(each.job.contenders[0]), CASES.index(each.job.case))
    ):
        if each.job.title != title:
            yield (title := each.job.title)
        yield _indented(f"{each.verdict:8} {each.check:17} {each.detail}")


def _speed(findings: Sequence[Finding]) -> Iterator[str]:
    for each in sorted(findings, key=lambda each: (CASES.index(each.job.case), each.job.kind != "timing")):
        if each.verdict != "ok":
            yield f"{progress_line(each)}: {each.detail}"
        elif each.job.kind == "timing":
            yield each.detail


def _problems(findings: Sequence[Finding]) -> Iterator[str]:
    for each in findings:
        if each.verdict == "FAILED" or (each.verdict == "not run" and each.job.kind not in _SPEED):
            yield f"{progress_line(each)}: {each.detail}"


def text(choice: Choice, findings: Sequence[Finding]) -> str:
    counts = Counter(each.verdict for each in findings if each.job.kind != "machine" or each.verdict != "ok")
    verdict = "PASSED" if is_proved(findings) else "FAILED" if counts["FAILED"] else "INCOMPLETE"
    tally = ", ".join(f"{count} {name.lower()}" for name, count in sorted(counts.items()))
    asked = f"Parts: {', '.join(choice.parts)}. Backends: {', '.join(choice.contenders)}."
    sections = {
        f"trainexport doctor on {choice.device}: {verdict} ({tally})": [asked, *_problems(findings)],
        "Machine": [each.detail for each in findings if each.job.kind == "machine" and each.verdict == "ok"],
        "Correctness": [*_correctness([each for each in findings if each.job.kind == "correctness"])],
        "Speed": [*_speed([each for each in findings if each.job.kind in _SPEED])],
        "Logs": [f"{progress_line(each)}\n{_indented(each.log)}" for each in findings if each.log],
    }
    return "\n".join("\n".join([title, "=" * len(title), *lines, ""]) for title, lines in sections.items() if lines)
