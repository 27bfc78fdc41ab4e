"""ONNX's messages, encoded so that their large fields go to a file a piece at a time."""

import importlib.machinery
import importlib.util
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from cleave._core import tagged_varints

_VARINT, _LENGTH_FIRST = 0, 2  # wire types
_INTEGERS_AT_ONCE = 1 << 15


def _import_messages() -> ModuleType:
    """Only this module of the package `onnx`, since the rest takes longer than most exports."""
    package = importlib.util.find_spec("onnx")
    folders = package and package.submodule_search_locations
    spec = folders and importlib.machinery.PathFinder.find_spec("onnx.onnx_ml_pb2", folders)
    if not spec or not spec.loader:
        return importlib.import_module("onnx")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    import onnx as proto
else:
    proto = _import_messages()

__all__ = ["Encoded", "message", "proto"]


@dataclass(frozen=True)
class Encoded:
    """So many bytes, which are made when they are written."""

    size: int
    pieces: Callable[[], Iterable[bytes | memoryview]]


def _at_hand(data: bytes) -> Encoded:
    return Encoded(len(data), lambda: [data])


def _joined(parts: Sequence[Encoded]) -> Encoded:
    def pieces() -> Iterator[bytes | memoryview]:
        for part in parts:
            yield from part.pieces()

    return Encoded(sum(part.size for part in parts), pieces)


def _nested(number: int, value: Encoded) -> Encoded:
    head = tagged_varints(number << 3 | _LENGTH_FIRST, np.array([value.size]))
    return _joined([_at_hand(head), value])


def _integers(number: int, values: NDArray[np.int64] | range) -> Encoded:
    def pieces() -> Iterator[bytes]:
        for first in range(0, len(values), _INTEGERS_AT_ONCE):
            some = values[first : first + _INTEGERS_AT_ONCE]
            array = np.arange(some.start, some.stop, some.step) if isinstance(some, range) else some
            yield tagged_varints(number << 3 | _VARINT, array)

    return Encoded(sum(map(len, pieces())), pieces)


def message(kind: Any, /, **fields: Any) -> Encoded:
    """The bytes of `kind(**fields)`.

    A message or bytes may be given as `Encoded`, and many integers as an array or a range.
    """
    parts = []
    for number, name in sorted((kind.DESCRIPTOR.fields_by_name[x].number, x) for x in fields):
        match value := fields[name]:
            case Encoded():
                parts.append(_nested(number, value))
            case list([Encoded(), *_]):
                parts += [_nested(number, each) for each in value]
            case np.ndarray() | range():
                parts.append(_integers(number, value))
            case _:
                parts.append(_at_hand(kind(**{name: value}).SerializeToString()))
    return _joined(parts)
