"""A snapshot of all that the model and the loss can reach in Python, from which it can be put back."""

import contextlib
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, nn

from trainexport._torch import dispatch
from trainexport.capture.python_state import holders, reachable
from trainexport.capture.python_state.data import Array, ArrayData, GeneratorState, TensorData, is_generator, is_plain

_COPY_BUDGET = 64 * 2**20  # bytes


class Snapshot:
    """All that the roots lead to, as it is now. ``tensors`` and ``arrays`` go by id.

    The values and gradients of the tensors in ``held`` are somebody else's to look after.
    Other tensors and arrays are copied, smallest first, as far as a budget goes. Parameters never are:
    ``safeguards.untouched`` copies those when they are about to be written.
    """

    def __init__(self, roots: Iterable[reachable.Root], held: Iterable[Tensor]) -> None:
        skipped = {id(tensor) for tensor in held}
        self.tensors: dict[int, TensorData] = {}
        self.arrays: dict[int, ArrayData] = {}
        self.generators: list[GeneratorState] = []
        with dispatch.outside_modes():
            self.walk = reachable.Walk(roots)
            for key, place in self.walk.places.items():
                value, kind = place.value, type(place.value)
                if issubclass(kind, Tensor) and key not in skipped and is_plain(value):
                    self.tensors[key] = TensorData(value)
                elif issubclass(kind, Array) and not issubclass(kind, np.memmap):
                    self.arrays[key] = ArrayData(value)
                elif is_generator(value):
                    self.generators.append(GeneratorState(value))
            self._copy_within_budget()

    def _copy_within_budget(self) -> None:
        wanted: list[TensorData | ArrayData] = [*self.arrays.values()]
        wanted += [each for each in self.tensors.values() if not isinstance(each.tensor, nn.Parameter)]
        left = _COPY_BUDGET
        for each in sorted(wanted, key=lambda each: each.nbytes):
            left -= each.nbytes
            if left >= 0:
                each.copy_values()

    def _parts(self) -> Iterator[holders.Holder | TensorData | ArrayData | GeneratorState]:
        for found in self.walk.holders.values():
            yield from (holder for holder, _ in found)
        yield from self.tensors.values()
        yield from self.arrays.values()
        yield from self.generators

    def has_changed(self) -> bool:
        return any(self.walk.empty.values()) or any(part.has_changed() for part in self._parts())

    def restore(self) -> None:
        for container in filter(None, self.walk.empty.values()):
            container.clear()
        with dispatch.outside_modes(), torch.no_grad():
            for part in self._parts():
                part.restore()

    def set_gradients_aside(self) -> None:
        """A backward pass would add to them in place."""
        for each in self.tensors.values():
            if each.tensor.is_leaf and each.tensor.grad is not None:
                each.tensor.grad = None


@contextlib.contextmanager
def restoring(roots: Iterable[reachable.Root], held: Iterable[Tensor]) -> Iterator[Snapshot]:
    """A context that gives a snapshot, and restores it at its end."""
    snapshot = Snapshot(roots, held)
    try:
        snapshot.set_gradients_aside()
        yield snapshot
    finally:
        snapshot.restore()
