"""The ids that categories become."""

from collections.abc import Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from cleave import _core


def _cell(value: object) -> str:
    if value is None or (isinstance(value, float | np.floating) and np.isnan(value)):
        return ""
    if isinstance(value, str | int | float | np.number | np.bool_):
        return str(value)
    raise _core.Error(f"hash: expected text, a number or None, got {type(value).__name__}")


@overload
def hash(value: str | float | None, column: str = "") -> int: ...
@overload
def hash(value: Sequence[Any] | NDArray[Any], column: str = "") -> NDArray[np.int64]: ...
def hash(value: Any, column: str = "") -> int | NDArray[np.int64]:
    """The id that a dataset gives this category in this column; for an array, an array of ids.

    It is XXH3-64 of the cell's text, seeded with that of the column's name, and never changes.
    """
    values = np.asarray(value, dtype=object)
    ids = _core.category_ids([_cell(each) for each in values.flat], column)
    return np.array(ids, np.int64).reshape(values.shape) if values.ndim else ids[0]
