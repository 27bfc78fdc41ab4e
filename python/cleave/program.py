"""Declares the variables that a program starts from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cleave import _core
from cleave._core import Initializer, Variable

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike


def _name_of(dtype: DTypeLike) -> str:
    if isinstance(dtype, str) and dtype in ("float32", "int64"):
        return dtype
    import numpy as np

    try:
        return np.dtype(dtype).name
    except (TypeError, ValueError):
        return repr(dtype)


def input(name: str, shape: Sequence[int | None], dtype: DTypeLike = "float32") -> Variable:
    """A value that every feed supplies, of float32 or int64.

    A first length of None is the batch. `[None, None]` is a list per sample, fed as a `Ragged`.
    """
    return _core.input(name, shape, _name_of(dtype))


def parameter(
    name: str,
    shape: Sequence[int],
    init: Initializer | ArrayLike | None = None,
    *,
    trainable: bool = True,
    rate_multiplier: float = 1.0,
) -> Variable:
    """A dense float32 parameter.

    By default it starts as Xavier's uniform if it has two or more axes, and otherwise as zeros.
    `rate_multiplier` scales its optimizer's learning rate.
    """
    return _core.parameter(name, shape, init, trainable, rate_multiplier)


def table(
    name: str,
    dim: int,
    *,
    num_rows: int | None = None,
    init: Initializer | float | None = None,
    padding_id: int | None = None,
    trainable: bool = True,
    rate_multiplier: float = 1.0,
    admit_after: int = 1,
    expire_after: int | None = None,
    dtype: str = "float32",
    max_rows: int | None = None,
) -> Variable:
    """Rows of `dim` floats, keyed by any 64-bit id, that take memory from their first update.

    With `num_rows`, ids outside 0 to `num_rows - 1` are refused. Rows start normal with deviation
    0.01 by default. `padding_id` reads as zeros and is never updated.

    Three options bound a table's size. An id gets its row only at the `admit_after`-th step that
    holds it. A row that was last updated over `expire_after` steps ago is gone. At `max_rows`, the
    rows that were updated least often and longest ago make room for new ones.

    With `dtype` "bfloat16" or "float16", rows are stored in half the memory. Arithmetic and the
    optimizer's slots stay float32.
    """
    return _core.table(
        name,
        dim,
        num_rows,
        init,
        padding_id,
        trainable,
        rate_multiplier,
        admit_after,
        expire_after,
        dtype,
        max_rows,
    )
