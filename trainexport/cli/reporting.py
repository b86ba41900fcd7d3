"""What a training run shows as it goes: a progress bar, a line for each epoch, and a JSON Lines log."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from trainexport.errors import InputError
from trainexport.runtime.result import Result


def _is_before(line: bytes, step: int) -> bool:
    """Whether a line of the log is a whole record of this step or an earlier one."""
    try:
        return line.endswith(b"\n") and json.loads(line)["step"] <= step
    except (ValueError, LookupError, TypeError):
        return False


def _open_log(path: Path, step: int) -> IO[str]:
    """Records past the resumed step go, as those steps are taken again. Any other earlier file is moved aside."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_file() and path.stat().st_size:
            with path.open("r+b") as file:
                kept = 0
                while step and _is_before(line := file.readline(), step):
                    kept += len(line)
                if kept:
                    file.truncate(kept)
            if not kept:
                path.replace(path.with_name(f"{path.name}.previous"))
        return path.open("a", buffering=1)
    except OSError as error:
        raise InputError(f"Cannot write the log {path}: {error.strerror}.") from error


class Reporter:
    """Shows each step and epoch, and writes it to the log if there is one."""

    def __init__(self, progress: Progress, log: IO[str] | None, steps: int, done: int) -> None:
        self._progress, self.log = progress, log
        self._task = progress.add_task("", total=steps, completed=done)

    def _record(self, record: Mapping[str, object]) -> None:
        if self.log:
            finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
            try:
                self.log.write(json.dumps(finite) + "\n")
            except OSError as error:
                raise InputError(f"Cannot write the log {self.log.name}: {error.strerror}.") from error

    def step(self, step: int, epoch: int, loss: float, details: Mapping[str, object]) -> None:
        self._record({"step": step, "epoch": epoch, "loss": loss, **details})
        self._progress.update(self._task, completed=step, description=f"epoch {epoch}  loss {loss:.4f}")

    def epoch(self, step: int, epoch: int, losses: Mapping[str, float]) -> None:
        self._record({"step": step, "epoch": epoch, **losses})
        figures = ", ".join(f"{name.replace('_', ' ')} {value:.4f}" for name, value in losses.items())
        print(f"epoch {epoch}: {figures}", flush=True)


@contextlib.contextmanager
def reporting(log: Path | None, steps: int, done: int, shown: bool) -> Iterator[Reporter]:
    """A reporter for a run of ``steps``, of which some are ``done``. Only one rank's is ``shown`` and logs."""
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    console = Console(stderr=True)
    with contextlib.ExitStack() as stack:
        file = _open_log(log, done) if log and shown else None
        if file:
            stack.enter_context(contextlib.suppress(OSError))  # a failed write has been reported already
            stack.enter_context(file)
        bar = Progress(
            *columns, console=console, disable=not shown, refresh_per_second=4, redirect_stdout=Console().is_terminal
        )
        yield Reporter(stack.enter_context(bar), file, steps, done)


def scalars_of(outputs: object) -> dict[str, float]:
    """The single numbers that the user's own step returned, by name or position."""
    items = outputs.items() if isinstance(outputs, dict) else enumerate(outputs) if isinstance(outputs, tuple) else ()
    return {str(name): float(value) for name, value in items if getattr(value, "shape", None) == ()}


def loss_to_report(result: Result) -> float:
    """For a step that returns no loss as such, it is the sum of the finite numbers that it does return."""
    if result.loss is not None:
        return float(result.loss)
    return math.fsum(filter(math.isfinite, scalars_of(result.outputs).values()))
