"""Tells the tables what a GradScaler does. It has no hooks, so three of its methods are wrapped."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Protocol

import torch

from cleave.torch._backward import current_pass, in_hook

_OVERFLOWED = SimpleNamespace()  # an optimizer, as far as a scaler looks


class Watcher(Protocol):
    def on_scaled_pass(self, scaler: torch.amp.GradScaler) -> None: ...
    def before_scaled_step(self, scaler: torch.amp.GradScaler, optimizer: Any) -> None: ...
    def finish_step(self) -> None: ...


_watchers: "weakref.WeakSet[Watcher]" = weakref.WeakSet()


def watch(watcher: Watcher) -> None:
    _watchers.add(watcher)
    for kind in (torch.amp.GradScaler, *torch.amp.GradScaler.__subclasses__()):
        for name, wrap in (("scale", _scale), ("step", _step), ("update", _update)):
            method = vars(kind).get(name)
            if method is not None and not hasattr(method, "tells_tables"):
                wrapper: Any = functools.wraps(method)(wrap(method))
                wrapper.tells_tables = True
                setattr(kind, name, wrapper)


def unwatch(watcher: Watcher) -> None:
    _watchers.discard(watcher)


def _scale(method: Callable[..., Any]) -> Callable[..., Any]:
    def scale(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        def on_gradient(_: torch.Tensor) -> None:
            with in_hook:
                current_pass().scalers.add(scaler)
                for watcher in _watchers:
                    watcher.on_scaled_pass(scaler)

        def marked(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                each = map(marked, value)
                return type(value)(each) if isinstance(value, list | tuple) else each
            if value.requires_grad:
                value.register_hook(on_gradient)
            return value

        scaled = method(scaler, outputs)
        return marked(scaled) if _watchers and scaler.is_enabled() else scaled

    return scale


def _step(method: Callable[..., Any]) -> Callable[..., Any]:
    def step(scaler: torch.amp.GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        for watcher in _watchers:
            watcher.before_scaled_step(scaler, optimizer)
        return method(scaler, optimizer, *args, **kwargs)

    return step


def _update(method: Callable[..., Any]) -> Callable[..., Any]:
    def update(scaler: torch.amp.GradScaler, *args: Any, **kwargs: Any) -> Any:
        for watcher in _watchers:
            watcher.finish_step()
        return method(scaler, *args, **kwargs)

    return update


def overflow_flags(scaler: torch.amp.GradScaler, optimizer: Any) -> list[torch.Tensor]:
    """The scaler skips the optimizer's step if one of these is not 0, and then lowers its scale."""
    if not scaler._found_inf_per_device(optimizer):
        scaler.unscale_(optimizer)
    return list(scaler._found_inf_per_device(optimizer).values())


def report_overflow(scaler: torch.amp.GradScaler) -> None:
    """Makes the scaler's next `update` lower the scale."""
    parameter = torch.zeros(1, dtype=torch.float32, device="cpu")
    parameter.grad = parameter + torch.inf
    _OVERFLOWED.param_groups = [{"params": [parameter]}]
    with contextlib.suppress(AssertionError):  # it has scaled nothing itself, and cannot update
        overflow_flags(scaler, _OVERFLOWED)
