"""From what a user passes as data to the sources of the compiled reader."""

import os
import sys
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from cleave import _core
from cleave._arguments import ArgumentError

# Paths, or a table: a frame of pandas or polars, an Arrow table, a 2-D array or a dict of columns.
Data = Any


def _file_source(path: str, of_version_1: Collection[str]) -> _core.Source:
    source = _core.file_source(path)
    if not (kind := source.table_format()):
        return source
    from cleave.data import _tables  # pyarrow takes a while to load

    return _tables.file_source(source, kind, of_version_1)


def _is_table(data: Data) -> bool:
    # Files need no NumPy, and without it there is no array.
    if "numpy" in sys.modules and isinstance(data, sys.modules["numpy"].ndarray):
        return data.ndim == 2 or data.dtype.names is not None
    kinds = ("__arrow_c_stream__", "collect_schema", "columns")
    is_series = getattr(data, "ndim", None) == 1  # of paths
    return isinstance(data, Mapping) or (
        not is_series and any(hasattr(data, each) for each in kinds)
    )


def sources_of(data: Data, of_version_1: Collection[str] = ()) -> list[_core.Source]:
    """`of_version_1` names the columns that a schema of that version has given their ids."""
    if _is_table(data):
        from cleave.data import _tables

        return [_tables.table_source(data, of_version_1)]
    several = isinstance(data, Iterable) and not isinstance(data, str | bytes)
    paths = list(data) if several else [data]
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(
                f"expected paths, a frame, an Arrow table or arrays, got {type(path).__name__}"
            )
    try:
        files = _core.find_files([os.fsencode(path).decode() for path in paths])
    except UnicodeDecodeError as error:
        name = error.object.decode(errors="backslashreplace")
        raise _core.Error(f"the name of {name} is not UTF-8; rename it") from None
    return [_file_source(path, of_version_1) for path in files]
