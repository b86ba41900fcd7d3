"""What a trainer and a stage have in common: an artifact's state on one backend."""

import functools
import math
import operator
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from trainexport.artifact import checkpoint
from trainexport.artifact.manifest import SEED, UPDATES, group_state
from trainexport.artifact.packed import unpacked
from trainexport.artifact.reader import Artifact, StrPath
from trainexport.artifact.state import restarting_keys
from trainexport.artifact.weights import named_weights
from trainexport.backends import registry
from trainexport.backends.protocol import Array, Backend, DeviceLike, StateInDoubt
from trainexport.errors import InputError, some, suggest
from trainexport.runtime import interrupts
from trainexport.runtime.entry import Entry

if TYPE_CHECKING:
    from torch import nn, optim


def seed_bits(seed: int | None) -> int:
    """Any integer, wrapped into the int64 that the graphs take as their seed. None asks the operating system."""
    if seed is None:
        return int.from_bytes(os.urandom(8), signed=True)
    try:
        return (operator.index(seed) + 2**63) % 2**64 - 2**63
    except TypeError:
        raise InputError(f"Expected the seed to be an integer or None, and found {seed!r}.") from None


def _same(first: Array, second: Array) -> bool:
    """Whether two tensors are equal, where NaN equals NaN."""
    return bool(((first == second) | ((first != first) & (second != second))).all())


def _rate(value: Any) -> float:
    """A caller's learning rate as a float. Raises InputError for what is not a valid one."""
    try:
        rate = math.nan if isinstance(value, str | bool) else float(value)
    except (TypeError, ValueError, RuntimeError):
        rate = math.nan
    if not 0 <= rate < math.inf:
        raise InputError(f"Expected a learning rate to be a finite number that is not negative, and found {value!r}.")
    return rate


class LearningRates(list[float]):
    """The groups' learning rates. Assigning to an item reaches the trainer, and not this copy alone."""

    def __init__(self, rates: Sequence[float], store: Callable[[Sequence[float]], None]) -> None:
        super().__init__(rates)
        self._store = store

    def __setitem__(self, index: Any, value: Any) -> None:
        changed = list(self)
        changed[index] = value
        self._store(changed)
        super().__setitem__(index, value)

    def __reduce__(self) -> tuple[type, tuple[list[float]]]:
        return list, (list(self),)


class NotCopyable(InputError, TypeError):
    """A TypeError too, as pickle and copy raise for what they cannot take."""


