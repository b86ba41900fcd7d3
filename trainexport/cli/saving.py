"""A training run's checkpoint, which is never replaced by a state that is not finite, or may be half updated."""

import math
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from trainexport.artifact import checkpoint
from trainexport.backends.protocol import StateInDoubt
from trainexport.cli.terminal import say
from trainexport.errors import InputError, some
from trainexport.runtime.trainer import Trainer

ADVICE = "Look for NaN in the data, lower the learning rate, or build with --skip-nonfinite."
_SECONDS_BETWEEN_SAVES = 60
_FINITE, _INFINITE, _NAN = 0, 1, 2


def _nonfinite(trainer: Trainer) -> Iterator[tuple[str, np.ndarray]]:
    """Each changing tensor that is not all finite, and which of the three grades each of its elements has."""
    for key in checkpoint.changing_keys(trainer._manifest):
        if trainer._manifest.state[key].dtype.startswith(("float", "bfloat", "complex")):
            values = trainer._runner.read(key)
            with np.errstate(all="ignore"):
                finite = np.asarray(abs(values) < math.inf)
                if not finite.all():
                    grades = np.select([finite, np.asarray(values != values)], [_FINITE, _NAN], _INFINITE)
                    yield key, grades.astype(np.int8)


class Saver:
    """Every rank holds the same state, so each reaches the same verdict alone. Only one ``writes``.

    An element that is infinite when the run starts, as in a mask or an observer's minimum, may stay so.
    """

    def __init__(self, trainer: Trainer, path: Path, resuming: bool, writes: bool) -> None:
        self._trainer, self._path, self._writes = trainer, path, writes
        self._allowed = dict(_nonfinite(trainer))
        self._owns_file, self._saved_at = resuming, time.monotonic()
        self._saved_step: int | None = None

    def resumed(self, step: int) -> None:
        """The trainer has loaded the checkpoint, which holds this step."""
        self._saved_step = step
        for key, grades in _nonfinite(self._trainer):
            self._allowed[key] = np.maximum(grades, self._allowed.get(key, _FINITE))

    def has_waited(self) -> bool:
        """Whether it is time to save again, where the user has not said how often."""
        return time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES

    def on_disk(self) -> str:
        """A sentence for an error, on what the checkpoint file holds now."""
        if self._saved_step is not None:
            return f"{self._path} holds step {self._saved_step}."
        if self._path.exists():
            return f"{self._path} is from an earlier run, and is unchanged."
        return "No checkpoint has been written."

    def _spoilt(self) -> list[str]:
        """The tensors that are less finite than when the run began. Parameters come first, under their own names."""
        states = self._trainer._manifest.state
        keys = [key for key, grades in _nonfinite(self._trainer) if (grades > self._allowed.get(key, _FINITE)).any()]
        keys.sort(key=lambda key: not states[key].trained)
        return [states[key].keys[0] if states[key].keys else key for key in keys]

    def _move_earlier_run_aside(self) -> None:
        """A forgotten --resume must not cost the earlier run."""
        path = self._path
        if not self._owns_file and path.exists():
            try:
                say(f"Moved the earlier {path} to {path.replace(path.with_name(f'{path.name}.previous'))}.")
            except OSError as error:
                raise InputError(f"Cannot replace {path}: {error.strerror}.") from error
        self._owns_file = True

    def save(self, step: int, notes: Mapping[str, object]) -> None:
        if self._trainer._is_in_doubt():  # first, as a device that has failed cannot even be read
            raise StateInDoubt(f"This state was not saved. {self.on_disk()}")
        if spoilt := self._spoilt():
            raise InputError(
                f"After step {step} there are values that are not finite in {some(spoilt, 3)}, so this state was "
                f"not saved. {self.on_disk()} {ADVICE}"
            )
        if self._writes:
            self._move_earlier_run_aside()
            self._trainer.save_checkpoint(self._path, notes)
        self._saved_step, self._saved_at = step, time.monotonic()
