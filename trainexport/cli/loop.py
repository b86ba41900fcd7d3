"""The loop behind ``trainexport train``: epochs, validation, checkpoints and resuming."""

import contextlib
import math
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import msgspec
import numpy as np

from trainexport.artifact import checkpoint
from trainexport.artifact.manifest import method_entries
from trainexport.artifact.reader import Artifact
from trainexport.artifact.signature import Signature
from trainexport.cli.ranks import Ranks
from trainexport.cli.reporting import Reporter, loss_to_report, reporting, scalars_of
from trainexport.cli.saving import ADVICE, Saver
from trainexport.cli.terminal import say
from trainexport.data.batches import Batches
from trainexport.data.csv_table import CsvOptions
from trainexport.data.dataset import ColumnNames, Dataset, open_dataset
from trainexport.errors import Error, InputError, some, suggest
from trainexport.runtime.loading import load


@dataclass(frozen=True)
class TrainSettings:
    """The command's options. ``chosen`` is ``--map``: for an input, the array or the columns that it takes."""

    artifact: Path
    data: list[Path]
    validation: list[Path]
    chosen: dict[str, str]
    validation_chosen: dict[str, str]
    csv: CsvOptions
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
    each_epoch: str | None = None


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
    columns: ColumnNames = {}
    chosen: dict[str, str] = {}  # the --map that gave those columns


def _epoch_inputs(artifact: Artifact, method: str | None) -> list[str]:
    """The dtype of the loss that the method for the end of an epoch takes, if it takes one."""
    methods = method_entries(artifact.manifest)
    if method is None:
        return []
    if method not in methods:
        raise InputError(f"The artifact has no method {method!r} for --each-epoch.{suggest(method, methods)}")
    tensors = artifact.manifest.signatures[methods[method]].tensors.values()
    if len(tensors) > 1 or any(tensor.shape or "float" not in tensor.dtype for tensor in tensors):
        raise InputError(f"For --each-epoch, {method!r} must take nothing, or one floating-point scalar: the loss.")
    return [tensor.dtype for tensor in tensors]


