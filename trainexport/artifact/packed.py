"""Frozen matrices that are stored in fewer bits: their record in the manifest, and their values without torch."""

import math
from collections.abc import Mapping
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from trainexport.ir.graph import Record

Bits = Literal[4, 8, 16]


class Packed(Record, frozen=True):
    """A frozen parameter that is stored as a matrix of codes, with one row for each slice along its first axis.

    It is not state itself. Its parts are, and the operator ``trainexport.unpack`` gives its values from them.

    Attributes:
        dtype: The type of its values.
        shape: Its sizes.
        bits: The width of a code. Codes of 16 bits are bfloat16, and need no scales or minimums.
        keys: Its names in the model's ``state_dict``.
    """

    dtype: Literal["float16", "bfloat16", "float32", "float64"]
    shape: Annotated[tuple[Annotated[int, Meta(ge=1, le=2**63 - 1)], ...], Meta(min_length=2, max_length=32)]
    bits: Bits
    keys: tuple[str, ...] = ()

    @property
    def columns(self) -> int:
        return math.prod(self.shape[1:])

    def parts(self, key: str) -> dict[str, str]:
        """The keys of its state, by the arguments of ``unpack`` that take them."""
        names = ("codes",) if self.bits == 16 else ("codes", "scales", "minimums")
        return {name: part_key(key, name) for name in names}


def part_key(key: str, name: str) -> str:
    return f"packed/{name}/{key}"


def is_packed_part(key: str) -> bool:
    return key.startswith("packed/")


def unpacked(packed: Packed, parts: Mapping[str, np.ndarray]) -> np.ndarray:
    """The parameter's values, from its parts by their names."""
    import ml_dtypes  # noqa: F401  (it teaches NumPy the name bfloat16)

    return _values(packed, **parts).astype(packed.dtype, order="C").reshape(packed.shape)


def _values(
    packed: Packed, codes: np.ndarray, scales: np.ndarray | None = None, minimums: np.ndarray | None = None
) -> np.ndarray:
    if scales is None or minimums is None:
        return codes
    if packed.bits == 4:
        codes = np.concatenate([codes & 15, codes >> 4], axis=-1)
    values = codes.reshape(*scales.shape, -1).astype(np.float32)
    values *= scales.astype(np.float32)[..., np.newaxis]
    values += minimums.astype(np.float32)[..., np.newaxis]
    return values.reshape(len(values), -1)[:, : packed.columns]
