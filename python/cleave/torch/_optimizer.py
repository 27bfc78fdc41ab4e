"""Averages a model's gradients over the workers while the backward pass still runs."""

import contextlib
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from cleave._core import Error
from cleave.kvstore import Handle
from cleave.torch._backward import Pass, in_hook
from cleave.torch._collectives import allreduce_in_place
from cleave.torch._job import tables
from cleave.torch._tables import Tables, is_anchor

# Each job's optimizers so far, whose parameters may have the same names.
_counts: weakref.WeakKeyDictionary[Tables, int] = weakref.WeakKeyDictionary()


class _Reducer:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        names: dict[torch.Tensor, str],
        passes: int,
        op: str,
        sparse_as_dense: bool,
    ) -> None:
        self._optimizer = weakref.proxy(optimizer)
        self._tables = tables()
        self._tables.shares_dense = True
        self._number = _counts[self._tables] = _counts.get(self._tables, 0) + 1
        self._suffix = f" of optimizer {self._number}" if self._number > 1 else ""
        self._given_names = names
        self._passes_per_step = passes
        self._op = op
        self._sparse_as_dense = sparse_as_dense
        self._names: dict[torch.Tensor, str] = {}
        self._under_way: dict[torch.Tensor, Handle] = {}
        self._outdated: set[torch.Tensor] = set()  # changed since they were sent
        self._pass: weakref.ref[Pass] | None = None
        self._passes = 0
        self._reduced = False
        self._holds_sums = False
        self._pushes_at_step = self._tables.pushes
        self._watch_new_parameters()

    def _watch_new_parameters(self) -> None:
        """Groups can be added, and parameters thawed, in mid-run."""
        own = weakref.ref(self)  # so that an optimizer that was dropped sends nothing

        def before_gradient(_: torch.Tensor) -> None:
            if reducer := own():
                with in_hook:
                    reducer._share_out_sums()

        def on_gradient(parameter: torch.Tensor) -> None:
            if reducer := own():
                with in_hook:
                    reducer._on_gradient(parameter)

        given = [each for group in self._optimizer.param_groups for each in group["params"]]
        # A table's anchor has nothing to send, and is watched only if nothing else marks a pass.
        for parameter in [each for each in given if not is_anchor(each)] or given:
            if parameter in self._names or not parameter.requires_grad:
                continue
            name = self._given_names.get(parameter, f"parameter {len(self._names)}")
            self._names[parameter] = name + self._suffix
            parameter.register_post_accumulate_grad_hook(on_gradient)
            if self._op == "sum":
                parameter.register_hook(before_gradient)

    def _share_out_sums(self) -> None:
        """A sum that is added to will be summed again, and must then count once."""
        if self._holds_sums:
            self._holds_sums = self._reduced = False
            for parameter in self._names:
                if parameter.grad is not None:
                    parameter.grad /= self._tables.store.num_workers

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        running = self._tables.join_pass()
        is_last = self._passes + 1 >= self._passes_per_step
        if self._pass is None or self._pass() is not running:
            self._pass = weakref.ref(running)
            self._outdated.update(self._under_way)  # by a pass that raised
            running.holds_tables |= not is_last
            running.at_end(self._number, self._end_pass)
        if parameter in self._under_way:
            self._outdated.add(parameter)
        elif is_last:
            self._send(parameter)

    def _send(self, parameter: torch.Tensor) -> None:
        name = self._names[parameter]
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        elif parameter.grad.is_sparse and self._sparse_as_dense:
            parameter.grad = parameter.grad.to_dense()
        elif parameter.grad.is_sparse:
            raise Error(
                f"'{name}' has a sparse gradient: use cleave.torch.Embedding, or sparse_as_dense"
            )
        self._under_way[parameter] = allreduce_in_place(parameter.grad, name, self._op)

    def _end_pass(self) -> None:
        self._passes += 1
        if self._passes >= self._passes_per_step:
            self._reduce()

    def _reduce(self) -> None:
        self._watch_new_parameters()
        self._share_out_sums()
        flags = [[each.grad is not None, each in self._outdated] for each in self._names]
        for parameter in self._names:
            if parameter not in self._under_way:
                self._send(parameter)
        name = "the use of the parameters" + self._suffix
        counts = self._tables.store.allreduce(
            torch.tensor(flags, dtype=torch.int64, device="cpu"), name
        )
        for parameter, (_, outdated) in zip(self._names, counts, strict=True):
            if outdated:  # a result is written only by a wait, so this is still the own gradient
                self._send(parameter)
        handles, self._under_way, self._outdated = self._under_way, {}, set()
        for parameter, (users, _) in zip(self._names, counts, strict=True):
            handles[parameter].wait()
            if users == 0:  # as in one process, where the optimizer would leave it alone
                parameter.grad = None
        self._passes, self._reduced, self._holds_sums = 0, True, self._op == "sum"

    def synchronize(self) -> None:
        """Makes up for backward passes that this worker has left out."""
        if self._passes == 0 and self._reduced and not self._under_way:
            return
        self._outdated.update(self._under_way)
        if self._passes > 0 or self._tables.pushes == self._pushes_at_step:
            self._tables.push()
        self._reduce()

    def before_step(self, optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not any(callable(each) for each in (*args[1:], *kwargs.values())):  # a closure
            self.synchronize()

    def after_step(self, *_: object) -> None:
        self._reduced = False
        self._pushes_at_step = self._tables.pushes


def DistributedOptimizer(
    optimizer: torch.optim.Optimizer,
    named_parameters: Iterable[tuple[str, torch.Tensor]] | None = None,
    *,
    backward_passes_per_step: int = 1,
    op: str = "mean",
    sparse_as_dense: bool = False,
) -> torch.optim.Optimizer:
    """Returns the optimizer, whose gradients are now the `mean` or `sum` over the workers.

    Each gradient is sent as soon as it is ready, and all have their result when `backward` returns.
    So Horovod's `synchronize()` and `skip_synchronize()` exist, but are not needed for clipping.
    """
    if not isinstance(backward_passes_per_step, int) or backward_passes_per_step < 1:
        raise Error(f"backward_passes_per_step must be 1 or more, not {backward_passes_per_step!r}")
    if op not in ("mean", "sum"):
        raise Error(f"op must be 'sum' or 'mean', not {op!r}")
    if hasattr(optimizer, "synchronize"):
        raise Error("this optimizer is distributed already")
    names = {each: name for name, each in named_parameters or ()}
    if len(set(names.values())) < len(names):
        raise Error("named_parameters gives two parameters the same name")
    reducer = _Reducer(optimizer, names, backward_passes_per_step, op, sparse_as_dense)
    optimizer.register_step_pre_hook(reducer.before_step)
    optimizer.register_step_post_hook(reducer.after_step)
    optimizer.synchronize = reducer.synchronize
    optimizer.skip_synchronize = contextlib.nullcontext
    return optimizer
