"""Parquet files, Arrow files and frames as sources, whose batches cross as Arrow's C data."""

import contextlib
import itertools
import numbers
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from cleave import _core, _storage
from cleave.values import Ragged

# A pass takes batches of about so many values, and a look at the start fewer.
_PASS_VALUES = 1 << 21
_LOOK_VALUES = 1 << 17

# Given the places of some fields, and the rows of a batch by the values in a row, batches of just
# those fields.
_Reader = Callable[[list[int], Callable[[float], int]], Iterable[Any]]


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, TypeError, OverflowError) as error:
        raise _core.Error(f"cannot read {name}: {error}") from None


def _source(
    origin: _core.Source, schema: Any, rows: int, read: _Reader, of_version_1: Collection[str]
) -> _core.Source:
    # pandas saves a frame's index under such a name.
    names = [
        f"unnamed {place}" if not name or name.startswith("__index_level_") else name
        for place, name in enumerate(schema.names, 1)
    ]
    keys = set(map(_core.column_key, of_version_1))
    as_text = [_core.column_key(name) in keys for name in names]
    if any(as_text):
        from cleave.data import _version_1

    def batches(columns: list[str], is_pass: bool) -> Iterator[Any]:
        # The column user.age is within the field user.
        wanted = {name[:end] for name in columns for end, c in enumerate(name + ".") if c == "."}
        places = [place for place, name in enumerate(names) if name in wanted]

        def size(values_in_a_row: float) -> int:
            rows = (_PASS_VALUES if is_pass else _LOOK_VALUES) / max(values_in_a_row, 1)
            return _version_1.PIECE_ROWS if any(as_text) else max(int(rows), 64)

        with _reading(origin.name):
            for batch in read(places, size):
                arrays = [
                    _version_1.as_text(array) if as_text[place] else array
                    for place, array in zip(places, batch.columns, strict=True)
                ]
                yield pa.RecordBatch.from_arrays(arrays, [names[place] for place in places])

    types = [
        pa.string() if text else each for text, each in zip(as_text, schema.types, strict=True)
    ]
    return _core.table_source(origin, pa.schema(zip(names, types, strict=True)), rows, batches)


def _mostly_repeating(metadata: Any) -> list[str]:
    """The columns of text that a file keeps as places in a dictionary. Read as that, each value is
    decoded and hashed once."""
    largest_dictionary, bytes_of_a_place = 1 << 20, 3
    group = metadata.row_group(0)
    return [
        column.path_in_schema
        for column in map(group.column, range(group.num_columns))
        if column.physical_type == "BYTE_ARRAY"
        and "." not in column.path_in_schema
        and column.has_dictionary_page
        and column.total_uncompressed_size
        < largest_dictionary + bytes_of_a_place * column.num_values
    ]


def _values_in_a_row(metadata: Any) -> float:
    """With the entries of lists, and with long text as one for each 8 bytes."""
    group = metadata.row_group(0)
    values = sum(group.column(i).num_values for i in range(group.num_columns))
    return float(max(values, group.total_byte_size / 8) / max(group.num_rows, 1))


def _parquet(open_file: Callable[[], Any]) -> tuple[Any, int, _Reader]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(open_file()) as first:
        schema, rows = first.schema_arrow, first.metadata.num_rows

    def read(places: list[int], size: Callable[[float], int]) -> Iterator[Any]:
        # Names cannot tell twins apart, nor a field named a.b from the b within an a.
        names = [schema.names[place] for place in places]
        by_name = len(set(schema.names)) == len(schema) and not any("." in each for each in names)
        with open_file() as stored:
            metadata = pyarrow.parquet.read_metadata(stored)
            if not metadata.num_rows:
                return
            is_remote = isinstance(stored, pa.PythonFile)
            file = pyarrow.parquet.ParquetFile(
                stored,
                metadata=metadata,
                read_dictionary=_mostly_repeating(metadata),
                # A store is better asked for each column of a row group at once.
                buffer_size=0 if is_remote else 1 << 16,
                pre_buffer=False,  # which would hold all of the file
            )
            for batch in file.iter_batches(
                size(_values_in_a_row(metadata)),
                columns=names if by_name else None,
                use_threads=not is_remote,  # Arrow's threads must not call Python while it exits
            ):
                yield batch.select(names if by_name else places)

    return schema, rows, read


