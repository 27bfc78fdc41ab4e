"""From the arrays of any library to NumPy's, and the checks on them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cleave import _core
from cleave._core import Error

Array = NDArray[Any]
_Take = Callable[[Any], object]


class FromBfloat16(np.ndarray[Any, np.dtype[np.float32]]):
    """Stands in for an array of a type that NumPy lacks."""


def is_array(value: object) -> bool:
    return hasattr(value, "__dlpack__")


def describe(dtype: object, shape: Sequence[int]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def view(value: Any, what: str) -> Array:
    """Shares the memory of a DLPack array on the host, and copies anything else."""
    if isinstance(value, np.ndarray):
        return value
    return _taken(value, what, _core.to_numpy, _core.copy_to_host)


def _taken(value: object, what: str, from_host: _Take, from_gpu: _Take) -> Array:
    try:
        return np.asarray((from_host if _core.gpu_of(value) is None else from_gpu)(value))
    except Error as error:
        raise Error(f"{what}: {error}") from None
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"{what} must be an array of numbers in host or GPU memory: {error}") from None


def numbers(value: object, what: str) -> Array:
    array = view(value, what)
    if array.dtype.kind not in "biufc":
        raise Error(f"{what} must be an array of numbers, not of {array.dtype}")
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")


def floats(value: object, what: str) -> Array:
    """An array must be float32 already. Python's own numbers have no such type, and get it."""
    array = numbers(value, what)
    if array.dtype != np.float32 and (hasattr(value, "dtype") or array.dtype.kind == "c"):
        raise Error(f"{what} must be float32, not {array.dtype}")
    return array.astype(np.float32, copy=False)


def ids(value: object) -> Array:
    """As int64, of any shape. A uint64 counts by its bits."""
    array = view(value, "row_ids")
    if array.dtype.kind not in "iu" and array.size > 0:
        raise Error(f"row_ids must be integers, not {array.dtype}")
    return np.asarray(array, np.int64, order="C")


def deliver(result: Array, out: object) -> None:
    if _core.gpu_of(out) is not None:
        _core.write_back(result, out)


def placed(result: Array, gpu: int | None) -> Any:
    return result if gpu is None else _core.GpuArray(result, gpu)


def destination(out: object, dtype: np.dtype[Any], shape: Sequence[int], name: str) -> Array:
    """Where to write a result for `out`, before `deliver`."""
    if not is_array(out):
        raise Error(f"out for '{name}' must be an array, not a {type(out).__name__}")
    array = (
        out
        if isinstance(out, np.ndarray)
        else _taken(out, f"out for '{name}'", _core.share_memory, _core.stand_in)
    )
    if array.dtype != dtype or array.shape != tuple(shape):
        raise Error(
            f"out for '{name}' must be {describe(dtype, shape)}, "
            f"not {describe(array.dtype, array.shape)}"
        )
    if not array.flags.writeable:
        raise Error(f"out for '{name}' is read-only")
    return array
