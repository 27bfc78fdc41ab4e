"""Predicts from a checkpoint, with no trainer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from cleave import _core
from cleave._arguments import ArgumentError
from cleave._core import Error, Program, Variable
from cleave.cluster import Cluster, Path, or_default
from cleave.data import Dataset, Schema, _rows
from cleave.data._sources import Data
from cleave.executor import Feed
from cleave.values import Ragged


class Predictor:
    """Serves a checkpoint from memory. Threads can predict at the same time.

    It loads what the `fetch` values of the forward pass need. `threads` share a large batch; None
    is all cores. With a `spill` folder, the rows beyond `memory_limit` bytes stay on its disk.
    With a `cluster`, its pservers hold the tables. `int8` holds their numbers in 8 bits.
    The folder of `cleave train --out` brings the `schema` that `predict_rows` needs.
    """

    def __init__(
        self,
        checkpoint: Path,
        fetch: Iterable[str | Variable] | str | Variable,
        threads: int | None = 1,
        *,
        memory_limit: int | None = None,
        spill: Path | None = None,
        int8: bool = False,
        cluster: Cluster | None = None,
        schema: Schema | None = None,
    ) -> None:
        if not isinstance(schema, Schema | None):
            raise ArgumentError(f"schema: expected a cleave.Schema, got {type(schema).__name__}")
        pservers = None if cluster is None else or_default(cluster).compiled()
        memory = _core.PredictorMemory(memory_limit, spill, int8, pservers)
        compiled = None if schema is None else schema._compiled
        self._core = _core.Predictor(checkpoint, fetch, threads, memory, compiled)

    @property
    def step(self) -> int:
        """The steps that had been applied."""
        return self._core.step

    def predict(self, feed: Feed | Dataset) -> dict[str, Any]:
        """Of a batch or a dataset. Needs only the inputs that it uses."""
        if isinstance(feed, Dataset):
            program = _core.Checkpoint(self._core.checkpoint).program
            return predict_all(self._core.predict, feed, program)
        return self._core.predict(feed)

    def predict_rows(
        self, rows: Iterable[Mapping[str, Any]] | Data, shared: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Of raw rows, which are read as in training: a list of dicts, or a frame.

        A row that lacks a column has it from `shared`, which suits one user with many items.
        """
        if not isinstance(rows, list):
            if _rows.is_frame(rows):
                table = _rows.source_of(rows, shared or {}, self._schema._of_version_1)
                return self._core.predict_table(table)
            rows = list(rows)
        return self._core.predict_rows(rows, shared)

    def refresh(self) -> int:
        """Moves to the newest save, and returns its step. If that fails, the old save stays."""
        return self._core.refresh()

    @functools.cached_property
    def _schema(self) -> Schema:
        return Schema(self._core.schema())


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
