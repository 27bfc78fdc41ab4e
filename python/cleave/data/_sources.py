"""From what a user passes as data to the sources of the compiled reader."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cleave import _core
from cleave._arguments import ArgumentError

# Paths, or a table: a pandas frame, an Arrow table, a 2-D array or a dict of columns.
Data = Any


def _file_source(path: str) -> _core.Source:
    source = _core.file_source(path)
    with Path(path).open("rb") as file:
        if file.read(4) != b"PAR1":
            return source
    from cleave.data import _tables  # pyarrow takes a while to load

    return _tables.parquet_source(path, source)


def _is_table(data: Data) -> bool:
    if isinstance(data, np.ndarray):
        return data.ndim == 2 or data.dtype.names is not None
    return isinstance(data, Mapping) or hasattr(data, "columns")


def sources_of(data: Data) -> list[_core.Source]:
    if _is_table(data):
        from cleave.data import _tables

        return [_tables.table_source(data)]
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
    return [_file_source(path) for path in files]
