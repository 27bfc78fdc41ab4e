"""What `Predictor.predict_rows` takes, beyond the plain cells that the compiled module reads."""

import json
import numbers
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from cleave import _core
from cleave._arguments import ArgumentError
from cleave.data._sources import Data, _is_table


def is_frame(rows: object) -> bool:
    """False for other rows. Raises if it is neither."""
    is_one_row = isinstance(rows, Mapping) and any(
        isinstance(each, str | bytes) or not hasattr(each, "__len__") for each in rows.values()
    )
    if not is_one_row and _is_table(rows):
        return True
    if is_one_row or isinstance(rows, str | bytes) or not isinstance(rows, Iterable):
        given = "one row; put it in a list" if is_one_row else type(rows).__name__
        raise ArgumentError(f"predict_rows: expected a list of dicts or a frame, got {given}")
    return False


def source_of(
    frame: Data, shared: Mapping[str, Any], of_version_1: Collection[str]
) -> _core.Source:
    from cleave.data import _tables  # pyarrow takes a while to load

    return _tables.table_source(frame, of_version_1, shared)


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        return list(value)
    if isinstance(value, numbers.Integral):
        return int(value)
    # A float32 stands for its shortest digits, and any other value for what it spells.
    return float(str(value)) if isinstance(value, numbers.Real) else str(value)


def as_json(column: str, value: object) -> str:
    """A cell with structs or maps in it means what it does in JSON lines."""
    return json.dumps({column: value}, default=_plain)
