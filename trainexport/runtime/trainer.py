"""The Trainer: an artifact's training step, ready to run."""

from collections.abc import Mapping, Sequence
from typing import Any

from trainexport.artifact.manifest import COUNTER, SEED
from trainexport.artifact.reader import Artifact
from trainexport.backends.protocol import Array, Backend, DeviceLike
from trainexport.runtime import interrupts
from trainexport.runtime.entry import Entry
from trainexport.runtime.result import Result
from trainexport.runtime.session import Session, seed_bits

_EVALUATION_STRIDE = 0xD1B54A32D192ED03  # any large odd number but the one between the ranks' seeds


class Trainer(Session):
    """Made by ``trainexport.load``.

    A batch is the model's own arguments and then the target, as tensors or NumPy arrays. A bad batch
    raises InputError and changes nothing.
    """

    _STEP = "step"

    def __init__(self, artifact: Artifact, device: DeviceLike, backend: Backend, seed: int) -> None:
        super().__init__(artifact, device, backend, seed)
        self._step = self._entry(self._STEP)
        self._evaluated_at: tuple[int, int] | None = None
        self._evaluations = 0  # since the last step or checkpoint load

    def step(self, /, *args: Any, **kwargs: Any) -> Result:
        """Forward, backward and update on one batch."""
        with self._lock:
            return Result(self._step.layout, self._step(args, kwargs))

    def flush(self) -> Result | None:
        """Update with the mean of a partial accumulation, as at an epoch's end. Returns None if there is none."""
        if "flush" not in self._manifest.entry_points:
            return None
        with self._lock:
            entry = self._entry("flush")
            result = Result(entry.layout, entry.run())
            return result if result.updated else None

    def join(self) -> None:
        """With a process group: call this on every rank after its last batch, if ranks may differ in their counts.

        It adds zero gradients to the others' steps until all have joined. Without a group it does nothing.
        """

    def gradients(self, /, *args: Any, **kwargs: Any) -> dict[str, Array]:
        """The gradient of each trained parameter, as the next step on this batch would find it. Changes no state."""
        with self._lock:
            entry = self._entry("gradients")
            return entry.layout.by_role(entry(args, kwargs), "gradient")

    def evaluate(self, /, *args: Any, **kwargs: Any) -> Result:
        """The loss in eval mode: no dropout, running statistics. Changes no state."""
        with self._lock:
            entry = self._entry("evaluate")
            return Result(entry.layout, self._with_fresh_draws(entry, args, kwargs))

    def predict(self, /, *args: Any, **kwargs: Any) -> Any:
        """The model's eval-mode outputs that do not depend on the target. Changes no state."""
        with self._lock:
            entry = self._entry("predict")
            return entry.layout.outputs(self._with_fresh_draws(entry, args, kwargs))

    def _with_fresh_draws(self, entry: Entry, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Array]:
        """Run a graph that writes no state, under a seed of this call's own.

        Calls are numbered from the last step or checkpoint load, so a resumed run draws as one that never stopped.
        """
        if not entry.draws:
            return entry(args, kwargs)
        now = int(self._runner.read(COUNTER)), self._checkpoints_loaded
        if now != self._evaluated_at:
            self._evaluated_at, self._evaluations = now, 0
        self._evaluations += 1
        seed = seed_bits(int(self._runner.read(SEED)) + self._evaluations * _EVALUATION_STRIDE)
        return interrupts.with_value(self._runner, SEED, seed, lambda: entry(args, kwargs))
