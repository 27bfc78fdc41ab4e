"""Tables as schemas and checkpoints of version 1 knew them, by the text of their cells."""

import hashlib
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

# Whether bytes were text was decided for so many rows at once.
PIECE_ROWS = 4096

_ENTRY_MARK = "\x1f"
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def as_text(column: Any) -> Any:
    """Text, or lists of it, whose ids are those that the column had."""
    if pa.types.is_dictionary(column.type):
        return as_text(column.dictionary_decode())
    if isinstance(column.type, _LISTS):
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        entries = as_text(column.flatten())
        if pa.types.is_string(entries.type):
            entries = entries.fill_null("nan")
        return pa.ListArray.from_arrays(np.r_[0, lengths.cumsum()], entries, mask=column.is_null())
    if pa.types.is_floating(column.type):
        column = column.cast(pa.float32()) if column.type == pa.float16() else column
        column = pc.if_else(pc.is_nan(column), None, column)
    try:
        text = column.cast(pa.string())
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid):  # structs, maps and raw bytes
        text = pa.array(
            [None if cell is None else repr(cell) for cell in column.to_pylist()], "str"
        )
    return text


def _joined(column: Any) -> Any:
    if not pa.types.is_list(column.type):
        return column
    marked = pc.binary_join_element_wise(_ENTRY_MARK, _joined(column.values).fill_null("nan"), "")
    joined = pc.binary_join(pa.ListArray.from_arrays(column.offsets, marked), "")
    return pc.if_else(pc.equal(pc.list_value_length(column), 0), _ENTRY_MARK, joined)


def fingerprint(table: Any) -> int:
    """Of a table in memory."""
    digest = hashlib.blake2b(repr(table.column_names).encode(), digest_size=8)
    options = pyarrow.csv.WriteOptions(include_header=False)
    for piece in table.to_batches(PIECE_ROWS):
        sink = pa.BufferOutputStream()
        cells = [_joined(as_text(column)) for column in piece.columns]
        pyarrow.csv.write_csv(pa.record_batch(cells, piece.schema.names), sink, options)
        digest.update(sink.getvalue())
    return int.from_bytes(digest.digest())
