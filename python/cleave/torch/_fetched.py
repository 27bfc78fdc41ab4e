"""The rows that several lookups of one table share."""

from collections.abc import Callable

import torch

from cleave._core import IdIndex
from cleave.kvstore._arrays import Array


def _room(rows: int, dim: int) -> torch.Tensor:
    return torch.empty(rows, dim, dtype=torch.float32, device="cpu")


class Fetched:
    """Each distinct row that was looked up. It is of no use once `pull` has raised."""

    def __init__(self, dim: int, pull: Callable[[Array, torch.Tensor], object]) -> None:
        self._pull = pull
        self._index = IdIndex()
        self._rows = _room(0, dim)
        self._count = 0

    def look_up(self, ids: Array) -> torch.Tensor:
        new_ids, positions = self._index.add(ids.ravel())
        known, self._count = self._count, self._count + len(new_ids)
        if self._count > len(self._rows):
            rows = _room(self._count + known, self._rows.shape[1])
            rows[:known] = self._rows[:known]
            self._rows = rows
        if self._count > known:
            self._pull(new_ids, self._rows[known : self._count])
        return torch.embedding(self._rows, torch.from_numpy(positions.reshape(ids.shape)))
