"""Predicts from a checkpoint, with no trainer."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from cleave import _core
from cleave._core import Error, Program, Variable
from cleave.cluster import Path
from cleave.data import Dataset
from cleave.executor import Feed
from cleave.values import Ragged


class Predictor:
    """Serves a checkpoint from memory. Threads can predict at the same time.

    It loads what the `fetch` values of the forward pass need. `threads` share a large batch; None
    is all cores. With a `spill` folder, the rows beyond `memory_limit` bytes stay on its disk.
    """

    def __init__(
        self,
        checkpoint: Path,
        fetch: Iterable[str | Variable] | str | Variable,
        threads: int | None = 1,
        *,
        memory_limit: int | None = None,
        spill: Path | None = None,
    ) -> None:
        self._core = _core.Predictor(checkpoint, fetch, threads, memory_limit, spill)
        self._checkpoint = checkpoint

    @property
    def step(self) -> int:
        """The steps that had been applied."""
        return self._core.step

    def predict(self, feed: Feed | Dataset) -> dict[str, Any]:
        """Of a batch or a dataset. Needs only the inputs that it uses."""
        if isinstance(feed, Dataset):
            return predict_all(self._core.predict, feed, _core.Checkpoint(self._checkpoint).program)
        return self._core.predict(feed)


def predict_all(
    predict: Callable[[Feed], dict[str, Any]], data: Dataset, program: Program
) -> dict[str, Any]:
    """The results of all batches, joined in their order, with any kept columns under "keep"."""
    if data.is_stream:
        raise Error("predict: a stream has no end; loop over its batches instead")
    if data.is_shuffled:
        raise Error("predict: this dataset is shuffled, so its predictions would match no lines")
    results, kept = [], []
    for feed in data.batches(program=program):
        kept.append(feed.pop("keep", []))
        results.append(predict(feed))
    if not results:
        raise Error("predict: the dataset has no samples")
    joined = {name: _joined(program[name], [each[name] for each in results]) for name in results[0]}
    if kept[0]:
        joined["keep"] = [
            [cell for part in column for cell in part] for column in zip(*kept, strict=True)
        ]
    return joined


def _joined(variable: Variable, parts: list[Any]) -> Any:
    import numpy as np

    if variable.shape[:1] != (None,):
        raise Error(
            f"predict: {variable.name!r} has no value for each sample; evaluate reports metrics"
        )
    if not isinstance(parts[0], Ragged):
        return np.concatenate(parts)
    lengths = np.concatenate([[0], *(np.diff(part.offsets) for part in parts)])
    return Ragged(np.concatenate([part.values for part in parts]), lengths.cumsum())
