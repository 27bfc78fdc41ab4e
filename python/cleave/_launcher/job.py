"""Starts a job's processes, watches them, and starts them again after a failure."""

import contextlib
import functools
import itertools
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from cleave._core import Error
from cleave._launcher import roles
from cleave._launcher.process import Process, ProcessGroup
from cleave._preemption import REPEAT_SECONDS
from cleave.cluster import Cluster

# How often the launcher looks for a trainer that waits for one that has gone.
_ROLL_SECONDS = 0.2

# A process that has ended, or a signal that the launcher received.
_Events = queue.SimpleQueue[Process | signal.Signals]


class Console:
    """Where the launcher's and its processes' lines go. Each call holds `lock`."""

    def __init__(self) -> None:
        self.lock = threading.Lock()

    def stdout(self, name: str, line: str) -> None:
        print(f"[{name}] {line}", end="", flush=True)

    def stderr(self, name: str, line: str) -> None:
        print(f"[{name}] {line}", end="", file=sys.stderr, flush=True)

    def restarting(self) -> None:
        """Called between attempts, when no process is running."""


def launch(
    command: Sequence[str],
    *,
    trainers: int,
    pservers: int,
    restarts: int = 0,
    keep_going: bool = False,
    memory: roles.Memory | None = None,
    stdin: bytes = b"",
    console: Console | None = None,
    ends_by_signal: bool = False,
) -> list[int]:
    """Returns once every trainer has succeeded. With no pservers, each trainer holds one.

    With `keep_going`, once the restarts are used up, a trainer that is killed does not end the
    others. The result lists the ranks of such trainers. With `ends_by_signal`, a signal is no
    failure if every trainer then succeeds.
    """
    console = console or Console()
    for restart in itertools.count():
        attempt = _Attempt(console, keep_going and restart == restarts, memory or roles.Memory())
        failure = attempt.run(command, trainers, pservers, stdin, ends_by_signal)
        if failure is None:
            break
        if restart == restarts:
            raise Error(failure)
        attempt.say(failure)
        attempt.say(f"restart {restart + 1} of {restarts}")
        console.restarting()
    return attempt.lost_ranks