def _pieces(
    batches: Iterable[Any], places: list[int], size: Callable[[float], int]
) -> Iterator[Any]:
    rows = size(len(places))
    for batch in batches:
        for first in range(0, batch.num_rows, rows):
            yield batch.select(places).slice(first, rows)


def _arrow(open_file: Callable[[], Any], is_stream: bool) -> tuple[Any, int, _Reader]:
    def batches() -> Iterator[Any]:
        with open_file() as stored:
            if is_stream:
                yield from pa.ipc.open_stream(stored)
            else:
                file = pa.ipc.open_file(stored)
                yield from map(file.get_batch, range(file.num_record_batches))

    def checked() -> Iterator[Any]:
        for batch in batches():
            batch.validate(full=True)  # the file holds offsets, which nothing else has checked
            yield batch

    with open_file() as stored:
        schema = (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(stored).schema
    return schema, -1, lambda places, size: _pieces(checked(), places, size)


def file_source(stored: _core.Source, kind: str, of_version_1: Collection[str]) -> _core.Source:
    """`kind` is the file's `table_format`. A pipe's bytes are held, since readers seek in them."""
    held = stored.read_all() if stored.is_pipe else None

    def open_file() -> Any:
        if _core.is_remote(stored.name):
            return pa.PythonFile(_storage.ObjectFile(stored.name), "r")
        return pa.OSFile(stored.name) if held is None else pa.BufferReader(held)

    with _reading(stored.name):
        table = _parquet(open_file) if kind == "Parquet" else _arrow(open_file, kind != "Arrow")
    return _source(stored, *table, of_version_1)


def _are_maps(values: Any) -> bool:
    """Whether these are dicts of weights whose keys vary, as opposed to records."""
    dicts = [cell for cell in itertools.islice(values, 200) if isinstance(cell, Mapping) and cell]
    weights = [weight for each in dicts for weight in each.values()]
    varies = _core.are_maps(len(dicts), len(set().union(*dicts)), len(weights))
    return varies and all(isinstance(weight, numbers.Real) for weight in weights)


def _column(name: object, values: Any) -> Any:
    import numpy as np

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
            if isinstance(values, Collection) and _are_maps(values):
                pairs = [cell if isinstance(cell, Mapping) else None for cell in values]
                return pa.array(pairs, pa.map_(pa.string(), pa.float64()))
            return pa.array(values, from_pandas=True)
        except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):  # mixed types, or huge numbers
            return pa.array([None if cell is None else str(cell) for cell in values], "str")


def _arrow_table(data: Any) -> Any:
    import numpy as np

    if isinstance(data, pa.RecordBatchReader):
        raise _core.Error("a RecordBatchReader can be read only once; pass its read_all()")
    if isinstance(data, np.ndarray) and data.dtype.names:
        data = {name: data[name] for name in data.dtype.names}
    elif isinstance(data, np.ndarray):
        data = dict(enumerate(data.T, 1))
    if isinstance(data, Mapping) or hasattr(data, "iloc"):
        pairs = list(data.items())
        return pa.table([_column(*pair) for pair in pairs], [str(name) for name, _ in pairs])
    return pa.table(
        data.collect() if hasattr(data, "collect_schema") and hasattr(data, "sink_csv") else data
    )


def table_source(
    data: Any, of_version_1: Collection[str], shared: Mapping[str, Any] | None = None
) -> _core.Source:
    """Each row has the `shared` cells of the columns that the data lacks."""
    name = "the table"
    with _reading(name):
        table = _arrow_table(data)
        own = set(map(_core.column_key, table.column_names)) if shared else set()
        for column, cell in (shared or {}).items():
            if _core.column_key(column) not in own:
                table = table.append_column(column, _column(column, [cell] * table.num_rows))

    def former_fingerprint() -> int:
        from cleave.data import _version_1

        return _version_1.fingerprint(table)

    return _source(
        _core.memory_source(name, former_fingerprint),
        table.schema,
        table.num_rows,
        lambda places, size: _pieces(table.to_batches(), places, size),
        of_version_1,
    )
