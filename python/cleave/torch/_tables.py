"""The lookups and gradients of a process's tables, from one backward pass to the next."""

import weakref
from dataclasses import dataclass, field

import torch

from cleave.kvstore import Handle, KVStore
from cleave.torch._backward import at_end_of_backward, current_pass

_MOST_PREFETCHED = 4


@dataclass
class _Prefetch:
    ids: torch.Tensor
    inference: bool
    rows: Handle | None = None  # not asked for while a push is expected


@dataclass
class Table:
    name: str
    trains: bool
    prefetches: list[_Prefetch] = field(default_factory=list)
    # The ids and the gradient of each lookup, and the backward pass that gave them.
    gradients: list[tuple[torch.Tensor, torch.Tensor, int | None]] = field(default_factory=list)
    awaits_backward: "weakref.WeakSet[object]" = field(default_factory=weakref.WeakSet)


class Tables:
    def __init__(self, store: KVStore) -> None:
        self.store = store
        self.accumulating = False
        self.count = 0
        self._tables: list[Table] = []

    def add(self, name: str, trains: bool) -> Table:
        self._tables.append(Table(name, trains))
        self.count += 1
        return self._tables[-1]

    def prefetch(self, table: Table, ids: torch.Tensor, inference: bool) -> None:
        prefetch = _Prefetch(ids.clone(), inference)
        if not table.awaits_backward:
            prefetch.rows = self._pull(table, prefetch)
        table.prefetches = [*table.prefetches[1 - _MOST_PREFETCHED :], prefetch]

    def read(self, table: Table, ids: torch.Tensor, inference: bool) -> torch.Tensor:
        wanted = _Prefetch(ids, inference)
        for place, prefetch in enumerate(table.prefetches):
            if prefetch.inference == inference and torch.equal(prefetch.ids, ids):
                wanted = table.prefetches.pop(place)
                break
        return torch.from_numpy((wanted.rows or self._pull(table, wanted)).wait())

    def forget_rows(self) -> None:
        """For when the tables have changed other than by a backward pass."""
        for table in self._tables:
            for prefetch in table.prefetches:
                prefetch.rows = None

    def add_gradient(self, table: Table, ids: torch.Tensor, gradient: torch.Tensor) -> None:
        table.gradients.append((ids, gradient, current_pass()))
        at_end_of_backward(self._end_pass)

    def _pull(self, table: Table, what: _Prefetch) -> Handle:
        return self.store.pull_rows_async(table.name, what.ids, inference=what.inference)

    def _end_pass(self) -> None:
        own = current_pass()
        if not any(at == own for table in self._tables for _, _, at in table.gradients):
            return
        # A gradient of any other pass is from one that raised before its end.
        for table in self._tables:
            table.gradients = [(i, g, None) for i, g, at in table.gradients if at in (own, None)]
        if not self.accumulating:
            self.push()

    def push(self) -> None:
        used = {table.name: table.gradients for table in self._tables if table.gradients}
        for table in self._tables:
            table.gradients = []
        sync = self.store.type == "dist_sync" and self.store.num_workers > 1
        # The mean over the workers, as DDP takes it for the dense part.
        values = [
            [g / self.store.num_workers if sync else g for _, g, _ in parts]
            for parts in used.values()
        ]
        ids = [[i for i, _, _ in parts] for parts in used.values()]
        if len(used) == 1:
            self.store.push(next(iter(used)), values[0], row_ids=ids[0])
        else:
            self.store.push(list(used), values, row_ids=ids)
        for table in self._tables:
            if table.trains and table.name not in used and sync:
                self.store.sit_out(table.name)
            if table.trains:
                for prefetch in table.prefetches:
                    prefetch.rows = self._pull(table, prefetch)
