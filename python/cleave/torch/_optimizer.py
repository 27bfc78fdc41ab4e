"""Averages a model's gradients over the workers while the backward pass still runs."""

import contextlib
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from cleave._core import Error
from cleave.kvstore import Handle
from cleave.torch._backward import at_end_of_backward, current_pass
from cleave.torch._collectives import allreduce_in_place
from cleave.torch._job import store


class _Reducer:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        names: dict[torch.Tensor, str] | None,
        passes: int,
        op: str,
        sparse_as_dense: bool,
    ) -> None:
        self._optimizer = weakref.proxy(optimizer)
        self._given_names = names
        self._passes_per_step = passes
        self._op = op
        self._sparse_as_dense = sparse_as_dense
        self._names: dict[torch.Tensor, str] = {}
        self._under_way: dict[torch.Tensor, Handle] = {}
        self._pass: int | None = None
        self._passes = 0
        self._reduced = False
        self._watch_new_parameters()

    def _watch_new_parameters(self) -> None:
        """Groups can be added, and parameters thawed, in mid-run."""
        own = weakref.ref(self)  # so that an optimizer that was dropped sends nothing

        def on_gradient(parameter: torch.Tensor) -> None:
            if reducer := own():
                reducer._on_gradient(parameter)

        for group in self._optimizer.param_groups:
            for parameter in group["params"]:
                if parameter in self._names or not parameter.requires_grad:
                    continue
                unnamed = f"parameter {len(self._names)}"
                self._names[parameter] = (self._given_names or {}).get(parameter, unnamed)
                parameter.register_post_accumulate_grad_hook(on_gradient)

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        if self._pass != current_pass():
            self._pass = current_pass()
            at_end_of_backward(self._end_pass)
        if self._passes + 1 >= self._passes_per_step and parameter not in self._under_way:
            self._send(parameter)

    def _send(self, parameter: torch.Tensor) -> None:
        name = self._names[parameter]
        if self._reduced and self._op == "sum":
            raise Error(
                f"'{name}' has been summed since the last step, and would count twice: "
                "raise backward_passes_per_step"
            )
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
        used = torch.tensor([each.grad is not None for each in self._names], dtype=torch.int64)
        for parameter in self._names:
            if parameter not in self._under_way:
                self._send(parameter)
        first = next(iter(self._names.values()), "")[:100]
        users = store().allreduce(used, f"the use of the parameters from {first} on")
        handles, self._under_way = self._under_way, {}
        for parameter, count in zip(self._names, users, strict=True):
            handles[parameter].wait()
            if count == 0:  # as in one process, where the optimizer would leave it alone
                parameter.grad = None
        self._passes, self._reduced = 0, True

    def synchronize(self) -> None:
        if self._passes > 0 or not self._reduced:
            self._reduce()

    def before_step(self, optimizer: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        has_closure = any(callable(each) for each in (*args[1:], *kwargs.values()))
        if not has_closure:
            self.synchronize()
        self._reduced = False

    def after_step(self, *_: object) -> None:
        self._reduced = False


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
    names = None if named_parameters is None else {each: name for name, each in named_parameters}
    if names and len(set(names.values())) < len(names):
        raise Error("named_parameters gives two parameters the same name")
    store()
    reducer = _Reducer(optimizer, names, backward_passes_per_step, op, sparse_as_dense)
    optimizer.register_step_pre_hook(reducer.before_step)
    optimizer.register_step_post_hook(reducer.after_step)
    optimizer.synchronize = reducer.synchronize
    optimizer.skip_synchronize = contextlib.nullcontext
    return optimizer
