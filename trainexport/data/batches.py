"""Cutting an epoch into batches. The order depends on the seed and the epoch alone, so a run resumes exactly."""

import math
from dataclasses import dataclass

import numpy as np

from trainexport.artifact.signature import Signature
from trainexport.data.dataset import has_rows
from trainexport.errors import InputError


def allowed_sizes(signature: Signature) -> tuple[int, int, int | None]:
    """The smallest batch, the build's example, and the largest."""
    size = next((tensor.shape[0] for key, tensor in signature.tensors.items() if has_rows(signature, key)), 1)
    if isinstance(size, int):
        return size, size, size
    dim = signature.dims.get(size) or next(iter(signature.dims.values()))
    return max(dim.min, 1), dim.example, dim.max


@dataclass(frozen=True)
class Batches:
    """``size`` is each rank's. Rows are ``dropped`` only where the artifact takes no batch that could hold them."""

    rows: int
    size: int
    ranks: int
    starts: range
    end: int

    @classmethod
    def of(cls, signature: Signature, rows: int, size: int | None, ranks: int = 1) -> "Batches":
        """A rest that is too small to be a batch joins the last one, if the artifact takes a batch that large."""
        low, example, high = allowed_sizes(signature)
        size = size or (example if low == high else max(low, min(32, high or 32)))
        if size < low or size > (high or size):
            allowed = f"{low}" if low == high else f"at least {low}" if high is None else f"from {low} to {high}"
            raise InputError(f"Expected a batch size of {allowed}, and found {size}. {signature.static_note}".strip())
        if rows < low * ranks:
            raise InputError(f"Expected at least {low * ranks} rows, and found {rows}.")
        rest = rows % (size * ranks)
        if rest >= low * ranks:
            return cls(rows, size, ranks, range(0, rows, size * ranks), rows)
        joins_last = high is None or size + math.ceil(rest / ranks) <= high
        return cls(rows, size, ranks, range(0, rows - rest, size * ranks), rows if joins_last else rows - rest)

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def dropped(self) -> int:
        return self.rows - self.end

    def order(self, seed: int | None, epoch: int) -> np.ndarray:
        """The rows as they are if there is no seed. RandomState's stream is the same in every NumPy release."""
        if seed is None:
            return np.arange(self.rows)
        return np.random.RandomState([seed % 2**32, seed // 2**32 % 2**32, epoch]).permutation(self.rows)

    def take(self, order: np.ndarray, number: int, rank: int = 0) -> np.ndarray:
        """One rank's rows of the batch with this number."""
        end = self.starts[number + 1] if number + 1 < len(self) else self.end
        return order[self.starts[number] : end][rank :: self.ranks]
