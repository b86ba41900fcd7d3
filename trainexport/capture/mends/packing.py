"""Packed sequences in plain operators. torch's own read the lengths in C++, where they would become constants."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from trainexport._torch import fakes, traced_operators
from trainexport.artifact.signature import UNFIT_PACKING
from trainexport.capture.mends.distributions import require

_ROWS = WeakIdKeyDictionary()  # for each ``batch_sizes`` that was made here, the number of sequences


def number_in(tensor: Tensor) -> int:
    """A count that the data decide, as a size."""
    found: int = torch.ops.aten._local_scalar_dense.default(tensor)
    fakes.assume(found >= 1)
    return found


def _never_rises(numbers: Tensor) -> Tensor:
    """Not by ``numbers[1:]``, for which a trace would assume that there are more than two."""
    return (numbers.index_select(0, (torch.arange(numbers.shape[0]) - 1).clamp(min=0)) >= numbers).all()


@dataclass(frozen=True)
class Packing:
    """How ``total`` packed rows lie in ``[time, rows]``. ``places`` has the packed row, or ``total`` for padding."""

    places: Tensor
    lengths: Tensor
    total: int

    @staticmethod
    def of(data: Tensor, batch_sizes: Tensor, rows: int | None = None) -> "Packing":
        """``rows`` is the number of sequences, if another tensor has it as a size."""
        if batch_sizes in _ROWS:
            rows = _ROWS[batch_sizes]
        else:
            is_sorted = _never_rises(batch_sizes) & (batch_sizes > 0).all()
            require(is_sorted & (batch_sizes.sum() == data.shape[0]), UNFIT_PACKING)
            rows = number_in(batch_sizes[0].clamp(1, data.shape[0])) if rows is None else rows
            require(batch_sizes[0] == rows, UNFIT_PACKING)
        return Packing.by_sizes(batch_sizes, rows, data.shape[0])

    @staticmethod
    def by_sizes(batch_sizes: Tensor, rows: int, total: int) -> "Packing":
        sizes, columns = batch_sizes.unsqueeze(1), torch.arange(rows)
        places = torch.where(columns < sizes, sizes.cumsum(0) - sizes + columns, total)
        return Packing(places, (columns < sizes).sum(0), total)

    @property
    def rows(self) -> int:
        return self.places.shape[1]

    def padded(self, data: Tensor, padding: float = 0.0) -> Tensor:
        filled = torch.cat([data, data.new_full((1, *data.shape[1:]), padding)])
        return filled.index_select(0, self.places.flatten()).unflatten(0, self.places.shape)

    def packed(self, padded: Tensor) -> Tensor:
        zeros = padded.new_zeros(self.total + 1, *padded.shape[2:])
        return zeros.index_add(0, self.places.flatten(), padded.flatten(0, 1)).narrow(0, 0, self.total)


def pack(input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """The packed rows, and how many sequences there are at each time."""
    padded = input.transpose(0, 1) if batch_first else input
    steps, rows = padded.shape[:2]
    fakes.assume(lengths.shape[0] == rows)
    require((lengths > 0) & (lengths <= steps), "the lengths of packed sequences must be from 1 to the input's length")
    require(_never_rises(lengths), "the lengths must be in falling order, unless enforce_sorted=False")
    lengths = lengths.clamp(1, steps)
    longest = number_in(lengths.max())
    fakes.assume(longest <= steps)
    batch_sizes = (torch.arange(longest).unsqueeze(1) < lengths).sum(1)
    _ROWS[batch_sizes] = rows
    packing = Packing.by_sizes(batch_sizes, rows, number_in(lengths.sum()))
    return packing.packed(padded.narrow(0, 0, longest)), batch_sizes


def pad(data: Tensor, batch_sizes: Tensor, batch_first: bool, padding: float, steps: int) -> tuple[Tensor, Tensor]:
    """The sequences, padded to ``steps``, and their lengths."""
    packing, longest = Packing.of(data, batch_sizes), batch_sizes.shape[0]
    if not fakes.is_always_true(steps == longest):
        batch_sizes = torch.zeros(steps, dtype=torch.int64).index_add(0, torch.arange(longest), batch_sizes)
        packing = Packing.by_sizes(batch_sizes, packing.rows, packing.total)
    padded = packing.padded(data, padding)
    return padded.transpose(0, 1) if batch_first else padded, packing.lengths


STAND_INS: dict[Callable, Callable] = {
    **dict.fromkeys(traced_operators.PACKING, pack),
    **dict.fromkeys(traced_operators.PADDING, pad),
}
