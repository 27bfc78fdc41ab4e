"""A table's rows as prediction reads them, inside a model or in a file beside it."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cleave._core import Checkpoint, Error, Variable
from cleave._onnx.graph import ML_DOMAIN, Graph

_BYTES_PER_ID = 18  # as a key and a position of a LabelEncoder, at most
_BYTES_PER_READ = 256 << 20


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
        return ids if self._padding_id is None else np.union1d(ids, [self._padding_id])

    def _read(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        rows = np.zeros((len(ids), self.dim), np.float32)
        stored = ids != self._padding_id
        rows[stored] = self._checkpoint.read(self.name, ids[stored])
        return rows

    def add_to(self, graph: Graph) -> "InsideRows":
        ids = self._ids()
        rows = self._read(ids)
        if self._bound is None:
            rows = np.concatenate([rows, np.full((1, self.dim), self.missing_value, np.float32)])
        return InsideRows(ids, graph.constant(rows, np.float32, self.name))

    def write_parquet(self, path: Path) -> None:
        """The columns are "id", rising, and "row"."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        metadata = {"table": self.name, "missing_value": repr(self.missing_value)}
        schema = pa.schema({"id": pa.int64(), "row": pa.list_(pa.float32(), self.dim)}, metadata)
        ids = self._ids()
        count = max(_BYTES_PER_READ // (4 * self.dim), 1)
        with pq.ParquetWriter(path, schema, use_dictionary=False, compression="none") as writer:
            for first in range(0, len(ids), count):
                some = ids[first : first + count]
                rows = pa.FixedSizeListArray.from_arrays(self._read(some).ravel(), self.dim)
                writer.write_table(pa.table([some, rows], schema=schema))


class InsideRows:
    """A matrix of a graph. Other ids read the row after those of `ids`, and fail if it has none."""

    def __init__(self, ids: NDArray[np.int64], matrix: str) -> None:
        self._ids = ids
        self._matrix = matrix

    def lookup(self, graph: Graph, ids: str) -> str:
        keys = self._ids.tolist() or [0]  # a LabelEncoder cannot be empty
        positions = graph.node(
            "LabelEncoder",
            ids,
            domain=ML_DOMAIN,
            keys_int64s=keys,
            values_int64s=range(len(keys)),
            default_int64=len(self._ids),
        )
        return graph.node("Gather", self._matrix, positions)
