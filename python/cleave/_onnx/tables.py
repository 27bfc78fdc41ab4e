"""A table's rows as prediction reads them, inside a model or in a file beside it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cleave._core import Checkpoint, Error, Variable
from cleave._onnx.graph import ML_DOMAIN, Graph

_BYTES_PER_ID = 18  # as a key and a position of a LabelEncoder, at most
# Each read scans the table's files, and its rows are in memory together.
_READS = 8
_LEAST_READ_BYTES, _MOST_READ_BYTES = 4 << 20, 1 << 30
_BYTES_TO_FIND_A_ROW = 26
_BYTES_PER_ROW_GROUP = 4 << 20


class Rows:
    """Every id that does not read as `missing_value`. With a bound, that is every id."""

    def __init__(self, checkpoint: Checkpoint, table: Variable) -> None:
        self._checkpoint = checkpoint
        self._bound = table.shape[0]
        self._padding_id = table.attrs.get("padding_id")
        self.name = table.name
        self.dim = table.shape[1] or 0
        self.missing_value = 0.0
        if self._bound is None and not table.trainable:
            if table.attrs["init"] != "constant":
                raise Error(
                    f"the frozen table '{table.name}' draws a random row for each unseen id, which "
                    "ONNX cannot do: give it num_rows, or a number as init"
                )
            self.missing_value = table.attrs["init_args"][0]

    def size_bytes(self, lookups: int = 1) -> int:
        """In a model, where each lookup has its own copy of the ids."""
        count = self._bound or self._checkpoint.row_count(self.name)
        return count * (_BYTES_PER_ID * lookups + 4 * self.dim)

    def _ids(self) -> NDArray[np.int64]:
        ids = np.arange(self._bound) if self._bound else self._checkpoint.ids(self.name)
        if self._padding_id is None:
            return ids
        place = np.searchsorted(ids, self._padding_id)
        is_there = place < len(ids) and ids[place] == self._padding_id
        return ids if is_there else np.insert(ids, place, self._padding_id)

    def _split(self, ids: NDArray[np.int64]) -> list[NDArray[np.int64]]:
        """Into the ids of each read."""
        row_bytes = 4 * self.dim + _BYTES_TO_FIND_A_ROW
        least, most = _LEAST_READ_BYTES // row_bytes, _MOST_READ_BYTES // row_bytes
        count = max(min(max(-(-len(ids) // _READS), least), most), 1)
        return [ids[first : first + count] for first in range(0, len(ids), count)]

    def _read(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        return self._checkpoint.read(self.name, ids)

    def add_to(self, graph: Graph) -> "InsideRows":
        ids = self._ids()
        missing = np.full((int(self._bound is None), self.dim), self.missing_value, np.float32)

        def rows() -> Iterator[NDArray[np.float32]]:
            yield from map(self._read, self._split(ids))
            yield missing

        shape = (len(ids) + len(missing), self.dim)
        return InsideRows(ids, graph.deferred(shape, np.float32, rows, self.name))

    def write_parquet(self, path: Path) -> None:
        """The columns are "id", rising, and "row"."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        metadata = {"table": self.name, "missing_value": repr(self.missing_value)}
        schema = pa.schema({"id": pa.int64(), "row": pa.list_(pa.float32(), self.dim)}, metadata)

        def column(values: NDArray[Any]) -> pa.Array:
            # Given an array of NumPy's, pyarrow would import pandas.
            kind = pa.from_numpy_dtype(values.dtype)
            return pa.Array.from_buffers(kind, values.size, [None, pa.py_buffer(values)])

        def table(ids: NDArray[np.int64]) -> pa.Table:
            rows = pa.FixedSizeListArray.from_arrays(column(self._read(ids)), self.dim)
            return pa.Table.from_arrays([column(ids), rows], schema=schema)

        group = max(_BYTES_PER_ROW_GROUP // (8 + 4 * self.dim), 1)
        with pq.ParquetWriter(
            path, schema, use_dictionary=False, compression="none", write_statistics=["id"]
        ) as writer:
            for ids in self._split(self._ids()):
                writer.write_table(table(ids), group)


class InsideRows:
    """A matrix of a graph. Other ids read the row after those of `ids`, and fail if it has none."""

    def __init__(self, ids: NDArray[np.int64], matrix: str) -> None:
        self._ids = ids
        self._matrix = matrix

    def lookup(self, graph: Graph, ids: str) -> str:
        keys = self._ids if len(self._ids) else [0]  # a LabelEncoder cannot be empty
        positions = graph.node(
            "LabelEncoder",
            ids,
            domain=ML_DOMAIN,
            keys_int64s=keys,
            values_int64s=range(len(keys)),
            default_int64=len(self._ids),
        )
        return graph.node("Gather", self._matrix, positions)
