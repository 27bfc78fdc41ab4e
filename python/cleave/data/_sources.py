"""From what a user passes as data to the sources of the compiled reader."""

import contextlib
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from cleave import _core
from cleave._arguments import ArgumentError

# Paths, or a table: a frame of pandas or polars, an Arrow table, a 2-D array or a dict of columns.
Data = Any


def _decoded(source: _core.Source, of_version_1: Collection[str]) -> _core.Source:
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


def _paths_in(data: Data) -> list[Any]:
    return (
        list(data) if isinstance(data, Iterable) and not isinstance(data, str | bytes) else [data]
    )


@contextlib.contextmanager
def _naming_files() -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        name = error.object.decode(errors="backslashreplace")
        raise _core.Error(f"the name of {name} is not UTF-8; rename it") from None


def _as_text(paths: list[Any]) -> list[str]:
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(
                f"expected paths, a frame, an Arrow table or arrays, got {type(path).__name__}"
            )
    with _naming_files():
        return [os.fsencode(path).decode() for path in paths]


def is_topic(path: object) -> bool:
    return isinstance(path, str) and path.startswith("kafka://")


def stream_of(
    data: Data, options: Mapping[str, object], of_version_1: Collection[str] = ()
) -> _core.Stream | None:
    """None unless the data is a topic, or the options say to follow it."""
    listed = data if isinstance(data, list | tuple) else [data]
    if not options.get("follow") and not any(map(is_topic, listed)):
        return None
    if _is_table(data):
        raise ArgumentError("follow is for a folder, a file or a glob, and a table does not grow")
    paths = [os.path.expanduser(path) for path in _as_text(_paths_in(data))]  # noqa: PTH111
    return _core.Stream(paths, lambda source: _decoded(source, of_version_1))


def sources_to_infer_from(
    data: Data,
    options: Mapping[str, object],
    of_version_1: Collection[str] = (),
) -> list[_core.Source]:
    stream = stream_of(data, options, of_version_1)
    if stream is None:
        return sources_of(data, of_version_1)
    return stream.first_events(_core.Stream.EVENTS_FOR_ROLES)


def sources_of(data: Data, of_version_1: Collection[str] = ()) -> list[_core.Source]:
    """`of_version_1` names the columns that a schema of that version has given their ids."""
    if _is_table(data):
        from cleave.data import _tables

        return [_tables.table_source(data, of_version_1)]
    with _naming_files():
        files = _core.find_files(_as_text(_paths_in(data)))
    return [_decoded(_core.file_source(path), of_version_1) for path in files]
