"""Guards against two misuses of a plain loop over a dataset."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

from cleave import _core

_trainers = contextvars.ContextVar("trainers", default=1)


class GuessedFeed(dict[str, Any]):
    """A batch that was read with no program to give its inputs' types. Whatever is fed it first
    calls `check_for`, which raises if training would have read the batch otherwise."""

    def __init__(self, feed: dict[str, Any], as_read: dict[str, Any], reader: _core.Reader) -> None:
        super().__init__(feed)
        self._as_read, self._reader, self._gaps = as_read, reader, reader.gaps()

    def check_for(self, program: _core.ProgramView) -> None:
        unchanged = [name for name, value in self._as_read.items() if self.get(name) is value]
        self._reader.check_reading(self._gaps, unchanged, program)

    def __reduce__(self) -> tuple[type[dict[str, Any]], tuple[dict[str, Any]]]:
        return dict, (dict(self),)


@contextlib.contextmanager
def read_by(trainers: int) -> Iterator[None]:
    """Within this, each of so many trainers is reading the iterable that it was given."""
    token = _trainers.set(trainers)
    try:
        yield
    finally:
        _trainers.reset(token)


def refuse_repeats() -> None:
    """For a loop over all of a dataset's batches."""
    if (trainers := _trainers.get()) > 1:
        raise _core.Error(
            f"these batches come from a loop over a whole dataset, so each of the {trainers} "
            "trainers would get every sample. Pass dataset.map(function), which gives each its "
            "share; or, if each trainer has data of its own, loop over dataset.batches()"
        )
