"""Parquet and JSON Lines, streamed through pyarrow. A column of lists gives each row several values."""

import bisect
import contextlib
import io
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import pyarrow.parquet

from trainexport.data import formats
from trainexport.data.table import Column, Spool
from trainexport.data.text import DOS_END
from trainexport.errors import InputError, first_line, some

_BLOCK_CHARACTERS = 1 << 21
_BLOCK_VALUES = 1 << 20


class Block(NamedTuple):
    """Some of a file's rows."""

    rows: Sequence[int]  # the numbers that messages give
    table: pa.Table


def _flat(table: pa.Table) -> pa.Table:
    """A column of objects becomes a column for each field, such as 'image.pixels'."""
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    return table


def _plain(array: pa.Array) -> pa.Array:
    if isinstance(array, pa.ExtensionArray):
        return array.storage
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def _is_list(array: pa.Array) -> bool:
    return any(test(array.type) for test in (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list))


def _is_numeric(array: pa.Array) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    return any(test(array.type) for test in tests)


def _describe(name: str, array: pa.Array) -> Column:
    """A column of nulls alone counts as numbers, so that the error is about the nulls."""
    array, sizes = _plain(array), []
    while _is_list(array):
        sizes.append(next((size for size in pc.list_value_length(array).to_pylist() if size), 0))
        array = _plain(array.flatten())
    return Column(name, _is_numeric(array) or pa.types.is_null(array.type), math.prod(sizes) if sizes else None)


class ArrowTable:
    """Subclasses give the blocks of one format."""

    format_name: str

    def __init__(self, path: Path) -> None:
        self.path = path
        self.warnings: list[str] = []
        self._shapes: dict[str, list[int]] = {}  # of each column's first row
        with self._reading():
            block = next(self._blocks(None), None)
            if block is None:
                raise InputError(f"{path} has no rows.")
            named = zip(block.table.column_names, block.table.columns, strict=True)
            self.columns = [_describe(name, column.combine_chunks()) for name, column in named]

    def _blocks(self, columns: Sequence[Column] | None) -> Iterator[Block]:
        """With at least these columns. None asks for a first look at all."""
        raise NotImplementedError

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeError) as error:
            why = first_line(error).rstrip(".")
            raise InputError(f"Cannot read {self.path} as {self.format_name}: {why}.") from error

    def _values(self, block: Block, name: str, spool: Spool) -> np.ndarray:
        """One column of a block, with an axis for each level of lists. Every row must have the first one's shape."""
        shape: list[int] = []

        def where(value: int) -> str:
            return f"{self.path}, row {block.rows[value // max(1, math.prod(shape))]}, column {name!r}"

        count = block.table.column_names.count(name)
        if count > 1:
            raise InputError(f"{self.path} has {count} columns named {name!r}. Rename them.")
        array = block.table[name].combine_chunks() if count else pa.nulls(len(block.rows))
        expected = self._shapes.get(name, [])
        while True:
            array = _plain(array)
            if array.null_count:
                place = where(pc.index(array.is_null(), True).as_py())
                raise InputError(f"{place}: a value is null or missing. Fill it, or remove the row.")
            if not _is_list(array):
                break
            lengths = pc.list_value_length(array)
            length = expected[len(shape)] if len(shape) < len(expected) else lengths[0].as_py()
            if (odd := pc.index(pc.not_equal(lengths, length), True).as_py()) >= 0:
                raise InputError(
                    f"{where(odd)}: a list has {lengths[odd]} values, and the first row's has {length}. "
                    "Pad the lists to one length."
                )
            if not length:
                raise InputError(f"{where(0)}: the list is empty.")
            shape.append(length)
            array = array.flatten()
        if self._shapes.setdefault(name, shape) != shape:
            raise InputError(f"{where(0)}: expected the first row's shape, {expected}, and found {shape}.")
        if not _is_numeric(array):
            raise InputError(f"{where(0)}: expected a number, and found the {array.type} {str(array[0])[:40]!r}.")
        if pa.types.is_decimal(array.type):
            array = array.cast(pa.int64() if spool.takes_whole_numbers and array.type.scale == 0 else pa.float64())
        values = array.to_numpy(zero_copy_only=False)
        if spool.takes_whole_numbers and values.dtype.kind == "f":
            inexact = np.flatnonzero(np.abs(values) >= 2.0 ** (np.finfo(values.dtype).nmant + 1))
            if len(inexact):
                raise InputError(
                    f"{where(int(inexact[0]))}: {values[inexact[0]]} is too large to be exact in a column of floats. "
                    "Write every value of the column as an integer that fits int64."
                )
        return spool.converted(values, lambda value, _: where(value)).reshape(len(block.rows), *shape)

    def read(self, spools: Sequence[Spool]) -> None:
        known, late = {column.name for column in self.columns}, dict[str, None]()
        with self._reading():
            for block in self._blocks([self.columns[n] for spool in spools for n in spool.columns]):
                late |= dict.fromkeys(name for name in block.table.column_names if name not in known)
                for spool in spools:
                    parts = [self._values(block, self.columns[n].name, spool) for n in spool.columns]
                    if len(parts) > 1:
                        parts = [np.hstack([part.reshape(len(part), -1) for part in parts])]
                    spool.append(parts[0])
        if late:
            self.warnings.append(f"{self.path}: left out the columns that only later rows have: {some(late)}.")


