"""The values that are not plain arrays."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from cleave._core import Error, copy_to_host, gpu_of, to_numpy

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray


def _array(value: ArrayLike, what: str) -> NDArray[Any]:
    """An array on a GPU stays as it is."""
    try:
        array: Any = to_numpy(value) if gpu_of(value) is None else value
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"{what} must be an array: {error}") from None
    if len(array.shape) == 0:
        raise Error(f"{what} must be an array, got {type(value).__name__}")
    return array  # type: ignore[no-any-return]


class Ragged:
    """A list per sample: sample i has `values[offsets[i]:offsets[i + 1]]`."""

    __slots__ = ("offsets", "values")

    def __init__(self, values: ArrayLike, offsets: ArrayLike) -> None:
        self.values = _array(values, "a Ragged's values")
        self.offsets = _array(offsets, "a Ragged's offsets")

    @staticmethod
    def from_lists(lists: Iterable[ArrayLike]) -> Ragged:
        """Joins one list for each sample."""
        import numpy as np

        arrays = [_array(entries, "each sample's list") for entries in lists]
        # An empty list is float64 to NumPy, and would turn the ids beside it into floats.
        filled = [array for array in arrays if len(array)]
        return Ragged(np.concatenate(filled) if filled else [], np.cumsum([0, *map(len, arrays)]))

    def tolist(self) -> list[list[Any]]:
        """One list for each sample."""
        import numpy as np

        values, offsets = (
            np.asarray(each if gpu_of(each) is None else copy_to_host(each))
            for each in (self.values, self.offsets)
        )
        return [values[start:end].tolist() for start, end in itertools.pairwise(offsets)]

    def __len__(self) -> int:
        return max(int(self.offsets.shape[0]) - 1, 0)

    def __repr__(self) -> str:
        return f"Ragged({self.values!r}, {self.offsets!r})"


class SparseRows:
    """Some rows of a larger whole, such as a table's gradient: `rows[i]` belongs to `ids[i]`."""

    __slots__ = ("ids", "rows")

    def __init__(self, ids: ArrayLike, rows: ArrayLike) -> None:
        self.ids = _array(ids, "a SparseRows' ids")
        self.rows = _array(rows, "a SparseRows' rows")

    def __repr__(self) -> str:
        return f"SparseRows({self.ids!r}, {self.rows!r})"
