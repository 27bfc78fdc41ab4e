"""Makes this process a pserver, for `cleave pserver` and for an engine's task."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

import cleave
from cleave._roll import tell_launcher
from cleave.cli._failure import failing_as

_STOPPING = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


@contextlib.contextmanager
def interrupted_once() -> Iterator[threading.Event]:
    """SIGTERM and SIGHUP interrupt the block as Ctrl-C does. Later signals are ignored.

    The event tells whether one has come.
    """
    interrupted = threading.Event()

    def ignore_the_rest() -> None:
        # They would interrupt the last save, or the report of why the job ended.
        for number in _STOPPING:
            signal.signal(number, signal.SIG_IGN)

    def interrupt(*_: object) -> None:
        ignore_the_rest()
        interrupted.set()
        raise KeyboardInterrupt

    for number in _STOPPING:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, interrupt)
    try:
        yield interrupted
    finally:
        ignore_the_rest()


def serve_until_stopped(*, index: int, rendezvous: str | None, **options: Any) -> bool:
    """True if it was drained, and False if the job has ended."""
    name = f"pserver {index}"
    with failing_as(name if rendezvous else None), interrupted_once() as interrupted:
        is_drained = cleave.serve(index=index, rendezvous=rendezvous, **options)
    if interrupted.is_set():  # it may not have been in the view yet
        tell_launcher("drained", name)
    return is_drained or interrupted.is_set()
