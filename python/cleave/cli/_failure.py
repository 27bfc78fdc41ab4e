"""Turns a failure into a message and an exit status."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

import cleave


def say_last(name: str, cause: object) -> None:
    """In one write, since other processes may share the stream."""
    sys.stderr.write(f"{name}: {cause}\n")


def report_failure(name: str, work: Callable[[], None]) -> int:
    """Does the work. What a user can mend becomes one message and status 1, with no traceback."""
    try:
        work()
        sys.stdout.flush()
        return 0
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error
        say_last(name, cause)
    except cleave.Error as error:
        say_last(name, error)
    except KeyboardInterrupt:
        say_last(name, "interrupted")
    return 1


@contextlib.contextmanager
def failing_as(role: str | None) -> Iterator[None]:
    """Says whose last line it is, where a cluster gathers all processes' output."""
    try:
        yield
    except (cleave.Error, KeyboardInterrupt) as error:
        if role is None:
            raise
        raise cleave.Error(f"{role} stops: {str(error) or 'interrupted'}") from None
