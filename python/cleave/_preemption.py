"""Turns a signal into an orderly stop, for trainers that have a checkpoint_dir.

The signal raises SystemExit, or KeyboardInterrupt, as soon as no step is half done. Ending by that
exception then saves, as ending by any other does.
"""

import contextlib
import os
import signal
import threading
import time
import weakref
from collections.abc import Container, Iterator
from types import FrameType
from typing import Any

from cleave import _core

_USUAL: dict[signal.Signals, Any] = {
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGHUP: signal.SIG_DFL,
    signal.SIGINT: signal.default_int_handler,
}
# Schedulers signal every process and launchers relay that, so one request can arrive several times.
# A Ctrl-C that comes later than this is the user's second.
REPEAT_SECONDS = 1
# For so long after the last save, a repeat still leaves the process to exit by itself.
_EXIT_SECONDS = 10
_OWN_CODE = ("cleave.", "contextlib")


class _Interruption(BaseException):
    """Breaks out of a reader or a callback, without failing the step that is under way."""


class _Signals:
    def __init__(self) -> None:
        self.guards: weakref.WeakSet[Guard] = weakref.WeakSet()
        self.calls = 0  # of guarded trainers, under way on the main thread
        self.pending: int | None = None  # to raise when those have returned
        self.interrupted_at = -float("inf")
        self.ignores_until: float | None = None  # set by the first SIGTERM or SIGHUP

    def install(self) -> None:
        self.interrupted_at = -float("inf")
        self.ignores_until = None
        for number, usual in _USUAL.items():
            if signal.getsignal(number) == usual:
                signal.signal(number, self.handle)

    def restore(self, ignore: Container[int] = ()) -> None:
        for number, usual in _USUAL.items():
            if signal.getsignal(number) == self.handle:
                signal.signal(number, signal.SIG_IGN if number in ignore else usual)

    def handle(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if number == signal.SIGINT:
            if now < self.interrupted_at + REPEAT_SECONDS:
                return
            self.interrupted_at = now
            if self.pending is not None:
                raise KeyboardInterrupt
        elif self.ignores_until is not None and now < self.ignores_until:
            return
        elif not self.guards:
            self.restore()
            signal.raise_signal(number)
        else:
            self.ignores_until = float("inf")
        for guard in list(self.guards):
            guard.preempt()
        if not self.calls:
            raise _exception_for(number)
        self.pending = self.pending or number
        if frame is not None and not frame.f_globals.get("__name__", "").startswith(_OWN_CODE):
            raise _Interruption


_signals = _Signals()


def _exception_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class Guard:
    """Handles the signals that the script does not, from now until it is released."""

    def __init__(self, trainer: _core.Trainer) -> None:
        self._trainer = trainer
        self._calls = 0
        _signals.guards.add(self)
        if _on_main_thread():
            _signals.install()

    def preempt(self) -> None:
        if self._calls:
            self._trainer.preempt(True)

    def before_abort(self) -> None:
        """A job that can go on without this trainer then does, and does not fail."""
        if _signals.ignores_until is not None:
            self._trainer.preempt(True)

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        """Around each use of the trainer that must not be broken off."""
        on_main = _on_main_thread()
        _signals.calls += on_main
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            if not self._calls:
                self._trainer.preempt(False)
            number = _signals.pending if on_main and _signals.calls == 1 else None
            if number is not None:
                _signals.pending = None
            _signals.calls -= on_main
            if number is not None:  # in the place of any error, which is of its making
                raise _exception_for(number) from None

    def release(self) -> None:
        _signals.guards.discard(self)
        if _signals.guards:
            return
        if _signals.ignores_until is not None:
            _signals.ignores_until = time.monotonic() + _EXIT_SECONDS
        elif _on_main_thread():
            _signals.restore()


def protect_last_save() -> None:
    """At exit. Python drops its handlers before the trainers that are still open can save."""
    if _signals.guards or _signals.ignores_until is not None:
        _signals.restore(ignore=(signal.SIGTERM, signal.SIGHUP))


def _forget_in_child() -> None:
    _signals.restore()
    _signals.guards.clear()
    _signals.pending = None


os.register_at_fork(after_in_child=_forget_in_child)
