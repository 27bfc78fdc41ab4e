"""Parquet files, frames and Arrow tables as sources.

They reach the reader as CSV, a piece at a time, so that a cell means the same in every format.
"""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from cleave import _core
from cleave.values import Ragged

_PIECE_ROWS = 4096
_ENTRY_MARK = "\x1f"  # kEntryMark of engine/data/cell.h
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, TypeError, OverflowError) as error:
        raise _core.Error(f"cannot read {name}: {error}") from None


def _text(column: Any) -> Any:
    if pa.types.is_dictionary(column.type):
        return _text(column.dictionary_decode())
    if isinstance(column.type, _LISTS):
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        entries = _text(column.flatten()).fill_null("nan")
        marked = pc.binary_join_element_wise(_ENTRY_MARK, entries, "")
        joined = pc.binary_join(pa.ListArray.from_arrays(np.r_[0, lengths.cumsum()], marked), "")
        return pc.if_else(column.is_null(), None, pc.if_else(lengths == 0, _ENTRY_MARK, joined))
    if pa.types.is_floating(column.type):
        column = column.cast(pa.float32()) if column.type == pa.float16() else column
        column = pc.if_else(pc.is_nan(column), None, column)
    try:
        return column.cast(pa.string())
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):  # structs, maps and raw bytes
        return pa.array(
            [None if cell is None else repr(cell) for cell in column.to_pylist()], "str"
        )


def _csv(name: str, pieces: Callable[[], Iterable[Any]]) -> Iterator[bytes]:
    options = pyarrow.csv.WriteOptions(include_header=False)
    with _reading(name):
        for piece in pieces():
            sink = pa.BufferOutputStream()
            cells = pa.record_batch([_text(column) for column in piece.columns], piece.schema.names)
            pyarrow.csv.write_csv(cells, sink, options)
            yield sink.getvalue().to_pybytes()


def _column_names(name: str, names: list[str]) -> list[str]:
    if not names:
        raise _core.Error(f"{name} has no columns")
    # pandas saves a frame's index under such a name.
    return [
        f"unnamed {place}" if not each or each.startswith("__index_level_") else each
        for place, each in enumerate(names, 1)
    ]


def parquet_source(path: str, stored: _core.Source) -> _core.Source:
    def pieces() -> Iterator[Any]:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 16) as file:
            yield from file.iter_batches(_PIECE_ROWS, use_threads=False)

    with _reading(path), pyarrow.parquet.ParquetFile(path) as file:
        columns, rows = _column_names(path, file.schema_arrow.names), file.metadata.num_rows
    return _core.table_source(path, columns, rows, lambda: _csv(path, pieces), stored)


def _column(name: object, values: Any) -> Any:
    with _reading(f"column {str(name)!r}"):
        if isinstance(values, pa.Array | pa.ChunkedArray):
            return values
        if isinstance(values, Ragged):
            return pa.LargeListArray.from_arrays(values.offsets, values.values)
        if isinstance(values, np.ndarray) and values.ndim > 1:
            width = int(np.prod(values.shape[1:]))
            flat = pa.array(values.ravel())
            return flat if width == 1 else pa.FixedSizeListArray.from_arrays(flat, width)
        try:
            return pa.array(values, from_pandas=True)
        except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):  # mixed types, or huge numbers
            return pa.array(
                [None if cell is None or cell != cell else str(cell) for cell in values], "str"
            )


def _arrow_table(data: Any) -> Any:
    if isinstance(data, np.ndarray) and data.dtype.names:
        data = {name: data[name] for name in data.dtype.names}
    elif isinstance(data, np.ndarray):
        data = dict(enumerate(data.T, 1))
    if not isinstance(data, Mapping) and not hasattr(data, "iloc"):
        return pa.table(data)
    pairs = list(data.items())
    return pa.table([_column(*pair) for pair in pairs], [str(name) for name, _ in pairs])


def table_source(data: Any) -> _core.Source:
    name = "the table"
    with _reading(name):
        table = _arrow_table(data)

    def chunks() -> Iterator[bytes]:
        return _csv(name, lambda: table.to_batches(_PIECE_ROWS))

    @functools.cache
    def fingerprint() -> int:
        digest = hashlib.blake2b(repr(table.column_names).encode(), digest_size=8)
        for chunk in chunks():
            digest.update(chunk)
        return int.from_bytes(digest.digest())

    columns = _column_names(name, table.column_names)
    return _core.table_source(name, columns, table.num_rows, chunks, fingerprint)
