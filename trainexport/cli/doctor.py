"""``trainexport doctor``"""

import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from trainexport.cli.terminal import Device, say
from trainexport.doctor.plan import CASES, CONTENDERS, PARTS, Choice
from trainexport.errors import Error, InputError, some

NOT_PROVED = 3


def _chosen(given: list[str] | None, known: Sequence[str], option: str) -> tuple[str, ...]:
    if unknown := [name for name in given or () if name not in known]:
        raise InputError(f"Expected {option} to be one of {some(known, len(known))}, and found {unknown[0]!r}.")
    return tuple(name for name in known if not given or name in given)


def _write(path: Path, text: str, mode: str) -> None:
    try:
        with path.open(mode, encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"Cannot write the report {path}: {error.strerror}.") from error


def doctor(
    device: Device = "cpu",
    out: Annotated[Path, Option("--out", "-o", help="Where the report goes.")] = Path("trainexport-doctor.txt"),
    part: Annotated[list[str] | None, Option(help=f"Only this part: {', '.join(PARTS)}.")] = None,
    case: Annotated[list[str] | None, Option(help=f"Only these cases: {', '.join(CASES)}.")] = None,
    backend: Annotated[list[str] | None, Option(help=f"Only these backends: {', '.join(CONTENDERS)}.")] = None,
    minutes: Annotated[float, Option(min=0, help="The time limit for the whole command.")] = 9.5,
) -> None:
    """Prove that training works on this machine, time it beside PyTorch, and write a report.

    Exits with 0 if all is well, and with 3 if a check failed or the time ran out before one of correctness.
    """
    from trainexport.doctor import report
    from trainexport.doctor.examination import examine

    if not re.fullmatch(r"cpu|cuda(:\d+)?", device):
        raise InputError(f"Expected the device to be 'cpu', 'cuda' or 'cuda:N', and found {device!r}.")
    if find_spec("torch") is None:
        raise Error("The doctor builds its own artifacts, so it needs torch, which is not installed.")
    choice = Choice(
        device,
        _chosen(part, PARTS, "--part"),
        _chosen(case, CASES, "--case"),
        _chosen(backend, CONTENDERS, "--backend"),
    )
    if choice.parts == ("speed",) and not choice.timed_cases():
        raise InputError(f"None of {some(choice.cases)} is timed. Choose another --case, or another --part.")
    _write(out, "", "a")  # a path that cannot be written is better found now
    findings = examine(choice, minutes * 60, lambda finding: say(report.progress_line(finding)))
    text = report.text(choice, findings)
    print(text, end="")
    _write(out, text, "w")
    say(f"Wrote {out}.")
    if not report.is_proved(findings):
        raise typer.Exit(NOT_PROVED)