class _Attempt:
    def __init__(self, console: Console, keep_going: bool, memory: roles.Memory) -> None:
        self.lost_ranks: list[int] = []
        self._console = console
        self._keep_going = keep_going
        self._memory = memory
        self._events = _Events()
        self._trainers: list[Process] = []
        self._pservers: list[Process] = []
        self._failed: list[Process] = []
        self._ended: set[Process] = set()
        self._signals: list[signal.Signals] = []
        self._signalled_at = 0.0
        self._absence: str | None = None

    def say(self, text: str) -> None:
        self._write(self._console.stderr, "launcher", text + "\n")

    def run(
        self,
        command: Sequence[str],
        trainers: int,
        pservers: int,
        stdin: bytes,
        ends_by_signal: bool,
    ) -> str | None:
        """Returns the cause of the failure, if the job failed."""
        with (
            _queued_signals(self._events),
            roles.reserved_address() as address,
            roles.Roll() as self._roll,
            ProcessGroup() as self._pserver_group,
            ProcessGroup() as self._trainer_group,
        ):
            self.say(f"starting the job at {address}")
            self._start(command, trainers, pservers, stdin, address)
            self._supervise()
            succeeded = not self._failed and self._ended.issuperset(self._trainers)
            self._absence = self._absence or self._find_lost_work()
            followers = self._roll.who("follows")
        for process in self._trainers + self._pservers:
            process.drain()
        if self._signals and not (ends_by_signal and succeeded):
            raise Error(f"stopped by {self._signals[0].name}")
        if self._failed:
            return roles.first_cause(self._failed, followers).describe_end()
        return self._absence

    def _start(
        self, command: Sequence[str], trainers: int, pservers: int, stdin: bytes, address: str
    ) -> None:
        environment = {"PYTHONUNBUFFERED": "1", **os.environ}
        environment |= roles.trainer_variables(address, trainers, pservers) | self._roll.variables
        for index in range(pservers):
            name = f"pserver {index}"
            arguments = roles.pserver_arguments(address, index, pservers, self._memory)
            self._pservers.append(
                Process(
                    name,
                    [sys.executable, "-P", "-m", "cleave", *arguments],
                    group=self._pserver_group,
                    environment=environment,
                    stdin=b"",
                    on_stdout=lambda address: None,
                    on_stderr=functools.partial(self._write, self._console.stderr, name),
                    on_exit=self._events.put,
                )
            )
        for rank in range(trainers):
            name = f"trainer {rank}"
            self._trainers.append(
                Process(
                    name,
                    command,
                    group=self._trainer_group,
                    environment=environment | {"CLEAVE_RANK": str(rank)},
                    stdin=stdin,
                    on_stdout=functools.partial(self._write, self._console.stdout, name),
                    on_stderr=functools.partial(self._write, self._console.stderr, name),
                    on_exit=self._events.put,
                )
            )

    def _supervise(self) -> None:
        def trainers_ended() -> bool:
            return self._ended.issuperset(self._trainers)

        while not (trainers_ended() or self._failed or self._signals):
            self._wait(
                lambda: trainers_ended() or bool(self._failed or self._signals), _ROLL_SECONDS
            )
            if not self._failed and (absence := self._find_absence()):
                self._absence = absence
                return
        if self._signals:
            # Pservers are spared for now, so that the trainers can still save.
            self._trainer_group.send(self._signals[0])
            self._wait(
                lambda: trainers_ended() or len(self._signals) > 1, Cluster().timeout_seconds
            )
            return

        def settled() -> bool:
            cause_is_known = bool(self._signals) or any(each.killed for each in self._failed)
            return cause_is_known or self._ended.issuperset(self._trainers + self._pservers)

        self._wait(settled, roles.SETTLE_SECONDS)
        failed = list(self._failed)  # those that end from now on are not to blame
        self._trainer_group.send(signal.SIGTERM)
        self._wait(trainers_ended, roles.SETTLE_SECONDS)
        self._failed = failed

    def _find_absence(self) -> str | None:
        """A trainer that has exited without joining, while another has joined."""
        gone = [trainer for trainer in self._trainers if trainer in self._ended]
        joined = self._roll.who("joined") if gone else set()
        for trainer in gone:
            if joined and trainer.name not in joined:
                return f"{trainer.describe_end()}, before it had joined the job"
        return None

    def _find_lost_work(self) -> str | None:
        for rank in sorted(self.lost_ranks):
            if f"trainer {rank}" in self._roll.who("pushes"):
                return (
                    f"the others have finished, but none could take over trainer {rank}'s batches"
                )
        return None

    def _take_signal(self, number: signal.Signals) -> None:
        """Only a second Ctrl-C counts after the first signal: schedulers repeat theirs."""
        now = time.monotonic()
        if not self._signals:
            self._signalled_at = now
        elif number != signal.SIGINT or now < self._signalled_at + REPEAT_SECONDS:
            return
        self._signals.append(number)

    def _wait(self, done: Callable[[], bool], seconds: float | None = None) -> None:
        start = time.monotonic()
        while not done():
            left = None if seconds is None else max(0, start + seconds - time.monotonic())
            try:
                event = self._events.get(timeout=left)
            except queue.Empty:
                return
            if isinstance(event, signal.Signals):
                self._take_signal(event)
                continue
            self._ended.add(event)
            if self._can_do_without(event):
                self.lost_ranks.append(self._trainers.index(event))
                self.say(f"{event.describe_end()}; the others go on without it")
            elif event.status != 0:
                self._failed.append(event)
            elif event in self._pservers and self._ended.issuperset(self._pservers):
                self._end_suspended_trainers()

    def _end_suspended_trainers(self) -> None:
        """An async job has finished without them, and they would never exit."""
        for trainer in self._trainers:
            if trainer not in self._ended and trainer.kill_if_suspended():
                self.say(f"{trainer.name} is still suspended after the job's end, and is killed")

    def _can_do_without(self, process: Process) -> bool:
        running = not self._failed and not self._signals
        others_left = len(self.lost_ranks) + 1 < len(self._trainers)
        lost = process.killed and process in self._trainers
        return self._keep_going and running and lost and others_left

    def _write(self, stream: Callable[[str, str], None], name: str, line: str) -> None:
        with self._console.lock:
            stream(name, line)


@contextlib.contextmanager
def _queued_signals(events: _Events) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:  # nohup
                continue
            previous = signal.signal(number, lambda number, _: events.put(signal.Signals(number)))
            stack.callback(signal.signal, number, previous)
        yield
