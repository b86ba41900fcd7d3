"""Rows for each of an artifact's inputs, converted to its types as they are taken."""

import contextlib
import math
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from trainexport.artifact.signature import Signature, fill
from trainexport.artifact.tensors import numpy_dtype
from trainexport.data import formats, matching, names
from trainexport.data.arrays import READERS, read_arrays, require_convertible
from trainexport.data.csv_table import CsvOptions, CsvTable
from trainexport.data.table import Spool, Table
from trainexport.errors import InputError, first_line, some
from trainexport.ir.graph import shape_text

ColumnNames = dict[str, list[str]]  # by input
_LISTED = 24  # columns; of more, a message gives the first and the last


@dataclass
class Dataset:
    """``arrays`` are by input. An input with no batch axis is the same in every batch.

    ``columns`` has the names of the columns that each input took from a table with a header. ``notes`` tells the
    user how the files were understood: what each input takes, and what was left out.
    """

    signature: Signature
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    columns: ColumnNames = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return next((len(array) for key, array in self.arrays.items() if has_rows(self.signature, key)), 1)

    def tensors(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """The rows with these numbers, by input."""
        return {
            key: np.array(array[rows] if has_rows(self.signature, key) else array, numpy_dtype(tensor.dtype))
            for (key, array), tensor in zip(self.arrays.items(), self.signature.tensors.values(), strict=True)
        }

    def batch(self, rows: np.ndarray) -> dict[str, object]:
        """Keyword arguments for a step."""
        tensors = self.tensors(rows)
        return {p.name: fill(p.tree, tensors.__getitem__) for p in self.signature.parameters if not p.optional}


def has_rows(signature: Signature, key: str) -> bool:
    """Whether an input's first axis is the batch's."""
    shapes = [tensor.shape for tensor in signature.tensors.values() if tensor.shape]
    first = next((shape[0] for shape in shapes if isinstance(shape[0], str)), shapes[0][0] if shapes else None)
    own = signature.tensors[key].shape
    return bool(own) and (own[0] == first or isinstance(own[0], str))


def _shaped(array: np.ndarray, key: str, signature: Signature, source: str) -> np.ndarray:
    """Flat rows are folded, and axes of size 1 come and go. Any other difference could scramble the values."""
    shape, row_axis = signature.tensors[key].shape, ("rows",) if has_rows(signature, key) else ()
    start = len(row_axis)
    found, wanted = array.shape[start:], shape[start:]
    if array.ndim == len(shape) and all(isinstance(b, str) or a == b for a, b in zip(found, wanted, strict=True)):
        return array
    core, wanted_core = ([size for size in each if size != 1] for each in (found, wanted))
    static = [size for size in wanted if isinstance(size, int)]
    count, known = math.prod(found), math.prod(static)
    fits = count == known if len(static) == len(wanted) else len(static) == len(wanted) - 1 and count % known == 0
    if fits and array.ndim >= start and (len(core) <= 1 or core == wanted_core):
        return array.reshape([*array.shape[:start], *(n if isinstance(n, int) else count // known for n in wanted)])
    raise InputError(
        f"Expected {source} to have shape {shape_text(row_axis + wanted)} for the input {key!r}, "
        f"and found {list(array.shape)}."
    )


def _add(dataset: Dataset, key: str, array: np.ndarray, source: str, order: str = "") -> None:
    """Give an input its array, and note in words where that is from."""
    dataset.arrays[key] = _shaped(array, key, dataset.signature, source)
    role = " (the target)" if matching.is_target(dataset.signature, key) and key != "target" else ""
    dataset.notes.append(f"The input {key!r}{role} takes {source}{order}.")


def _listed(table: Table, positions: Sequence[int]) -> str:
    """Columns by name, or else by number."""
    labels = [repr(table.columns[n].name or n + 1) for n in positions]
    return ", ".join(labels if len(labels) <= _LISTED else [*labels[: _LISTED - 4], "...", *labels[-3:]])


def _open_table(path: Path, kind: str, signature: Signature, chosen: Mapping[str, str], options: CsvOptions) -> Table:
    if kind == "csv":
        mapped = (part for text in chosen.values() for part in text.replace(":", ",").split(","))
        sought = {names.simple(name) for name in (*signature.tensors, *mapped)}
        return CsvTable(path, options, lambda word: names.simple(word) in sought or names.means_target(word))
    try:
        from trainexport.data.arrow import JsonLinesTable, ParquetTable
    except ImportError as error:
        raise InputError(
            f"{path} is {'Parquet' if kind == 'parquet' else 'JSON Lines'}, and reading that needs pyarrow "
            f"({first_line(error)}). Install the extra: pip install 'trainexport[tables]'."
        ) from error
    return ParquetTable(path) if kind == "parquet" else JsonLinesTable(path)


def _from_table(table: Table, signature: Signature, chosen: Mapping[str, str], earlier: ColumnNames) -> Dataset:
    try:
        matched = matching.match_columns(signature, table.columns, chosen, earlier)
    except InputError as error:
        raise InputError(f"{table.path}: {error}") from None
    with contextlib.ExitStack() as stack:
        spools = {}
        for key, positions in matched.items():
            file = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            spools[key] = Spool(file, table.path, positions, key, signature.tensors[key].dtype)
        table.read(list(spools.values()))
        arrays = {key: spool.array() for key, spool in spools.items()}
    dataset, has_header = Dataset(signature), any(column.name for column in table.columns)
    for key, positions in matched.items():
        listed = _listed(table, positions)
        if len(positions) == 1:
            _add(dataset, key, arrays[key], f"the column {listed} of {table.path}")
        else:
            _add(dataset, key, arrays[key], f"{len(positions)} columns of {table.path}", f", in this order: {listed}")
        if has_header:
            dataset.columns[key] = [table.columns[n].name for n in positions]
    used = {position for positions in matched.values() for position in positions}
    if unused := [n for n in range(len(table.columns)) if n not in used]:
        dataset.notes.append(f"No input takes these columns of {table.path}: {_listed(table, unused)}.")
    warnings = list(table.warnings)
    if len(used) < sum(len(set(positions)) for positions in matched.values()):
        warnings.append(f"{table.path}: a column feeds more than one input.")
    if earlier and not has_header:
        warnings.append(f"{table.path} has no header, so its columns must be in the order of those trained on.")
    dataset.notes += [f"Warning: {warning}" for warning in warnings]
    return dataset


def _in_array(name: str, path: Path, row: int, nth: int) -> str:
    return f"{name!r} of {path}, row {row}"


def _from_arrays(kinds: Sequence[tuple[Path, str]], signature: Signature, chosen: Mapping[str, str]) -> Dataset:
    arrays: dict[str, tuple[np.ndarray, Path]] = {}
    for path, kind in kinds:
        if kind not in READERS:
            raise InputError(f"{path} is a table, which must hold every input. Pass it alone.")
        for name, array in read_arrays(path, kind).items():
            if name in arrays:
                raise InputError(f"Two files have an array {name!r}. Several files give several inputs, not more rows.")
            arrays[name] = array, path
    dataset, matched = Dataset(signature), matching.match_arrays(signature, list(arrays), chosen)
    for key, name in matched.items():
        array, path = arrays[name]
        _add(dataset, key, array, f"{name!r} of {path}")
        require_convertible(array, key, signature.tensors[key].dtype, partial(_in_array, name, path))
    if unused := [name for name in arrays if name not in matched.values()]:
        dataset.notes.append(f"No input takes these arrays: {some(unused, _LISTED)}.")
    return dataset


def open_dataset(
    paths: Sequence[Path],
    signature: Signature,
    chosen: Mapping[str, str],
    options: CsvOptions,
    earlier: ColumnNames | None = None,
) -> Dataset:
    """The rows in one table, or in any number of files of arrays.

    ``chosen`` is the user's --map: it names the array or the columns for the inputs whose own names do not.
    ``earlier`` is the ``columns`` of data that the model has trained on.
    """
    kinds = [(path, formats.identify(path)) for path in paths]
    if len(kinds) == 1 and kinds[0][1] not in READERS:
        table = _open_table(*kinds[0], signature, chosen, options)
        dataset = _from_table(table, signature, chosen, earlier or {})
    else:
        dataset = _from_arrays(kinds, signature, chosen)
    lengths = {key: len(array) for key, array in dataset.arrays.items() if has_rows(signature, key)}
    if len(set(lengths.values())) > 1:
        raise InputError(f"Expected every input to have the same number of rows, and found {lengths}.")
    if 0 in lengths.values():
        raise InputError(f"{paths[0]} has no rows.")
    return dataset
