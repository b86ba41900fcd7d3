"""The Trainer: an artifact's training step, ready to run."""

from collections.abc import Mapping, Sequence
from typing import Any

from trainexport.artifact.manifest import COUNTER, SEED, method_entries
from trainexport.artifact.reader import Artifact
from trainexport.backends.protocol import Array, Backend, DeviceLike
from trainexport.errors import InputError, some, suggest
from trainexport.runtime import interrupts
from trainexport.runtime.entry import Entry
from trainexport.runtime.result import Result
from trainexport.runtime.session import Session, seed_bits

_EVALUATION_STRIDE = 0xD1B54A32D192ED03  # any large odd number but the one between the ranks' seeds


class Trainer(Session):
    """A model, its optimizer and its schedule, ready to train. ``trainexport.load`` makes one.

    Call ``step`` for each batch, and ``save_checkpoint`` or ``state_dict`` to keep the result.

    Pass a batch as you would call the model, and then add the target if the build had one, by position or as
    ``target=``. Each value is a tensor or a NumPy array of the dtype that the build's example had. A backend that works
    without torch, such as "onnx", gives NumPy arrays wherever this page says tensors.

    A bad batch raises ``InputError`` and changes nothing. Ctrl-C leaves the state as it was before the call, or as it
    is after it. Calls from several threads take turns. A trainer cannot be copied or pickled.
    """

    _STEP = "step"  # the entry point that takes a training batch

    def __init__(self, artifact: Artifact, device: DeviceLike, backend: Backend, seed: int | None) -> None:
        super().__init__(artifact, device, backend, seed)
        self._step = self._entry(self._STEP)
        self._evaluated_at: tuple[int, int] | None = None
        self._evaluations = 0  # since the last step or checkpoint load

    def step(self, /, *args: object, **kwargs: object) -> Result:
        """Train on one batch: run the forward and backward passes, and let the optimizer update the weights.

        If the artifact was built with ``accumulate=N``, only every Nth step updates, with the mean of the N gradients.
        If ``build_step`` made it, this does what your own function did, and takes that function's arguments.

        Args:
            args, kwargs: The batch: the model's arguments, and then the target.

        Returns:
            A ``Result``. Its ``loss`` is from before the update.

        Raises:
            InputError: The batch has the wrong structure, dtype or shape, or a value that the model would refuse,
                such as a label that is out of range. Nothing has changed.
        """
        with self._lock:
            return Result(self._step.layout, self._step(args, kwargs))

    def call(self, name: str, /, *args: object, **kwargs: object) -> Any:
        """Run one of the methods that the build was given, on this trainer's state, which the method may change.

        Args:
            name: The method's name.
            args, kwargs: Its arguments, as tensors or NumPy arrays.

        Returns:
            What the method returned, as a tensor or as plain tuples and dicts of them. A number is a scalar tensor.

        Raises:
            InputError: There is no such method, or the arguments are not valid, as for ``step``. Nothing has changed.
        """
        methods = method_entries(self._manifest)
        if not isinstance(name, str) or name not in methods:
            known = f"It has {some(methods, 20)}." if methods else "It was built without methods."
            raise InputError(f"The artifact has no method {name!r}.{suggest(str(name), methods)} {known}")
        with self._lock:
            entry = self._entry(methods[name])
            return entry.layout.outputs(entry(args, kwargs))

    def flush(self) -> Result | None:
        """Update now with the mean of the gradients that have been accumulated so far.

        With ``accumulate=N``, call this at the end of an epoch whose number of batches is not a multiple of N.

        Returns:
            The update's ``Result``, which has no loss, or None if no gradients were waiting.
        """
        if "flush" not in self._manifest.entry_points:
            return None
        with self._lock:
            entry = self._entry("flush")
            result = Result(entry.layout, entry.checked_run(()))
            return result if result.updated else None

    def join(self) -> None:
        """Wait for the other ranks of a process group to run out of batches. Without a group it does nothing.

        If the ranks may have different numbers of batches, call this on each rank after its last. Until all have
        called it, this rank adds zero gradients to the others' steps, and makes the same updates as they do.
        """

    def gradients(self, /, *args: object, **kwargs: object) -> dict[str, Array]:
        """Compute the gradients that the next step would find on this batch, without changing any state.

        They are this batch's own: not clipped, not accumulated and not averaged over ranks.

        Args:
            args, kwargs: The batch, as for ``step``.

        Returns:
            A dict from the name of each trained parameter to its gradient. As in eager, a parameter has none if this
            batch takes a branch that does not use it.

        Raises:
            InputError: The batch is not valid, as for ``step``.
        """
        with self._lock:
            entry = self._entry("gradients")
            found = entry.layout.by_role(entry(args, kwargs), "gradient")
            state = self._manifest.state
            return {key: each for key, each in found.items() if key in state and found.get(state[key].reached, True)}

    def evaluate(self, /, *args: object, **kwargs: object) -> Result:
        """Compute the loss of a batch as after ``model.eval()``, without changing any state.

        Dropout is then off, and BatchNorm uses its running statistics.

        Args:
            args, kwargs: The batch, as for ``step``.

        Returns:
            A ``Result`` with the loss.

        Raises:
            ArtifactError: The build could not capture the model in eval mode. The message says why.
            InputError: The batch is not valid, as for ``step``.
        """
        with self._lock:
            entry = self._entry("evaluate")
            return Result(entry.layout, self._with_fresh_draws(entry, args, kwargs))

    def predict(self, /, *args: object, **kwargs: object) -> Any:
        """Run the model as after ``model.eval()``, without a target and without changing any state.

        Args:
            args, kwargs: The model's arguments. Leave out the target, also where the model itself takes it.

        Returns:
            The model's outputs that do not depend on the target, as a tensor or as plain tuples and dicts of them.

        Raises:
            ArtifactError: The artifact cannot predict, as when the model returns only its loss. The message says why.
            InputError: The arguments are not valid, as for ``step``.
        """
        with self._lock:
            entry = self._entry("predict")
            return entry.layout.outputs(self._with_fresh_draws(entry, args, kwargs))

    def _with_fresh_draws(self, entry: Entry, args: Sequence[object], kwargs: Mapping[str, object]) -> Sequence[Array]:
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
