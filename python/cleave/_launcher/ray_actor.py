"""What runs in the actors of `cleave.ray`."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import ray

from cleave._core import Error
from cleave._launcher import roles
from cleave._membership import leave_jobs
from cleave._roll import tell_launcher
from cleave.cluster import serve

ROLL_SECONDS = 0.05  # between two looks at the roll


class Place(NamedTuple):
    node: str
    process: int


class Register:
    """Keeps the lines of each actor's roll, which dies with it."""

    def __init__(self) -> None:
        self._lines: list[tuple[str, str]] = []

    def add(self, lines: list[tuple[str, str]]) -> None:
        self._lines += lines

    def read(self) -> list[tuple[str, str]]:
        return self._lines


class Actor:
    def __init__(self, name: str, register: Any) -> None:
        self._name = name
        self._register = register
        self._reservation = contextlib.ExitStack()

    def __repr__(self) -> str:
        """Ray puts this in front of the actor's output."""
        return self._name

    def place(self) -> Place:
        return Place(ray.get_runtime_context().get_node_id(), os.getpid())

    def reserve_address(self) -> str:
        host = ray.util.get_node_ip_address()
        return self._reservation.enter_context(roles.reserved_address(host))

    def serve(self, variables: dict[str, str], options: dict[str, Any]) -> None:
        rays_handler, signalled = signal.getsignal(signal.SIGTERM), threading.Event()

        def handle(number: int, frame: FrameType | None) -> None:
            signalled.set()
            if callable(rays_handler):
                rays_handler(number, frame)

        signal.signal(signal.SIGTERM, handle)
        with self._taking_part(variables):
            # The driver would take a return for the job's end.
            if serve(**options) or signalled.is_set():
                tell_launcher("drained", self._name)
                raise Error("it was drained")

    def train(self, variables: dict[str, str], function: Callable[..., Any], *args: Any) -> Any:
        # Ray's own handler would end the call at once, and a Trainer leaves a handler alone.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        try:
            with self._taking_part(variables):
                return function(*args)
        except SystemExit as exit:  # which Ray would take for the actor's death
            if exit.code:
                raise Error(f"it called sys.exit({exit.code!r})") from exit
            return None
        finally:
            leave_jobs(sys.exception())

    @contextlib.contextmanager
    def _taking_part(self, variables: dict[str, str]) -> Iterator[None]:
        with self._reservation, roles.Roll() as roll:
            os.environ.update(variables | roll.variables)
            has_ended = threading.Event()
            reporter = threading.Thread(target=self._report, args=(roll, has_ended), daemon=True)
            reporter.start()
            try:
                yield
            finally:
                del os.environ["CLEAVE_ROLL"]
                has_ended.set()
                reporter.join()

    def _report(self, roll: roles.Roll, has_ended: threading.Event) -> None:
        told = 0
        is_last = False
        while not is_last:
            is_last = has_ended.wait(ROLL_SECONDS)
            if lines := roll.lines()[told:]:
                ray.get(self._register.add.remote(lines))
                told += len(lines)
