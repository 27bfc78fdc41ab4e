"""The processes of a job on this host, and their successors."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from cleave._launcher import roles
from cleave._launcher.console import Console
from cleave._launcher.process import Process, ProcessGroup


@dataclass(frozen=True)
class Lineup:
    command: Sequence[str]  # of each trainer
    trainers: int
    pservers: int  # with none, each trainer holds one
    copies: int = 1
    memory: roles.Memory = field(default_factory=roles.Memory)
    stdin: bytes = b""
    max_pservers: int | None = None


class Crew:
    """`trainers` and `pservers` have the latest process of each rank and index."""

    def __init__(
        self,
        stack: contextlib.ExitStack,
        lineup: Lineup,
        address: str,
        console: Console,
        on_exit: Callable[[Process], None],
    ) -> None:
        """Whatever it starts is killed when the stack closes."""
        self.trainers: list[Process] = []
        self.pservers: list[Process] = []
        self.replacements: set[Process] = set()
        self._address = address
        self.roll = stack.enter_context(roles.Roll())
        self._lineup = lineup
        self._console = console
        self._on_exit = on_exit
        self._first_lines: dict[Process, int] = {}  # of the roll, that each can have written
        self._environment = {"PYTHONUNBUFFERED": "1", **os.environ} | self.roll.variables
        self._environment |= roles.trainer_variables(
            self._address, lineup.trainers, lineup.pservers, lineup.copies
        )
        if lineup.max_pservers:
            self._environment["CLEAVE_MAX_PSERVERS"] = str(lineup.max_pservers)
        has_views = lineup.copies > 1 or self._environment.get("CLEAVE_MAX_PSERVERS")
        if has_views and not os.environ.get("CLEAVE_VIEWS"):
            self._environment["CLEAVE_VIEWS"] = stack.enter_context(roles.views_folder())
        stack.callback(self._drain)  # once the groups are killed, and before the roll closes
        self._pserver_group = stack.enter_context(ProcessGroup())
        self.trainer_group = stack.enter_context(ProcessGroup())

    @property
    def everyone(self) -> list[Process]:
        """Also those that have been replaced."""
        return list(self._first_lines)

    def start(self) -> None:
        self.pservers += map(self._start_pserver, range(self._lineup.pservers))
        self.trainers += map(self._start_trainer, range(self._lineup.trainers))

    def replace(self, process: Process) -> None:
        is_trainer = process in self.trainers
        team = self.trainers if is_trainer else self.pservers
        place = team.index(process)
        team[place] = self._start_trainer(place) if is_trainer else self._start_pserver(place)
        self.replacements.add(team[place])

    def add_pserver(self) -> None:
        self.pservers.append(self._start_pserver(len(self.pservers)))
        self.replacements.add(self.pservers[-1])

    def words_of(self, process: Process) -> set[str]:
        """What it has said itself, without its predecessors."""
        return self.roll.words_of(process.name, self._first_lines[process])

    def _drain(self) -> None:
        for process in self.everyone:
            process.drain()

    def _start_pserver(self, index: int) -> Process:
        lineup = self._lineup
        arguments = roles.pserver_arguments(self._address, index, lineup.pservers, lineup.memory)
        command = [sys.executable, "-P", "-m", "cleave", *arguments]
        variables = {"CLEAVE_LAUNCHED": "1"}  # so a resize may stop the job
        return self._start(f"pserver {index}", command, self._pserver_group, variables, b"", _drop)

    def _start_trainer(self, rank: int) -> Process:
        return self._start(
            f"trainer {rank}",
            self._lineup.command,
            self.trainer_group,
            {"CLEAVE_RANK": str(rank)},
            self._lineup.stdin,
            self._console.stdout,
        )

    def _start(
        self,
        name: str,
        command: Sequence[str],
        group: ProcessGroup,
        variables: dict[str, str],
        stdin: bytes,
        stdout: Callable[[str, str], None],
    ) -> Process:
        def write(stream: Callable[[str, str], None], line: str) -> None:
            with self._console.lock:
                stream(name, line)

        def write_error(line: str) -> None:
            lines = self.roll.lines()
            is_due = ("drained", name) in lines[first_line:] or "restarts" in dict(lines)
            write(self._console.farewell if is_due else self._console.stderr, line)

        first_line = len(self.roll.lines())
        process = Process(
            name,
            command,
            group=group,
            environment=self._environment | variables,
            stdin=stdin,
            on_stdout=functools.partial(write, stdout),
            on_stderr=write_error,
            on_exit=self._on_exit,
        )
        self._first_lines[process] = first_line
        return process


def _drop(name: str, address: str) -> None:
    """A pserver prints only where it listens."""
