"""The result of a call that has not been waited for."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cleave import _core
from cleave.kvstore._arrays import Array


class Handle:
    """A call that is under way. It takes effect whether or not anyone waits for it."""

    __slots__ = ("_finish", "_result")

    def __init__(self, finish: Callable[[], Any]) -> None:
        self._finish: Callable[[], Any] | None = finish
        self._result = None

    def wait(self) -> Any:
        """What the blocking form returns. `out` is written here, once, and at no other time."""
        if (finish := self._finish) is not None:
            self._result, self._finish = finish(), None
        return self._result


def joined(handles: Sequence[Handle]) -> Handle:
    return Handle(lambda: [handle.wait() for handle in handles])


def receive(call: _core.Handle, out: Array) -> Array:
    """Waits, and writes the result to an array of its type, of any layout."""
    if out.flags.c_contiguous:
        call.wait(out)
    else:
        out[...] = receive(call, np.empty(out.shape, out.dtype))
    return out
