"""The Trainer: an artifact's training step, ready to run."""

from collections.abc import Sequence
from typing import Any

from trainexport.artifact.reader import Artifact, StrPath
from trainexport.errors import ArtifactError
from trainexport.runtime.backend import Array
from trainexport.runtime.entry import Entry
from trainexport.runtime.session import Session


class Result:
    """What a step or an evaluation gives."""

    __slots__ = ("_entry", "_values")

    def __init__(self, entry: Entry, values: Sequence[Array]) -> None:
        self._entry, self._values = entry, values

    @property
    def loss(self) -> Array:
        """The batch's loss, before any update, as a scalar tensor."""
        return self._values[self._entry.positions["loss"]["loss"]]

    @property
    def outputs(self) -> Any:
        """The model's outputs as plain dicts and tuples, or None where the build did not keep them."""
        return self._entry.outputs(self._values)

    def __repr__(self) -> str:
        return f"Result(loss={float(self.loss):.6g})"


class Trainer(Session):
    """Made by ``trainexport.load``.

    A batch is the model's own arguments and then the target, as tensors or NumPy arrays. A bad batch
    raises InputError and changes nothing.
    """

    def __init__(self, artifact: Artifact, device: Any, backend: str, seed: int) -> None:
        super().__init__(artifact, device, backend, seed)
        self._step = self._entry("step")

    def step(self, /, *args: Any, **kwargs: Any) -> Result:
        """Forward, backward and update on one batch."""
        with self._lock:
            return Result(self._step, self._step(args, kwargs))

    def gradients(self, /, *args: Any, **kwargs: Any) -> dict[str, Array]:
        """The gradient of each trained parameter, as the next step on this batch would find it. Changes no state."""
        with self._lock:
            entry = self._entry("gradients")
            return entry.by_role(entry(args, kwargs), "gradient")

    def evaluate(self, /, *args: Any, **kwargs: Any) -> Result:
        """The loss in eval mode: no dropout, running statistics. Changes no state."""
        with self._lock:
            entry = self._entry("evaluate")
            return Result(entry, entry(args, kwargs))

    def predict(self, /, *args: Any, **kwargs: Any) -> Any:
        """The model's eval-mode outputs that do not depend on the target. Changes no state."""
        with self._lock:
            entry = self._entry("predict")
            return entry.outputs(entry(args, kwargs))


def load(path: StrPath, device: Any = "cpu", backend: str = "fx", seed: int = 0) -> Trainer:
    """Open an artifact for training.

    ``backend`` is "fx" or "native". Only "native" runs code from the artifact. ``seed`` starts the
    trainer's own random stream, which dropout draws from.
    """
    artifact = Artifact(path)
    if artifact.manifest.kind != "trainer":
        raise ArtifactError(f"{artifact.path} is a stage, which has no loss. Open it with trainexport.load_stage.")
    return Trainer(artifact, device, backend, seed)