class Session:
    """An artifact's state on one backend, and the calls that read or replace it. Threads take turns."""

    def __init__(self, artifact: Artifact, device: DeviceLike, backend: Backend, seed: int | None) -> None:
        self._artifact, self._manifest = artifact, artifact.manifest
        self._runner, self._framework = registry.open_runner(backend, artifact, device), backend.framework
        self._runner.write(SEED, seed_bits(seed))
        self._lock = threading.RLock()
        self._entries: dict[str, Entry] = {}
        self._changing = set(checkpoint.changing_keys(self._manifest))
        self._replaced: set[str] = set()  # frozen weights that are no longer the artifact's
        self._loads = 0  # of weights or checkpoints, which a stage's saved values must not span
        self._checkpoints_loaded = 0
        self._weights = named_weights(self._manifest)
        self._state_of = {name: key for key, weight in self._weights.items() for name in weight.keys}
        for name in self._manifest.entry_points:  # read now: the folder may be replaced while this trains
            self._runner.prepare(name)
            artifact.set_aside(name)
        artifact.check_files()

    def __reduce__(self) -> NoReturn:
        raise NotCopyable(
            f"A {type(self).__name__} cannot be copied or pickled: it holds a backend's loaded code. Keep its weights "
            "with state_dict(). For a second one, or one in another process, call save_checkpoint(path), load the "
            "artifact again and call load_checkpoint(path)."
        )

    def _entry(self, name: str) -> Entry:
        if name not in self._entries:
            self._entries[name] = Entry(self._artifact, self._runner, name)
        return self._entries[name]

    def _is_in_doubt(self) -> bool:
        """Whether a call has failed that may have half updated the state, since the last ``load_checkpoint``."""
        return any(entry.left_in_doubt for entry in self._entries.values())

    def state_dict(self, trainable: bool = False) -> dict[str, Array]:
        """Copy out the model's parameters and buffers, as ``nn.Module.state_dict`` names them.

        The result suits the original model's ``load_state_dict``. It has none of the optimizer's state: to continue
        training later, use ``save_checkpoint``. A weight that is stored in fewer bits comes with its rounded values.

        Args:
            trainable: If true, copy only what training changes: the trained parameters, and buffers such as BatchNorm's
                statistics. Frozen weights are then not even read.

        Returns:
            A dict from each name, such as "fc1.weight", to a copy of that tensor on the CPU, which later steps do not
            change. The names of a tied weight share one tensor.
        """
        with self._lock:
            copies = {key: self._values(key) for key in named_weights(self._manifest, trainable)}
        return {name: copy for key, copy in copies.items() for name in self._weights[key].keys}

    def _values(self, key: str) -> Array:
        if (packed := self._manifest.packed.get(key)) is None:
            return self._runner.read(key)
        parts = {name: self._runner.read(part) for name, part in packed.parts(key).items()}
        if isinstance(parts["codes"], np.ndarray):
            return unpacked(packed, parts)
        from trainexport.execution.weights import unpacked_tensor

        return unpacked_tensor(packed, parts)

    def load_state_dict(self, weights: Mapping[str, object], strict: bool = True) -> None:
        """Replace the model's parameters and buffers, frozen ones included. The optimizer's state stays as it is.

        Args:
            weights: A mapping from each of the names in ``state_dict()`` to a tensor or NumPy array of the same shape
                and dtype. For a tied weight, one of its names is enough.
            strict: If false, names may be left out, and those weights are not touched. Unknown names are refused.

        Raises:
            InputError: A name is unknown or missing, a shape or dtype differs, the names of a tied weight have
                different values, or a weight that is stored in fewer bits would change. Nothing has changed.
        """
        accepted = self._accepted(weights)
        if strict and (missing := [name for name, key in self._state_of.items() if key not in accepted]):
            raise InputError(f"The state dict lacks {some(missing)}. To load only a part, pass strict=False.")
        with self._lock:
            frozen = {key for key in accepted.keys() - self._changing if not self._holds(key, accepted[key])}
            if packed := sorted(frozen & self._manifest.packed.keys()):
                raise InputError(
                    f"The artifact stores {some(packed)} in fewer bits, and cannot take other values there. Leave the "
                    "frozen weights out and pass strict=False, or build again from a model that has the new ones."
                )
            values = {key: tensor for key, tensor in accepted.items() if key in self._changing or key in frozen}
            self._load(values, self._replaced | frozen)

    def _accepted(self, weights: Mapping[str, object]) -> dict[str, Array]:
        """A caller's state dict as the runner's tensors, by key."""
        if not isinstance(weights, Mapping):
            raise InputError(f"Expected a mapping from names to tensors, and found a {type(weights).__name__}.")
        if unknown := [name for name in weights if name not in self._state_of]:
            raise InputError(f"The model has no {some(unknown)}.{suggest(str(unknown[0]), self._state_of)}")
        accepted: dict[str, Array] = {}
        for name, value in weights.items():
            key = self._state_of[name]
            weight = self._weights[key]
            if type(value).__module__.startswith("torchao."):
                raise InputError(f"torchao has quantised {name!r}. Leave such weights out, and pass strict=False.")
            try:
                tensor = self._runner.accept(value, weight.dtype)
            except TypeError as found:
                raise InputError(f"Expected {name!r} to be a tensor of {weight.dtype}, and found {found}.") from None
            if tuple(tensor.shape) != weight.shape:
                expected, given = list(weight.shape), list(tensor.shape)
                raise InputError(f"Expected {name!r} to have shape {expected}, and found {given}.")
            other = accepted.setdefault(key, tensor)
            if other is not tensor and not _same(other, tensor):
                raise InputError(f"{some(weight.keys)} are one tied tensor, but were given different values.")
        return accepted

    def _holds(self, key: str, tensor: Array) -> bool:
        """Whether a weight has these values already."""
        return _same(self._runner.accept(self._values(key), self._weights[key].dtype), tensor)

    def _load(self, values: Mapping[str, Array], replaced: set[str]) -> None:
        """Write the values and note which frozen weights are now ``replaced``. An interrupt cannot part the two."""

        def record() -> None:
            self._replaced = replaced
            self._loads += 1

        interrupts.write_all(self._runner, values, record)

    def reset_optimizer(self) -> None:
        """Put the optimizer, the schedule and any accumulated gradients back as they are in a new trainer.

        That includes ``lr`` and ``updates``. The weights and buffers stay, and the random stream goes on. A federated
        client calls this at the start of each round.

        After ``build_step``, the rest of your ``state`` starts again too, since counters are how a loop keeps its own
        schedule. Only the floating-point tensors that it held at the build stay, such as a moving average.
        """
        with self._lock:
            weights, state = self._artifact.weights(self._framework), self._manifest.state
            first = {key: weights.read(key) if state[key].stored else 0 for key in restarting_keys(self._manifest)}
            self._load(first, self._replaced)

    @property
    def updates(self) -> int:
        """The number of optimizer updates since the build or ``reset_optimizer``. Loading a checkpoint restores it.

        It is less than the number of steps if gradients are accumulated or a batch was skipped.
        """
        with self._lock:
            return int(self._runner.read(UPDATES))

    @property
    def lr(self) -> Any:
        """The next update's learning rate: a number, or a list of them if there are several parameter groups.

        Set it to one number for all groups, or to a list with one for each. ``trainer.lr[0] = 0.01`` sets one group's.
        As in torch, most schedules carry on from the new rate, while ``OneCycleLR`` and those that are stored as a
        table, such as ``LambdaLR``, replace it after the next update.

        Raises:
            InputError: A new rate is negative or not a finite number, or the list does not have one for each group.
        """
        with self._lock:
            rates = [float(self._runner.read(group_state(n, "lr"))) for n in range(len(self._manifest.recipe.groups))]
        return rates[0] if len(rates) == 1 else LearningRates(rates, functools.partial(setattr, self, "lr"))

    @lr.setter
    def lr(self, value: float | Sequence[float]) -> None:
        groups = len(self._manifest.recipe.groups)
        several = isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1
        rates = [_rate(each) for each in value] if several else [_rate(value)] * groups  # type: ignore[union-attr]
        if len(rates) != groups:
            raise InputError(f"Expected one learning rate, or one for each of {groups} groups, and found {len(rates)}.")
        with self._lock:
            interrupts.write_all(self._runner, {group_state(number, "lr"): rate for number, rate in enumerate(rates)})

    def save_checkpoint(self, path: StrPath, notes: Mapping[str, object] | None = None) -> None:
        """Write all that training has changed to one safetensors file, so that ``load_checkpoint`` can continue.

        That is the weights and buffers, the state of the optimizer and the schedule, any accumulated gradients and the
        random stream. Frozen weights are left out, unless ``load_state_dict`` replaced them. The file is replaced in
        one move, so a kill or a full disk leaves the earlier one whole.

        Args:
            path: The file to write.
            notes: A mapping of your own that JSON can hold, such as your place in the data.

        Raises:
            ArtifactError: The file cannot be written.
            InputError: JSON cannot hold the notes.
            Error: An earlier call failed in the device or the backend's own code, and may have half updated the state.
        """
        with self._lock:
            if self._is_in_doubt():
                raise StateInDoubt(
                    f"An earlier call failed and may have half updated the state, so it was not saved to {path}. "
                    "Call load_checkpoint, or load the artifact again."
                )
            keys = {key: key for key in self._manifest.state if key in self._changing or key in self._replaced}
            checkpoint.write(Path(path), self._manifest, notes or {}, functools.partial(self._runner.save, keys))

    def load_checkpoint(self, path: StrPath) -> dict[str, Any]:
        """Take on the state in a checkpoint of this artifact, which any backend and device may have saved.

        On the same CPU backend, with the same number of threads, training then goes on exactly as if it had never
        stopped. The checkpoint's random stream replaces the one that ``seed`` started.

        Args:
            path: A file that ``save_checkpoint`` or ``trainexport train`` wrote.

        Returns:
            The notes that were saved with it, or an empty dict.

        Raises:
            ArtifactError: The file is missing or damaged, or belongs to another artifact. Nothing has changed.
        """
        with self._lock:
            file, header = checkpoint.read(Path(path), self._manifest, self._framework)
            values = {key: file.read(key) for key in file.keys}
            if reverted := self._replaced - values.keys():
                weights = self._artifact.weights(self._framework)
                values |= {key: weights.read(key) for key in reverted}
            values[SEED] = self._own_seed(int(values[SEED]))
            self._load(values, set(file.keys) - self._changing)
            self._checkpoints_loaded += 1
            for entry in self._entries.values():
                entry.left_in_doubt = False
            return header.notes

    def _own_seed(self, saved: int) -> int:
        """The seed to go on with, given a checkpoint's."""
        return saved

    def copy_to(
        self,
        model: "nn.Module | dict[str, Any]",
        optimizer: "optim.Optimizer | Sequence[optim.Optimizer] | None" = None,
        scheduler: "optim.lr_scheduler.LRScheduler | Sequence[optim.lr_scheduler.LRScheduler] | None" = None,
    ) -> None:
        """Copy the state into your own PyTorch objects, so that an ordinary training loop can take over.

        Make the objects as you made them for the build. This call needs torch, whatever the backend.

        Args:
            model: The ``nn.Module`` that gets the parameters and buffers. If ``build_step`` made the artifact,
                pass a dict like its ``state`` here, and nothing else.
            optimizer: An optimizer over that model's parameters, or a list of them, with the build's kinds and groups.
                It gets its learning rates and its tensors, such as Adam's averages. Gradients that have been
                accumulated but not yet applied go into each parameter's ``grad``.
            scheduler: A scheduler of that optimizer, or a list of them. It is brought to the present update.
                Those that only a method steps come last.

        Raises:
            InputError: The model, an optimizer or a scheduler is not as it was for the build. Nothing has changed.
        """
        from trainexport.runtime import handback

        with self._lock:
            handback.copy_to(self._manifest, self._runner.read, self.state_dict(), model, optimizer, scheduler)
