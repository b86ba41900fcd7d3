"""The loop behind ``trainexport train``: epochs, validation, checkpoints and resuming."""

import contextlib
import math
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from trainexport.artifact import checkpoint
from trainexport.artifact.reader import Artifact
from trainexport.cli.ranks import Ranks
from trainexport.cli.reporting import Reporter, reporting
from trainexport.cli.terminal import say
from trainexport.data.batches import Batches
from trainexport.data.dataset import Columns, open_dataset
from trainexport.errors import Error, InputError, some
from trainexport.runtime.trainer import load

_SECONDS_BETWEEN_SAVES = 60


@dataclass(frozen=True)
class Settings:
    artifact: Path
    data: list[Path]
    validation: list[Path]
    chosen: dict[str, str]
    decimal: str | None
    epochs: int
    batch_size: int | None
    checkpoint: Path
    checkpoint_every: int | None
    resume: bool
    log: Path | None
    lr: float | None
    seed: int | None
    shuffle: bool
    backend: str


class Position(msgspec.Struct):
    """How far a run has come, and what its order of batches depends on. It is kept in the checkpoint's notes."""

    seed: int
    shuffle: bool
    rows: int = 0
    batch_size: int = 0
    ranks: int = 1
    step: int = 0
    epoch: int = 0
    batch: int = 0
    loss_sum: float = 0.0
    rows_seen: float = 0.0
    columns: Columns = {}


