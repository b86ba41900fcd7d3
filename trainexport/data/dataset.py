"""Rows for each of an artifact's inputs, converted to its types as they are taken."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainexport.artifact.graph import shape_text
from trainexport.artifact.signature import Signature, TensorType, fill
from trainexport.artifact.tensors import numpy_dtype
from trainexport.data import matching
from trainexport.data.arrays import read_arrays
from trainexport.data.table import Table
from trainexport.errors import InputError

_SCAN_VALUES = 1 << 20
Where = Callable[[int, int], str]  # the place in a file of a row's nth value
Columns = dict[str, list[str]]  # by input


class Found(NamedTuple):
    array: np.ndarray
    source: str
    where: Where
    columns: Sequence[str] = ()


@dataclass
class Dataset:
    """``arrays`` are by input, in the files' own dtypes. An input with no batch axis is the same in every batch.

    ``columns`` has the names that a table's header gives to the values of each input that takes several.
    """

    signature: Signature
    arrays: dict[str, np.ndarray]
    columns: Columns

    def __len__(self) -> int:
        return next((len(array) for key, array in self.arrays.items() if has_rows(self.signature, key)), 1)

    def tensors(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {
            key: np.array(array[rows] if has_rows(self.signature, key) else array, numpy_dtype(tensor.dtype))
            for (key, array), tensor in zip(self.arrays.items(), self.signature.tensors.values(), strict=True)
        }

    def batch(self, rows: np.ndarray) -> dict[str, Any]:
        """Keyword arguments for a step."""
        tensors = self.tensors(rows)
        return {p.name: fill(p.tree, tensors.__getitem__) for p in self.signature.parameters if not p.optional}


def has_rows(signature: Signature, key: str) -> bool:
    """Whether an input's first axis is the batch's."""
    shapes = [tensor.shape for tensor in signature.tensors.values() if tensor.shape]
    first = next((shape[0] for shape in shapes if isinstance(shape[0], str)), shapes[0][0] if shapes else None)
    own = signature.tensors[key].shape
    return bool(own) and (own[0] == first or isinstance(own[0], str))


def _chunks(array: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    array = np.atleast_1d(array)
    rows = max(1, _SCAN_VALUES // max(1, math.prod(array.shape[1:])))
    for start in range(0, len(array), rows):
        yield start, array[start : start + rows].reshape(len(array[start : start + rows]), -1)


def _require_convertible(array: np.ndarray, key: str, dtype: str, where: Where) -> None:
    """Rounding to a narrower float is expected. Losing a fraction, a sign or a magnitude is not."""
    if array.dtype.kind not in ("biufc" if dtype.startswith("complex") else "biuf"):
        raise InputError(f"{where(0, 0)}: cannot convert {array.dtype.name} to the {dtype} of the input {key!r}.")
    if dtype == "bfloat16" or np.can_cast(array.dtype, dtype, "safe"):
        return
    for start, values in _chunks(array):
        with np.errstate(all="ignore"):
            converted = values.astype(dtype)
            lost = (
                np.isfinite(values) & ~np.isfinite(converted) if converted.dtype.kind in "fc" else converted != values
            )
        if lost.any():
            row, column = map(int, np.argwhere(lost)[0])
            raise InputError(
                f"{where(start + row, column)}: {values[row, column]} does not fit the {dtype} of {key!r}."
            )


def _shaped(array: np.ndarray, key: str, tensor: TensorType, by_rows: bool, source: str) -> np.ndarray:
    """Flat rows are folded, and axes of size 1 come and go. Any other difference could scramble the values."""
    lead = array.shape[:by_rows]
    found, wanted = array.shape[by_rows:], tensor.shape[by_rows:]
    same_rank = array.ndim == len(tensor.shape)
    if same_rank and all(isinstance(b, str) or a == b for a, b in zip(found, wanted, strict=True)):
        return array
    core, wanted_core = ([size for size in shape if size != 1] for shape in (found, wanted))
    static = [size for size in wanted if isinstance(size, int)]
    count, known = math.prod(found), math.prod(static)
    fits = count == known if len(static) == len(wanted) else len(static) == len(wanted) - 1 and count % known == 0
    if fits and len(lead) == by_rows and (len(core) <= 1 or core == wanted_core):
        return array.reshape(*lead, *(size if isinstance(size, int) else count // known for size in wanted))
    raise InputError(
        f"Expected {source} to have shape {shape_text(('rows',) * by_rows + wanted)} for the input {key!r}, "
        f"and found {list(array.shape)}."
    )


def _from_table(table: Table, signature: Signature, chosen: Mapping[str, str], earlier: Columns) -> dict[str, Found]:
    try:
        matched = matching.match_columns(signature, table.names, chosen, table.wordy)
    except InputError as error:
        raise InputError(f"{table.path}: {error}") from None
    for key in matched.keys() & earlier.keys():
        matched[key] = matching.as_before(table.names, matched[key], earlier[key])
    values, lines = table.read([column for columns in matched.values() for column in columns])
    found = {}
    start = 0
    for key, columns in matched.items():

        def where(row: int, position: int, columns: list[int] = columns) -> str:
            return table.where(int(lines[row]), columns[position])

        names = [table.names[column] for column in columns] if table.has_header else []
        found[key] = Found(values[:, start : start + len(columns)], f"the columns of {table.path}", where, names)
        start += len(columns)
    return found


def _from_files(
    paths: Sequence[Path], signature: Signature, chosen: Mapping[str, str], decimal: str | None, earlier: Columns
) -> dict[str, Found]:
    arrays: dict[str, tuple[np.ndarray, str]] = {}
    for path in paths:
        if (held := read_arrays(path)) is None:
            if len(paths) > 1:
                raise InputError(f"{path} is a table, which must hold every input. Pass it alone.")
            return _from_table(Table(path, decimal), signature, chosen, earlier)
        for name, array in held.items():
            if name in arrays:
                raise InputError(f"Two files have an array {name!r}. Several files give several inputs, not more rows.")
            arrays[name] = array, f"{name!r} of {path}"
    matched = matching.match_arrays(signature, list(arrays), chosen)
    return {
        key: Found(*arrays[name], lambda row, n, source=arrays[name][1]: f"{source}, row {row}")  # type: ignore[misc]
        for key, name in matched.items()
    }


def open_dataset(
    paths: Sequence[Path],
    signature: Signature,
    chosen: Mapping[str, str],
    decimal: str | None = None,
    earlier: Columns | None = None,
) -> Dataset:
    """``chosen`` names the array or the columns for the inputs whose own names do not.

    ``earlier`` is the ``columns`` of data that the model has trained on.
    """
    found = _from_files(paths, signature, chosen, decimal, earlier or {})
    arrays = {}
    for key, tensor in signature.tensors.items():
        array, source, where, _ = found[key]
        arrays[key] = _shaped(array, key, tensor, has_rows(signature, key), source)
        _require_convertible(array, key, tensor.dtype, where)
    lengths = {key: len(array) for key, array in arrays.items() if has_rows(signature, key)}
    if len(set(lengths.values())) > 1:
        raise InputError(f"Expected every input to have the same number of rows, and found {lengths}.")
    if 0 in lengths.values():
        raise InputError(f"{paths[0]} has no rows.")
    return Dataset(signature, arrays, {key: list(own.columns) for key, own in found.items() if len(own.columns) > 1})
