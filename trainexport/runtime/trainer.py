"""The Trainer: an artifact's training step, ready to run."""

from typing import Any

from trainexport.artifact.reader import Artifact, StrPath
from trainexport.errors import ArtifactError
from trainexport.runtime.backend import Array
from trainexport.runtime.result import Result
from trainexport.runtime.session import Session


class Trainer(Session):
    """Made by ``trainexport.load``.

    A batch is the model's own arguments and then the target, as tensors or NumPy arrays. A bad batch
    raises InputError and changes nothing.
    """

    _STEP = "step"

    def __init__(self, artifact: Artifact, device: Any, backend: str, seed: int) -> None:
        super().__init__(artifact, device, backend, seed)
        self._step = self._entry(self._STEP)

    def step(self, /, *args: Any, **kwargs: Any) -> Result:
        """Forward, backward and update on one batch."""
        with self._lock:
            return Result(self._step, self._step(args, kwargs))

    def flush(self) -> Result | None:
        """Update with the mean of a partial accumulation, as at an epoch's end. Returns None if there is none."""
        if "flush" not in self._manifest.entry_points:
            return None
        with self._lock:
            entry = self._entry("flush")
            result = Result(entry, entry.run())
            return result if result.updated else None

    def join(self) -> None:
        """With a process group: call this on every rank after its last batch, if ranks may differ in their counts.

        It adds zero gradients to the others' steps until all have joined. Without a group it does nothing.
        """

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


def load(
    path: StrPath, device: Any = "cpu", backend: str = "fx", seed: int = 0, *, process_group: Any = None
) -> Trainer:
    """Open an artifact for training.

    ``backend`` is "fx", "native" or "onnx". Only "native" runs code from the artifact. ``seed`` starts the
    trainer's own random stream, which dropout draws from. With a ``torch.distributed`` process group, such as
    ``torch.distributed.group.WORLD``, each step averages the gradients of all its ranks.
    """
    artifact = Artifact(path)
    if artifact.manifest.kind != "trainer":
        raise ArtifactError(f"{artifact.path} is a stage, which has no loss. Open it with trainexport.load_stage.")
    if process_group is not None:
        from trainexport.runtime.parallel import ParallelTrainer

        return ParallelTrainer(artifact, device, backend, seed, process_group)
    return Trainer(artifact, device, backend, seed)
