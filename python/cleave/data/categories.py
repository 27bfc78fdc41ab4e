"""The ids that categories become."""

from __future__ import annotations

import datetime
import decimal
import uuid
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, overload

from cleave import _core

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Category = (
    str
    | bytes
    | float
    | decimal.Decimal
    | uuid.UUID
    | datetime.date
    | datetime.time
    | datetime.timedelta
    | None
)


def _written(value: Any) -> str | bytes:
    """As a file could hold it."""
    import numpy as np

    if value is None or isinstance(value, bytes):
        return value or ""
    if isinstance(value, np.timedelta64):
        return str(value / np.timedelta64(1, "s"))
    if type(value) is datetime.timedelta:
        return str(value.total_seconds())
    if isinstance(value, np.float16):
        return str(np.float32(value))
    if isinstance(value, Category | int | np.generic) or str(value) == "<NA>":
        return str(value)
    raise _core.Error(f"hash: expected text, a number or None, got {type(value).__name__}")


@overload
def hash(value: Category, column: str = "") -> int: ...
@overload
def hash(value: Sequence[Any] | NDArray[Any], column: str = "") -> NDArray[np.int64]: ...
def hash(value: Any, column: str = "") -> int | NDArray[np.int64]:
    """The id that a dataset gives this category in this column; for an array, an array of ids.

    It is XXH3-64 of the value's plain spelling, seeded with that of the column's name.
    """
    import numpy as np

    # NumPy would make floats of integers with gaps.
    if hasattr(value, "null_count") or (
        hasattr(value, "isna") and not isinstance(value.dtype, np.dtype)
    ):
        import pyarrow as pa

        array = (
            pa.array(value)
            if hasattr(value, "isna") or isinstance(value, pa.Array)
            else pa.chunked_array(value)
        )
        value = np.asarray(array) if array.type == pa.float32() else array.to_pylist()
    # As objects, a float32 would gain digits and a time would lose its unit.
    is_typed = isinstance(getattr(value, "dtype", None), np.dtype)
    values = np.asarray(value, dtype=None if is_typed else object)
    ids = _core.category_ids([_written(each) for each in values.flat], column)
    return np.array(ids, np.int64).reshape(values.shape) if values.ndim else ids[0]
