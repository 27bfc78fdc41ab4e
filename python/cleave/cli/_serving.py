"""Makes this process a pserver, for `cleave pserver` and for an engine's task."""

import signal
from typing import Any

import cleave
from cleave.cli._failure import failing_as


def serve_until_stopped(*, index: int, rendezvous: str | None, **options: Any) -> None:
    """`cleave.serve`, which SIGTERM interrupts as Ctrl-C does."""
    with failing_as(f"pserver {index}" if rendezvous else None):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            cleave.serve(index=index, rendezvous=rendezvous, **options)
        finally:
            # One that comes as the job ends would interrupt the report of why it ended.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
