"""Child processes whose output is relayed, and which cannot outlive their parent."""

import contextlib
import io
import os
import select
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Self

from cleave._core import Error

LineHandler = Callable[[str], None]

# It blocks until its stdin closes, which happens however the parent ends.
_GUARD = ["/bin/sh", "-c", "trap '' HUP INT TERM; echo; read -r _; kill -s KILL 0"]


class ProcessGroup:
    """All its members and their descendants are killed when it closes, or its owner dies."""

    def __enter__(self) -> Self:
        self._guard = subprocess.Popen(
            _GUARD, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0
        )
        assert self._guard.stdout is not None
        self._guard.stdout.readline()  # by now it ignores the signals that the group is sent
        return self

    def __exit__(self, *_: object) -> None:
        self.send(signal.SIGKILL)
        self._guard.communicate()

    @property
    def id(self) -> int:
        return self._guard.pid

    def send(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.id, number)


class Process:
    """The handlers are called on other threads."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        *,
        group: ProcessGroup,
        environment: Mapping[str, str],
        stdin: bytes,
        on_stdout: LineHandler,
        on_stderr: LineHandler,
        on_exit: Callable[["Process"], None],
    ) -> None:
        self.name = name
        self.last_words = ""
        try:
            self._child = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                process_group=group.id,
            )
        except OSError as error:
            raise Error(f"cannot run {command[0]!r} as {name}: {error.strerror}") from None

        def remember(line: str) -> None:
            self.last_words = line.strip() or self.last_words
            on_stderr(line)

        def watch() -> None:
            assert self._child.stdin is not None
            with contextlib.suppress(BrokenPipeError), self._child.stdin as pipe:
                pipe.write(stdin)
            self._child.wait()
            on_exit(self)

        assert self._child.stdout is not None and self._child.stderr is not None
        self._relays = [
            (pipe, threading.Thread(target=_relay, args=(pipe, handle), daemon=True))
            for pipe, handle in ((self._child.stdout, on_stdout), (self._child.stderr, remember))
        ]
        for _, thread in self._relays:
            thread.start()
        threading.Thread(target=watch, daemon=True).start()

    @property
    def status(self) -> int | None:
        """None while it runs; minus the signal's number if one killed it."""
        return self._child.returncode

    @property
    def killed(self) -> bool:
        return (self.status or 0) < 0

    def kill(self) -> None:
        self._child.kill()

    def kill_if_suspended(self) -> bool:
        with contextlib.suppress(ChildProcessError):
            if os.waitid(os.P_PID, self._child.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT):
                self._child.kill()
                return True
        return False

    def drain(self) -> None:
        """Waits until all its output is handled, however slowly.

        Only a pipe that a descendant outside the group keeps open is given up.
        """
        for pipe, thread in self._relays:
            thread.join(timeout=2)
            if not _has_writer(pipe):
                thread.join()

    def describe_end(self) -> str:
        if self.killed:
            return describe_kill(self.name, -self._child.returncode)
        words = f": {self.last_words}" if self.last_words else ""
        return f"{self.name} exited with status {self.status}{words}"


def describe_kill(name: str, number: int) -> str:
    return f"{name} was killed by signal {number} ({signal.strsignal(number)})"


def _has_writer(pipe: IO[bytes]) -> bool:
    poll = select.poll()
    try:
        poll.register(pipe, select.POLLHUP)
    except ValueError:  # it was read to its end, and closed
        return False
    return not poll.poll(0)


def _relay(pipe: IO[bytes], handle: LineHandler) -> None:
    # If our own reader has gone, closing the pipe passes that on, as in a shell's pipeline.
    with (
        contextlib.suppress(BrokenPipeError),
        io.TextIOWrapper(pipe, errors="replace", newline="") as lines,
    ):
        for line in lines:
            handle(line if line.endswith(("\n", "\r")) else line + "\n")