class Run:
    def __init__(self, settings: Settings, ranks: Ranks) -> None:
        self.settings, self.ranks, self.first = settings, ranks, ranks.rank == 0
        artifact = Artifact(settings.artifact)
        signatures, self.skips = artifact.manifest.signatures, artifact.manifest.recipe.skip_nonfinite
        self._check_paths(artifact)
        self.trainer = load(
            artifact.path, ranks.device, settings.backend, settings.seed or 0, process_group=ranks.group
        )
        earlier = self._resumed()
        reading = settings.chosen, settings.decimal
        self.data = open_dataset(settings.data, signatures["train"], *reading, earlier.columns if earlier else {})
        for key, names in self.data.columns.items() if self.first else ():
            say(f"The input {key!r} takes these columns, in this order: {some(names, 8)}.")
        size = settings.batch_size or (earlier.batch_size if earlier else None)
        self.batches = Batches.of(signatures["train"], len(self.data), size, ranks.count)
        self.at = self._position(earlier)
        self.at.columns = self.at.columns | self.data.columns
        if self.batches.dropped and self.first:
            say(f"Each epoch leaves out {self.batches.dropped} rows: the artifact takes no batch of that size.")
        if settings.validation:
            artifact.graph("evaluate")
            self.held_out = open_dataset(settings.validation, signatures["evaluate"], *reading, self.at.columns)
            self.held_out_batches = Batches.of(signatures["evaluate"], len(self.held_out), self.batches.size)
        if settings.lr is not None:
            self.trainer.lr = settings.lr
        self._signal, self._saved_at, self._owns_file = 0, time.monotonic(), settings.resume

    def _check_paths(self, artifact: Artifact) -> None:
        settings = self.settings
        checkpoint.check_destination(settings.checkpoint)
        written = [path.resolve() for path in (settings.checkpoint, settings.log) if path]
        read = {path.resolve() for path in (*settings.data, *settings.validation, artifact.path)}
        if len(set(written)) < len(written) or not read.isdisjoint(written):
            raise InputError("The checkpoint and the log need files of their own, apart from the data and each other.")

    def _resumed(self) -> Position | None:
        path = self.settings.checkpoint
        if not self.settings.resume:
            return None
        if self.ranks.total([path.exists()])[0] == 0:
            say(f"There is no {path} to resume from, so this run starts from the artifact.")
            return None
        notes = self.trainer.load_checkpoint(path)
        try:
            return msgspec.convert(notes.get("position"), Position | None)
        except msgspec.ValidationError as error:
            raise InputError(f"{path} has no valid place in the data: {error}.") from None

    def _position(self, earlier: Position | None) -> Position:
        seed = self.settings.seed if self.settings.seed is not None else earlier.seed if earlier else 0
        now = Position(seed, self.settings.shuffle, len(self.data), self.batches.size, self.ranks.count)
        if earlier is None:
            return now
        names = ("seed", "shuffle", "rows", "batch_size", "ranks")
        changed = [f"{n} was {getattr(earlier, n)}" for n in names if getattr(earlier, n) != getattr(now, n)]
        if changed and earlier.batch:
            raise InputError(
                f"{self.settings.checkpoint} stopped in the middle of an epoch in which {', and '.join(changed)}. "
                "Finish that epoch as it began."
            )
        return msgspec.structs.replace(earlier, **{name: getattr(now, name) for name in names})

    def _save(self) -> None:
        path, self._saved_at = self.settings.checkpoint, time.monotonic()
        if not self.first:
            return
        if not self._owns_file and path.exists():  # a forgotten --resume must not cost the earlier run
            try:
                say(f"Moved the earlier {path} to {path.replace(path.with_name(f'{path.name}.previous'))}.")
            except OSError as error:
                raise InputError(f"Cannot replace {path}: {error.strerror}.") from None
        self._owns_file = True
        self.trainer.save_checkpoint(path, {"position": msgspec.structs.asdict(self.at)})

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """The step in hand is finished and saved. A second Ctrl-C stops at once."""

        def stop(number: int, frame: Any) -> None:
            if self._signal == number == signal.SIGINT and self.ranks.count == 1:
                raise KeyboardInterrupt
            self._signal = number

        previous = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _step(self, rows: Any, reporter: Reporter) -> bool:
        """Returns whether any rank has been asked to stop."""
        at, rate = self.at, self.trainer.lr if reporter.log else None
        try:
            result = self.trainer.step(**self.data.batch(rows))
        except Error as error:  # the state is that of the last good step
            if at.step:
                self._save()
            raise type(error)(f"Batch {at.batch + 1} of epoch {at.epoch + 1}: {error}") from error
        total, count, stops = self.ranks.total([float(result.loss) * len(rows), len(rows), self._signal])
        if not math.isfinite(total) and not self.skips:
            raise InputError(
                f"The loss is {total} at step {at.step + 1}, so this state was not saved. Look for NaN in the data, "
                "lower the learning rate, or build with --skip-nonfinite."
            )
        at.step, at.batch = at.step + 1, at.batch + 1
        if math.isfinite(total):
            at.loss_sum, at.rows_seen = at.loss_sum + total, at.rows_seen + count
        extra: dict[str, Any] = {"skipped": True} if result.skipped else {}
        extra |= {} if result.grad_norm is None else {"grad_norm": float(result.grad_norm)}
        reporter.step(step=at.step, epoch=at.epoch + 1, loss=total / count, lr=rate, **extra)
        return bool(stops)

    def _validation_loss(self) -> float:
        batches, total, count = self.held_out_batches, 0.0, 0
        order = batches.order(None, 0)
        for number in range(self.ranks.rank, len(batches), self.ranks.count):
            rows = batches.take(order, number)
            total += float(self.trainer.evaluate(**self.held_out.batch(rows)).loss) * len(rows)
            count += len(rows)
        everyone = self.ranks.total([total, count])
        return everyone[0] / everyone[1]

    def _end_epoch(self, reporter: Reporter) -> None:
        at = self.at
        self.trainer.flush()
        figures = {"train_loss": at.loss_sum / at.rows_seen if at.rows_seen else math.nan}
        at.epoch, at.batch, at.loss_sum, at.rows_seen = at.epoch + 1, 0, 0.0, 0.0
        try:
            figures |= {"validation_loss": self._validation_loss()} if self.settings.validation else {}
        except Error as error:
            self._save()
            raise type(error)(f"In the validation data: {error}") from error
        if self.first:
            reporter.epoch(step=at.step, epoch=at.epoch, **figures)

    def train(self) -> int:
        """Returns the signal that stopped the run, or 0."""
        at, settings, stop = self.at, self.settings, False
        steps = at.step + max(0, (settings.epochs - at.epoch) * len(self.batches) - at.batch)
        if steps == at.step:
            say(f"{settings.checkpoint} has finished {at.epoch} epochs. Raise --epochs to go on.")
            return 0
        with self._catching_signals(), reporting(settings.log, steps, at.step, self.first) as reporter:
            while at.epoch < settings.epochs and not stop:
                epoch, order = at.epoch, self.batches.order(at.seed if at.shuffle else None, at.epoch)
                while at.epoch == epoch and not stop:
                    stop = self._step(self.batches.take(order, at.batch, self.ranks.rank), reporter)
                    if at.batch >= len(self.batches):
                        self._end_epoch(reporter)
                    every, waited = settings.checkpoint_every, time.monotonic() - self._saved_at
                    due = at.step % every == 0 if every else waited > _SECONDS_BETWEEN_SAVES
                    if due or stop or at.step == steps:
                        self._save()
        if self.first:
            ending = " Continue with --resume." if at.step < steps else ""
            say(f"Saved {settings.checkpoint} at step {at.step}.{ending}")
        return (self._signal or signal.SIGTERM) if at.step < steps else 0