class TrainingRun:
    """One ``trainexport train`` on one rank. Making it loads, resumes and opens the data; ``at`` is its position."""

    def __init__(self, settings: TrainSettings, ranks: Ranks) -> None:
        self.settings, self.ranks, self.is_first = settings, ranks, ranks.rank == 0
        artifact = Artifact(settings.artifact)
        signatures, self.is_loop = artifact.manifest.signatures, artifact.manifest.kind == "loop"
        # The user's own step gives NaN for a loss that its path does not compute. Weights with NaN are never saved.
        self.skips_nonfinite = artifact.manifest.recipe.skip_nonfinite or self.is_loop
        self.epoch_inputs = _epoch_inputs(artifact, settings.each_epoch)
        self._check_paths(artifact)
        seed = settings.seed or 0
        self.trainer = load(artifact.path, ranks.device, settings.backend, seed, process_group=ranks.group)
        self.saver = Saver(self.trainer, settings.checkpoint, settings.resume, self.is_first)
        earlier = self._resumed()
        self.data = self._training_data(signatures["train"], earlier)
        size = settings.batch_size or (earlier.batch_size if earlier else None)
        self.batches = Batches.of(signatures["train"], len(self.data), size, ranks.count)
        self._report_rows("Training", self.batches)
        self.at = self._position(earlier)
        self.at.columns, self.at.chosen = self.at.columns | self.data.columns, settings.chosen
        if settings.validation:
            artifact.graph("evaluate")  # raises, with the build's reason, if the artifact cannot evaluate
            self.held_out = self._validation_data(signatures["evaluate"])
            self.held_out_batches = Batches.of(signatures["evaluate"], len(self.held_out), self.batches.size)
            self._report_rows("Validation", self.held_out_batches)
        if settings.lr is not None:
            self.trainer.lr = settings.lr
        self._signal, self._skipped = 0, 0

    def _say(self, text: str) -> None:
        if self.is_first:
            say(text)

    def _open(self, paths: list[Path], signature: Signature, chosen: dict[str, str], earlier: ColumnNames) -> Dataset:
        dataset = open_dataset(paths, signature, chosen, self.settings.csv, earlier)
        for note in dataset.notes:
            self._say(note)
        return dataset

    def _training_data(self, signature: Signature, earlier: Position | None) -> Dataset:
        """A resumed run keeps each input's columns, unless a new --map says otherwise."""
        chosen, before = self.settings.chosen, earlier.columns if earlier else {}
        changed = {key for key, text in chosen.items() if earlier and earlier.chosen.get(key) != text}
        kept = {key: names for key, names in before.items() if key not in changed}
        dataset = self._open(self.settings.data, signature, chosen, kept)
        for key, names in before.items():
            if key in changed and dataset.columns.get(key, names) != names:
                self._say(f"Warning: until now, the input {key!r} took {some(names, 24)}.")
        return dataset

    def _validation_data(self, signature: Signature) -> Dataset:
        own = self.settings.validation_chosen
        kept = {key: names for key, names in self.at.columns.items() if key not in own}
        return self._open(self.settings.validation, signature, self.settings.chosen | own, kept)

    def _report_rows(self, purpose: str, batches: Batches) -> None:
        self._say(f"{purpose} on {batches.rows} rows.")
        if dropped := batches.dropped:
            self._say(f"Warning: each epoch leaves out {dropped} of them: the artifact takes no batch of that size.")

    def _check_paths(self, artifact: Artifact) -> None:
        settings = self.settings
        checkpoint.check_destination(settings.checkpoint)
        written = [path.resolve() for path in (settings.checkpoint, settings.log) if path]
        read = {path.resolve() for path in (*settings.data, *settings.validation, artifact.path)}
        if len(set(written)) < len(written) or not read.isdisjoint(written):
            raise InputError("The checkpoint and the log need files of their own, apart from the data and each other.")

    def _resumed(self) -> Position | None:
        """With ``--resume``, load the checkpoint and return the position that it was saved at."""
        path = self.settings.checkpoint
        if not self.settings.resume:
            return None
        if self.ranks.total([path.exists()])[0] == 0:
            say(f"There is no {path} to resume from, so this run starts from the artifact.")
            return None
        notes = self.trainer.load_checkpoint(path)
        try:
            position = msgspec.convert(notes.get("position"), Position | None)
        except msgspec.ValidationError as error:
            raise InputError(f"{path} has no valid place in the data: {error}.") from error
        self.saver.resumed(position.step if position else 0)
        return position

    def _position(self, earlier: Position | None) -> Position:
        """Where to start. What decides the order of batches may change between epochs, but not inside one."""
        seed = self.settings.seed
        if seed is None:
            seed = earlier.seed if earlier else 0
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
        self.saver.save(self.at.step, {"position": msgspec.structs.asdict(self.at)})

    def _stopped_by(self, error: Error, place: str) -> Error:
        """Saves the state, which is that of the last step that ran. The error to raise says what is on disk."""
        try:
            if self.at.step:
                self._save()
        except Error as refusal:
            return type(error)(f"{place}: {error} {refusal}")
        return type(error)(f"{place}: {error} {self.saver.on_disk()}")

    @contextlib.contextmanager
    def _catching_signals(self) -> Iterator[None]:
        """The step in hand is finished and saved. A second Ctrl-C stops at once."""

        def stop(number: int, frame: FrameType | None) -> None:
            if self._signal == number == signal.SIGINT and self.ranks.count == 1:
                raise KeyboardInterrupt
            self._signal = number

        previous = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _step(self, rows: np.ndarray, reporter: Reporter) -> tuple[bool, bool]:
        """Returns whether any rank has been asked to stop, and whether any finds it time to save."""
        at = self.at
        rate = self.trainer.lr if reporter.log else None
        try:
            result = self.trainer.step(**self.data.batch(rows))
        except Error as error:
            raise self._stopped_by(error, f"Batch {at.batch + 1} of epoch {at.epoch + 1}") from error
        own = [loss_to_report(result) * len(rows), len(rows), self._signal, self.saver.has_waited()]
        total, count, stops, waited = self.ranks.total(own)
        if not math.isfinite(total) and not self.skips_nonfinite:
            raise InputError(
                f"The loss is {total} at step {at.step + 1}, so this state was not saved. "
                f"{self.saver.on_disk()} {ADVICE}"
            )
        self._skipped += result.skipped
        at.step, at.batch = at.step + 1, at.batch + 1
        if math.isfinite(total):
            at.loss_sum, at.rows_seen = at.loss_sum + total, at.rows_seen + count
        details = {"lr": rate, "skipped": True} if result.skipped else {"lr": rate}
        if result.grad_norm is not None:
            details["grad_norm"] = float(result.grad_norm)
        if self.is_loop:
            details["outputs"] = scalars_of(result.outputs)
        reporter.step(at.step, at.epoch + 1, total / count, details)
        return bool(stops), bool(waited)

    def _validation_loss(self) -> float:
        batches, total, count = self.held_out_batches, 0.0, 0
        order = batches.order(None, 0)
        for number in range(self.ranks.rank, len(batches), self.ranks.count):
            rows = batches.take(order, number)
            total += float(self.trainer.evaluate(**self.held_out.batch(rows)).loss) * len(rows)
            count += len(rows)
        all_losses, all_rows = self.ranks.total([total, count])
        return all_losses / all_rows

    def _end_epoch(self, reporter: Reporter) -> None:
        at = self.at
        self.trainer.flush()
        losses = {"train_loss": at.loss_sum / at.rows_seen if at.rows_seen else math.nan}
        at.epoch, at.batch, at.loss_sum, at.rows_seen = at.epoch + 1, 0, 0.0, 0.0
        try:
            if self.settings.validation:
                losses["validation_loss"] = self._validation_loss()
        except Error as error:
            raise self._stopped_by(error, "In the validation data") from error
        if self.settings.each_epoch:
            last = losses.get("validation_loss", losses["train_loss"])
            self.trainer.call(self.settings.each_epoch, *(np.array(last, dtype) for dtype in self.epoch_inputs))
        if self._skipped:
            self._say(f"Warning: epoch {at.epoch} skipped {self._skipped} batches, whose gradients were not finite.")
            self._skipped = 0
        if self.is_first:
            reporter.epoch(at.step, at.epoch, losses)

    def train(self) -> int:
        """Returns the signal that stopped the run, or 0."""
        at, settings, stop = self.at, self.settings, False
        steps = at.step + max(0, (settings.epochs - at.epoch) * len(self.batches) - at.batch)
        if steps == at.step:
            say(f"{settings.checkpoint} has finished {at.epoch} epochs. Raise --epochs to go on.")
            return 0
        with self._catching_signals(), reporting(settings.log, steps, at.step, self.is_first) as reporter:
            while at.epoch < settings.epochs and not stop:
                epoch, order = at.epoch, self.batches.order(at.seed if at.shuffle else None, at.epoch)
                while at.epoch == epoch and not stop:
                    stop, waited = self._step(self.batches.take(order, at.batch, self.ranks.rank), reporter)
                    if at.batch >= len(self.batches):
                        self._end_epoch(reporter)
                    every = settings.checkpoint_every
                    due = at.step % every == 0 if every else waited
                    if due or stop or at.step == steps:
                        self._save()
        ending = " Continue with --resume." if at.step < steps else ""
        self._say(f"Saved {settings.checkpoint} at step {at.step}.{ending}")
        return (self._signal or signal.SIGTERM) if at.step < steps else 0
