"""Hands the lines of Cleave's log to Python's `logging`."""

import atexit
import os
import sys
import threading
from typing import TYPE_CHECKING

from cleave import _core

if TYPE_CHECKING:
    import logging

# The process that reads the pipe, its thread, and the pipe's other end.
_relay: tuple[int, threading.Thread, int] | None = None


def set_logger(logger: "logging.Logger | None") -> None:
    """Sends what Cleave reports, such as a long wait or a lost trainer, to that logger.

    With None it goes to stderr, as it does at first. The old logger has had all its lines by the
    time this returns.
    """
    global _relay
    if logger is not None and not (hasattr(logger, "info") and hasattr(logger, "warning")):
        raise TypeError(f"set_logger takes a logging.Logger or None, not {logger!r}")
    _core.log_to(None)
    if _relay is not None:
        (process, thread, pipe), _relay = _relay, None
        if process == os.getpid():
            os.write(pipe, b"\0")  # a forked child may keep the pipe open
            thread.join()
        os.close(pipe)
    if logger is not None:
        reading, writing = os.pipe()
        thread = threading.Thread(target=_pass_on, args=(reading, logger), daemon=True)
        thread.start()
        _relay = os.getpid(), thread, writing
        _core.log_to(writing)


def _pass_on(pipe: int, logger: "logging.Logger") -> None:
    """Each line has a letter for its level, and ends in a zero byte. An empty one is the last."""
    with open(pipe, encoding="utf-8", errors="backslashreplace", newline="") as text:
        while line := "".join(iter(lambda: text.read(1).strip("\0"), "")):
            try:
                (logger.info if line[0] == "I" else logger.warning)(line[1:])
            except Exception as error:  # or the pipe would fill, and hold up whoever logs
                print(f"cleave: {line[1:]} (the logger failed: {error!r})", file=sys.stderr)


atexit.register(set_logger, None)