class ParquetTable(ArrowTable):
    format_name = "Parquet"

    def _blocks(self, columns: Sequence[Column] | None) -> Iterator[Block]:
        with pyarrow.parquet.ParquetFile(self.path, buffer_size=1 << 20, pre_buffer=False) as file:
            names, size, start = None, 16, 1
            if columns is not None:
                wanted = {column.name for column in columns}
                fields = file.schema_arrow.names
                names = [f for f in fields if f in wanted or any(name.startswith(f"{f}.") for name in wanted)]
                size = min(1 << 16, 1 + _BLOCK_VALUES // sum(column.list_size or 1 for column in columns))
            for batch in file.iter_batches(size, columns=names, use_threads=False):
                if len(batch):
                    yield Block(range(start, start + len(batch)), _flat(pa.Table.from_batches([batch])))
                    start += len(batch)


def _read_json(lines: Sequence[str]) -> pa.Table:
    text = "\n".join(lines).encode()
    return pyarrow.json.read_json(io.BytesIO(text), pyarrow.json.ReadOptions(False, block_size=len(text) + 1))


def _is_invalid(lines: Sequence[str]) -> bool:
    """For finding the line of an error, which pyarrow does not always give."""
    try:
        _read_json(lines)
    except pa.ArrowInvalid:
        return True
    return False


class JsonLinesTable(ArrowTable):
    """Each block is parsed by itself, so a column may start with integers and go on with fractions."""

    format_name = "JSON Lines"

    def _parse(self, lines: Mapping[int, str]) -> Block:
        rows, texts = list(lines), list(lines.values())
        try:
            table = _read_json(texts)
        except pa.ArrowInvalid as error:
            last = bisect.bisect_left(range(len(texts) - 1), True, key=lambda end: _is_invalid(texts[: end + 1]))
            why = re.sub(r"\.?( in row \d+)?$", "", first_line(error))
            raise InputError(f"{self.path}, row {rows[last]}: {why}.") from error
        if len(table) != len(rows):
            raise InputError(
                f"{self.path}: expected one object on each of the lines {rows[0]} to {rows[-1]}, "
                f"and found {len(table)} on {len(rows)} lines."
            )
        return Block(rows, _flat(table))

    def _blocks(self, columns: Sequence[Column] | None) -> Iterator[Block]:
        lines, size = dict[int, str](), 0
        for number, line in enumerate(formats.lines(self.path), 1):
            if not (line := line.strip().strip(DOS_END)):
                continue
            if not (line.startswith("{") and line.endswith("}")):
                raise InputError(f"{self.path}, row {number}: expected one whole JSON object, and found {line[:40]!r}.")
            lines[number], size = line, size + len(line)
            if size >= _BLOCK_CHARACTERS:
                yield self._parse(lines)
                lines, size = {}, 0
        if lines:
            yield self._parse(lines)
