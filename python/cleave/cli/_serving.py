"""Makes this process a pserver, for `cleave pserver` and for an engine's task."""

import contextlib
import signal
from collections.abc import Iterator
from typing import Any

import cleave
from cleave.cli._failure import failing_as

_STOPPING = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


@contextlib.contextmanager
def interrupted_once() -> Iterator[None]:
    """SIGTERM and SIGHUP interrupt the block as Ctrl-C does. Later signals are ignored."""

    def ignore_the_rest() -> None:
        # They would interrupt the last save, or the report of why the job ended.
        for number in _STOPPING:
            signal.signal(number, signal.SIG_IGN)

    def interrupt(*_: object) -> None:
        ignore_the_rest()
        raise KeyboardInterrupt

    for number in _STOPPING:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, interrupt)
    try:
        yield
    finally:
        ignore_the_rest()


def serve_until_stopped(*, index: int, rendezvous: str | None, **options: Any) -> None:
    with failing_as(f"pserver {index}" if rendezvous else None), interrupted_once():
        cleave.serve(index=index, rendezvous=rendezvous, **options)
