"""The lookups and gradients of a process's tables, from one backward pass to the next."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from cleave._core import Error
from cleave.kvstore import Handle, KVStore, _arrays
from cleave.torch import _scaling
from cleave.torch._backward import Pass, current_pass, in_hook
from cleave.torch._fetched import Fetched

_MOST_PREFETCHED = 4
_BYTES_PER_CALL = 64 << 20  # when all of a table's rows move


@dataclass
class _Prefetch:
    ids: torch.Tensor
    inference: bool
    rows: Handle | None = None  # not asked for while a push is expected


@dataclass(eq=False)
class Table:
    name: str
    size: int | None
    dim: int
    trains: bool
    sparse: bool
    anchor: torch.Tensor  # the parameter that stands for the rows
    prefetches: list[_Prefetch] = field(default_factory=list)
    awaits_backward: "weakref.WeakSet[object]" = field(default_factory=weakref.WeakSet)
    fetched: "weakref.ref[Fetched] | None" = None  # since the last change
    stamp: int | None = 0  # of the rows as they are; None until a state_dict needs one
    is_restored: bool = False  # the last change was a load or a write
    lacks_rows: bool = False  # a state_dict without them was loaded
    loaded: torch.Tensor | None = None  # rows of a state_dict, which are yet to be written

    def note_change(self, *, restores: bool) -> None:
        self.stamp, self.is_restored, self.fetched = None, restores, None
        if restores:
            self.lacks_rows, self.loaded = False, None
            for prefetch in self.prefetches:
                prefetch.rows = None

    def check_has_rows(self) -> None:
        if self.lacks_rows:
            raise Error(
                f"the state_dict that was loaded has no rows of '{self.name}', which is unbounded "
                "or very large: restore them with cleave.torch.load. To keep the present rows, "
                "load a dict of the other entries with strict=False"
            )

    def pieces(self) -> list[torch.Tensor]:
        """Every id of a bounded table."""
        count = max(_BYTES_PER_CALL // (4 * self.dim), 1)
        return list(torch.arange(self.size, device="cpu").split(count))


def make_anchor(device: torch.device | str | None, dtype: torch.dtype | None) -> torch.Tensor:
    # A subclass would cost the optimizer that holds it its fast path.
    anchor = torch.nn.Parameter(torch.zeros(1, device=device, dtype=dtype))
    anchor.stands_for_rows = True
    return anchor


def is_anchor(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "stands_for_rows")


def _anchors_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [p for group in optimizer.param_groups for p in group["params"] if is_anchor(p)]


class _Gradient(NamedTuple):
    table: Table
    ids: torch.Tensor
    rows: torch.Tensor


class Tables:
    def __init__(self, store: KVStore) -> None:
        self.store = store
        self.all: list[Table] = []
        self.accumulating = False
        self.copies_rows = True  # into a state_dict
        self.shares_dense = False  # a DistributedOptimizer keeps the workers in step
        self.pushes = 0
        # Whether rows change only by calls that pass through here.
        self.sees_all_changes = store.type == "dist_sync"
        self._held: list[_Gradient] = []  # of earlier passes
        self._due: list[_Gradient] | None = None  # of a step that awaits its scaler
        self._scaler: torch.amp.GradScaler | None = None  # of the step under way
        self._scaler_of_all: torch.amp.GradScaler | None = None
        self._has_scaled = False
        self._of_pass: weakref.WeakKeyDictionary[Pass, list[_Gradient]]
        self._of_pass = weakref.WeakKeyDictionary()
        self._hook = register_optimizer_step_pre_hook(self._spare_optimizer)

    def add(self, table: Table) -> None:
        self.all.append(table)
        _scaling.watch(self)

    def close(self) -> None:
        _scaling.unwatch(self)
        self._hook.remove()
        self.store.close()

    def repeats_start_up(self) -> bool:
        """A restarted worker does, until its first step. The others are past theirs."""
        return self.pushes == 0 and self.store._core.is_returning()

    def settled_store(self) -> KVStore:
        """The store, once it has the last step and the rows of `load_state_dict`."""
        self.finish_step()
        for table in self.all:
            if (rows := table.loaded) is not None:
                table.note_change(restores=True)
                for ids in table.pieces():
                    # A row that is right already keeps its age, or stays absent.
                    present = torch.from_numpy(self.store.pull_rows(table.name, ids))
                    changed = ids[(rows[ids] != present).any(1)]
                    self.store.write_rows(table.name, rows[changed], changed)
        return self.store

    def prefetch(self, table: Table, ids: torch.Tensor, inference: bool) -> None:
        prefetch = _Prefetch(ids.clone(), inference)
        if table.awaits_backward or self._due is not None:
            self.store.check_ids(table.name, ids)
        else:
            prefetch.rows = self._pull(table, prefetch)
        table.prefetches = [*table.prefetches[1 - _MOST_PREFETCHED :], prefetch]

    def read(
        self, table: Table, ids: torch.Tensor, inference: bool, node: Any = None
    ) -> torch.Tensor:
        """`node` is the lookup's place in the autograd graph, if it has one."""
        table.check_has_rows()
        self.settled_store()
        wanted = _Prefetch(ids, inference)
        for place, prefetch in enumerate(table.prefetches):
            if prefetch.inference == inference and torch.equal(prefetch.ids, ids):
                wanted = table.prefetches.pop(place)
                break
        if wanted.rows is None and node is not None and self.sees_all_changes and not inference:
            return self._read_with_others(table, ids, node)
        return torch.from_numpy((wanted.rows or self._pull(table, wanted)).wait())

    def _read_with_others(self, table: Table, ids: torch.Tensor, node: Any) -> torch.Tensor:
        fetched = None if table.fetched is None else table.fetched()
        if fetched is None:
            # Only the first lookup holds them, so passes with no backward do not gather the table.
            fetched = node.fetched = Fetched(table.dim, partial(self.store.pull_rows, table.name))
        table.fetched = None
        rows = fetched.look_up(_arrays.ids(ids))
        table.fetched = weakref.ref(fetched)
        return rows

    def read_all(self, table: Table) -> torch.Tensor:
        """Of a bounded table. One worker can call it alone."""
        table.check_has_rows()
        self.finish_step()
        if table.loaded is not None:
            return table.loaded.clone()
        rows = torch.empty(table.size, table.dim, dtype=torch.float32, device="cpu")
        for ids in table.pieces():
            self.store.pull_rows(table.name, ids, rows[ids[0] : ids[-1] + 1])
        return rows

    def write_all(self, table: Table, rows: torch.Tensor) -> None:
        """Writing takes all workers, but a script may load on one and broadcast. So it waits."""
        if self.repeats_start_up():
            return
        self.finish_step()
        table.loaded = rows.detach().to("cpu", torch.float32, copy=True)
        table.lacks_rows = False
        if self.store.num_workers == 1:
            self.settled_store()

    def join_pass(self) -> Pass:
        """The running backward pass, whose end is now a step of the tables."""
        with in_hook:
            running = current_pass()
            if running not in self._of_pass:
                self._drop_zeroed()
                gradients = self._of_pass[running] = []
                own = weakref.proxy(running)
                running.at_end(0, lambda: self._end_pass(gradients, own))
            return running

    def add_gradient(self, table: Table, ids: torch.Tensor, rows: torch.Tensor) -> None:
        self._of_pass[self.join_pass()].append(_Gradient(table, ids, rows))

    def scale_all_by(self, scaler: torch.amp.GradScaler) -> None:
        self._scaler_of_all = scaler if scaler.is_enabled() else None
        self._has_scaled |= scaler.is_enabled()

    def on_scaled_pass(self, scaler: torch.amp.GradScaler) -> None:
        self.finish_step()
        self._scaler, self._has_scaled = scaler, True

    def push(self) -> None:
        """One step of every table, which those without a gradient sit out."""
        self._drop_zeroed()
        self._push([])

    def before_scaled_step(
        self, scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer
    ) -> None:
        """The tables and the optimizer that holds them step together, or not at all."""
        if self._due is not None and scaler is self._scaler and _anchors_of(optimizer):
            self.finish_step(_scaling.overflow_flags(scaler, optimizer))

    def finish_step(self, flags: Sequence[torch.Tensor] = ()) -> None:
        """Applies a step that awaits its scaler, unless it or one of `flags` has overflowed."""
        if self._due is None:
            return
        scaler = self._scaler
        gradients, self._due, self._scaler = self._due, None, None
        finite = all(each.rows.isfinite().all() for each in gradients) and not any(flags)
        if overflowed := self._tell_overflow(not finite).wait().any():
            _scaling.report_overflow(scaler)
            for flag in flags:
                flag.fill_(1)
        self._apply([] if overflowed else gradients)

    def _tell_overflow(self, overflowed: bool) -> Handle:
        """Workers that average gradients must skip the same steps, and keep the same scale."""
        count = torch.tensor(int(overflowed), device="cpu")
        has_ddp = torch.distributed.is_available() and torch.distributed.is_initialized()
        if not (self.store.type == "dist_sync" or self.shares_dense or has_ddp):
            return Handle(lambda: count)
        handle = self.store.allreduce_async(count, "an overflow of the scaled gradients")
        self.store.flush()
        return handle

    def _spare_optimizer(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """It then spends no time on the anchors."""
        if not self._held:
            for anchor in _anchors_of(optimizer):
                anchor.grad = None

    def _drop_zeroed(self) -> None:
        self._held = [each for each in self._held if each.table.anchor.grad is not None]

    def _pull(self, table: Table, what: _Prefetch) -> Handle:
        return self.store.pull_rows_async(table.name, what.ids, inference=what.inference)

    def _end_pass(self, gradients: list[_Gradient], ended: Pass) -> None:
        self.finish_step()
        scalers = ended.scalers or ({self._scaler_of_all} - {None})
        if len(scalers) > 1 and gradients:
            raise Error("the tables cannot unscale a backward pass that two GradScalers scaled")
        scaler = next(iter(scalers), None) if self.all else None
        holds = ended.holds_tables or self.accumulating
        if scaler or holds:  # which also copies, since the caller may reuse these tensors meanwhile
            scale = scaler.get_scale() if scaler else 1
            gradients = [_Gradient(t, ids.clone(), rows / scale) for t, ids, rows in gradients]
        if scaler:
            self.on_scaled_pass(scaler)
        elif not self._held:
            self._scaler = None
        if holds:
            self._held += gradients
        else:
            self._push(gradients)

    def _push(self, last: list[_Gradient]) -> None:
        self.settled_store()
        gradients, self._held = self._held + last, []
        self.pushes += 1
        for table in self.all:
            if table.sparse:  # the optimizers for such tables refuse a dense gradient
                table.anchor.grad = None
        if self._scaler is not None:
            self._due = gradients
            return
        if self._has_scaled:
            self._tell_overflow(False)  # the others' step may be a scaled one
        self._apply(gradients)

    def _apply(self, gradients: list[_Gradient]) -> None:
        workers = self.store.num_workers
        sync = self.store.type == "dist_sync" and workers > 1
        pushed: set[Table] = set()
        try:
            self._send(gradients, workers if sync else 1)  # the mean, as DDP takes for the rest
            pushed = {each.table for each in gradients}
        finally:
            for table in filter(lambda each: each.trains, self.all):
                if sync and table not in pushed:
                    self.store.sit_out(table.name)
                if sync or table in pushed:
                    table.note_change(restores=False)
                for prefetch in table.prefetches:
                    prefetch.rows = self._pull(table, prefetch)

    def _send(self, gradients: list[_Gradient], divisor: float) -> None:
        ids: dict[str, list[torch.Tensor]] = {}
        rows: dict[str, list[torch.Tensor]] = {}
        for each in gradients:
            ids.setdefault(each.table.name, []).append(each.ids)
            rows.setdefault(each.table.name, []).append(
                each.rows / divisor if divisor != 1 else each.rows
            )
        if len(ids) == 1:  # which spares the checks that several keys need beforehand
            self.store.push(*ids, *rows.values(), row_ids=ids[gradients[0].table.name])
        else:
            self.store.push(list(ids), list(rows.values()), row_ids=list(ids.values()))
