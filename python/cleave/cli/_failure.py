"""Turns a failure into a message and an exit status."""

import os
import sys
from collections.abc import Callable

import cleave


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
        print(f"{name}: {cause}", file=sys.stderr)
    except cleave.Error as error:
        print(f"{name}: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print(f"{name}: interrupted", file=sys.stderr)
    return 1
