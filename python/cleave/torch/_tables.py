"""The lookups and gradients of a process's tables, from one backward pass to the next."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from cleave._core import NotFinite
from cleave.kvstore import Handle, KVStore
from cleave.torch._backward import Pass, current_pass, in_hook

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
    awaits_backward: "weakref.WeakSet[object]" = field(default_factory=weakref.WeakSet)


class _Gradient(NamedTuple):
    table: str
    ids: torch.Tensor
    rows: torch.Tensor


class Tables:
    def __init__(self, store: KVStore) -> None:
        self.store = store
        self.all: list[Table] = []
        self.accumulating = False
        self.loss_scale: Callable[[], float] | None = None
        self.pushes = 0
        self.held: list[_Gradient] = []  # of earlier passes
        self._of_pass: weakref.WeakKeyDictionary[Pass, list[_Gradient]]
        self._of_pass = weakref.WeakKeyDictionary()

    def prefetch(self, table: Table, ids: torch.Tensor, inference: bool) -> None:
        prefetch = _Prefetch(ids.clone(), inference)
        if table.awaits_backward:
            self.store.check_ids(table.name, ids)
        else:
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
        for table in self.all:
            for prefetch in table.prefetches:
                prefetch.rows = None

    def join_pass(self) -> Pass:
        """The running backward pass, whose end is now a step of the tables."""
        with in_hook:
            running = current_pass()
            if running not in self._of_pass:
                self._of_pass[running] = []
                own = weakref.proxy(running)
                gradients = self._of_pass[running]
                running.at_end(0, lambda: self._end_pass(gradients, own.holds_tables))
            return running

    def add_gradient(self, table: Table, ids: torch.Tensor, rows: torch.Tensor) -> None:
        self._of_pass[self.join_pass()].append(_Gradient(table.name, ids, rows))

    def push(self) -> None:
        """One step of every table, which those without a gradient sit out."""
        gradients, self.held = self.held, []
        self.pushes += 1
        sync = self.store.type == "dist_sync" and self.store.num_workers > 1
        # The mean over the workers, as DDP takes it for the dense part.
        divisor = (self.store.num_workers if sync else 1) * (self.loss_scale or (lambda: 1))()
        pushed: set[str] = set()
        try:
            self._send(gradients, divisor)
            pushed = {each.table for each in gradients}
        except NotFinite:
            if self.loss_scale is None:  # which overflows by design
                raise
        finally:
            for table in filter(lambda each: each.trains, self.all):
                if sync and table.name not in pushed:
                    self.store.sit_out(table.name)
                for prefetch in table.prefetches:
                    prefetch.rows = self._pull(table, prefetch)

    def _pull(self, table: Table, what: _Prefetch) -> Handle:
        return self.store.pull_rows_async(table.name, what.ids, inference=what.inference)

    def _end_pass(self, gradients: list[_Gradient], holds: bool) -> None:
        if holds or self.accumulating:  # the caller may reuse these tensors meanwhile
            self.held += [_Gradient(name, i.clone(), rows.clone()) for name, i, rows in gradients]
        else:
            self.held += gradients
            self.push()

    def _send(self, gradients: list[_Gradient], divisor: float) -> None:
        ids: dict[str, list[torch.Tensor]] = {}
        rows: dict[str, list[torch.Tensor]] = {}
        for each in gradients:
            ids.setdefault(each.table, []).append(each.ids)
            rows.setdefault(each.table, []).append(
                each.rows / divisor if divisor != 1 else each.rows
            )
        if len(ids) == 1:  # which spares the checks that several keys need beforehand
            self.store.push(*ids, *rows.values(), row_ids=ids[gradients[0].table])
        else:
            self.store.push(list(ids), list(rows.values()), row_ids=list(ids.values()))
