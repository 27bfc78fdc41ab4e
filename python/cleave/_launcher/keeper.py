"""Replaces the process of one Slurm task, since Slurm itself starts no task twice."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from types import FrameType

from cleave._core import warn
from cleave._launcher import roles
from cleave._launcher.process import describe_kill
from cleave._launcher.replacement import Allowance, is_replaceable, report_unfinished
from cleave.cluster import Cluster

_PR_SET_PDEATHSIG = 1
_STOPPING = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


def is_kept() -> bool:
    return "CLEAVE_ROLL" in os.environ


class Keeper:
    """Runs `cleave` with those words, as the pserver or trainer of that name."""

    def __init__(self, name: str, words: Sequence[str]) -> None:
        self._name = name
        self._is_pserver = name.startswith("pserver")
        self._command = [sys.executable, "-P", "-m", "cleave", *words]
        self._is_stopping = False

    def run(self) -> int:
        """Gives the status with which the task is to exit."""
        for number in (*_STOPPING, signal.SIGUSR1, signal.SIGUSR2):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._take_signal)
        with roles.Roll() as roll:
            status = self._keep(roll)
        return status if status >= 0 else 128 - status

    def _keep(self, roll: roles.Roll) -> int:
        """If the job fails without this task's process, the other tasks say so."""
        allowance, first_line = Allowance(), 0
        status = self._start(roll).wait()
        while status:
            words = roll.words_of(self._name, first_line)
            if "drained" in words:
                return self._leave_to_others()
            if self._is_stopping or not self._can_return(roll):
                break
            if status > 0 and "expelled" not in words:
                has_come_late = first_line and not self._is_pserver and "trained" not in words
                return self._leave_to_others() if has_come_late else status
            fate = (
                describe_kill(self._name, -status) if status < 0 else f"{self._name} was given up"
            )
            if not allowance.take(self._name):
                warn(f"{fate}; it has ended too often to be replaced again")
                break
            warn(f"{fate}; another process takes its place")
            first_line = len(roll.lines())
            status = self._replace(roll, first_line)
        return status

    def _leave_to_others(self) -> int:
        """The status of a task that ends before its job. For trainer 0 it raises."""
        if not self._is_pserver:
            report_unfinished({self._name})
        return 0

    def _take_signal(self, number: int, frame: FrameType | None) -> None:
        """Slurm signals the child too, which must not get it twice."""
        self._is_stopping |= number in _STOPPING

    def _can_return(self, roll: roles.Roll) -> bool:
        words = roll.words_of(self._name)
        return "views" in words if self._is_pserver else is_replaceable(words)

    def _start(self, roll: roles.Roll) -> "subprocess.Popen[bytes]":
        prctl = ctypes.CDLL(None).prctl
        child = subprocess.Popen(
            self._command,
            env=os.environ | roll.variables,
            close_fds=False,  # srun --mpi passes one on
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        if self._is_stopping:
            child.terminate()
        return child

    def _replace(self, roll: roles.Roll, first_line: int) -> int:
        """Ends one that finds no job, for which it would wait until its time limit."""
        patience = 2 * Cluster().dead_seconds
        child, since = self._start(roll), time.monotonic()
        while child.poll() is None:
            words = roll.words_of(self._name, first_line)
            if "views" in words:
                break
            if not self._is_pserver and "joined" not in words:  # its script is still on the way
                since = time.monotonic()
            if time.monotonic() > since + patience:
                warn(f"the new {self._name} finds no job to join, and is ended")
                child.kill()
                child.wait()
                return self._leave_to_others()
            time.sleep(0.1)
        return child.wait()
