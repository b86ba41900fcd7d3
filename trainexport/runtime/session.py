"""What a trainer and a stage have in common: an artifact's state on one backend."""

import operator
import threading
from collections.abc import Mapping
from typing import Any

from trainexport.artifact.manifest import SEED
from trainexport.artifact.reader import Artifact
from trainexport.errors import InputError, some, suggest
from trainexport.runtime.backend import Array, open_backend
from trainexport.runtime.entry import Entry


def _seed_bits(seed: Any) -> int:
    try:
        return (operator.index(seed) + 2**63) % 2**64 - 2**63
    except TypeError:
        raise InputError(f"Expected the seed to be an integer, and found {seed!r}.") from None


class Session:
    """Calls from several threads take turns."""

    def __init__(self, artifact: Artifact, device: Any, backend: str, seed: int) -> None:
        self._artifact, self._manifest = artifact, artifact.manifest
        self._backend = open_backend(artifact, backend, device)
        self._backend.write(SEED, _seed_bits(seed))
        self._lock = threading.RLock()
        self._entries: dict[str, Entry] = {}
        self._state_of = {name: key for key, state in self._manifest.state.items() for name in state.keys}
        for name in self._manifest.entry_points:  # read now: the folder may be replaced while this trains
            self._backend.prepare(name)

    def _entry(self, name: str) -> Entry:
        if name not in self._entries:
            self._entries[name] = Entry(self._artifact, self._backend, name)
        return self._entries[name]

    def state_dict(self) -> dict[str, Array]:
        """A copy of the parameters and buffers under the model's own keys, on the CPU. Tied keys share a tensor."""
        with self._lock:
            copies = {key: self._backend.read(key) for key in dict.fromkeys(self._state_of.values())}
        return {name: copies[key] for name, key in self._state_of.items()}

    def load_state_dict(self, weights: Mapping[str, Any]) -> None:
        """Replace the parameters and buffers; the optimizer's state stays. One key of a tied tensor is enough."""
        if not isinstance(weights, Mapping):
            raise InputError(f"Expected a mapping from names to tensors, and found a {type(weights).__name__}.")
        if unknown := [name for name in weights if name not in self._state_of]:
            raise InputError(f"The model has no {some(unknown)}.{suggest(str(unknown[0]), self._state_of)}")
        accepted: dict[str, Array] = {}
        for name, value in weights.items():
            key = self._state_of[name]
            state = self._manifest.state[key]
            try:
                tensor = self._backend.accept(value, state.dtype)
            except TypeError as found:
                raise InputError(f"Expected {name!r} to be a tensor of {state.dtype}, and found {found}.") from None
            if tuple(tensor.shape) != state.shape:
                raise InputError(
                    f"Expected {name!r} to have shape {list(state.shape)}, and found {list(tensor.shape)}."
                )
            other = accepted.setdefault(key, tensor)
            if other is not tensor and not ((other == tensor) | ((other != other) & (tensor != tensor))).all():
                raise InputError(f"{some(state.keys)} are one tied tensor, but were given different values.")
        if missing := [name for name, key in self._state_of.items() if key not in accepted]:
            raise InputError(f"The state dict lacks {some(missing)}.")
        with self._lock:
            for key, tensor in accepted.items():
                self._backend.write(key, tensor)
