"""Keeps this process in its jobs from one Trainer to the next, and takes it out of them at exit."""

import atexit
import dataclasses
import sys
import threading
import traceback
import weakref
from types import TracebackType
from typing import Self

from cleave import _core, _preemption
from cleave._roll import tell_launcher
from cleave.cluster import Cluster

_Closable = _core.Trainer | _core.KVStore | _core.Executor

_jobs: dict[Cluster, _core.Job] = {}
_joining: dict[Cluster, threading.Lock] = {}
_members: "weakref.WeakSet[Member]" = weakref.WeakSet()


def place_in(cluster: Cluster) -> Cluster:
    """What tells one job from another. A job keeps the copies with which it began."""
    return dataclasses.replace(cluster, copies=1, max_pservers=None, views=None)


def job_of(cluster: Cluster) -> _core.Job:
    place = place_in(cluster)
    with _joining.setdefault(place, threading.Lock()):
        if place not in _jobs or not _jobs[place].is_open():
            _jobs[place] = _core.Job(cluster.compiled(), 1)
            if cluster.copies > 1:
                tell_launcher("copies", f"trainer {cluster.rank}")
            if cluster.copies > 1 or cluster.max_pservers:
                tell_launcher("views", f"trainer {cluster.rank}")
        elif cluster.copies > _jobs[place].copies():
            raise _core.Error("copies is 2, but this process has joined the job with 1")
        return _jobs[place]


def describe_failure(error: BaseException | None) -> str | None:
    """None if the process is ending as it should."""
    if error is None or isinstance(error, GeneratorExit):
        return None
    if isinstance(error, SystemExit) and not error.code:
        return None
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return f"it exited with status {error.code}"
    text = str(error) if isinstance(error, _core.Error) else None
    text = text or "".join(traceback.format_exception_only(error)).strip()
    return text.encode(errors="backslashreplace").decode()


class Member:
    """What takes part in a job. Leaving its `with` block by an exception fails the job."""

    def __init__(self, core: _Closable) -> None:
        self._closable = core
        self._owner = threading.current_thread()
        self._ends_at_exit = False
        _members.add(self)

    def close(self) -> None:
        """Leaves, so that the other trainers go on without this one."""
        self._end(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._end(describe_failure(error))

    def __del__(self) -> None:
        if sys.is_finalizing() or getattr(self, "_ends_at_exit", True):
            return
        # With no caller, it goes with the frames that a sys.exit has unwound.
        if sys._getframe().f_back is None and threading.current_thread() is threading.main_thread():
            self._end_at_exit()
        elif self._has_work_to_save():
            try:
                self.close()
            except _core.Error as error:
                _core.warn(str(error))
                _core.fail_at_exit()

    def _end_at_exit(self) -> None:
        self._send_the_rest()
        self._ends_at_exit = True
        _core.end_at_exit(self._closable)

    def _send_the_rest(self) -> None:
        """Runs before this process leaves a job."""

    def _has_work_to_save(self) -> bool:
        return False

    def _is_in(self, cluster: Cluster | None) -> bool:
        """That cluster's job, or any. Asked only of one that has work to save."""
        return False

    def _may_be_busy(self) -> bool:
        """A daemon thread may be in the middle of a call, and is left to end with the process."""
        return (
            self._owner.daemon
            and self._owner.is_alive()
            and self._owner is not threading.current_thread()
        )

    def _end(self, cause: str | None) -> None:
        if cause is None:
            self._closable.close()
        else:
            self._closable.abort(cause)


def disconnect(cluster: Cluster | None = None) -> None:
    """Leaves that cluster's job, or every job, without waiting for this process to exit.

    The pservers end once every trainer process has left.
    """
    for member in list(_members):
        member._send_the_rest()
        if member._has_work_to_save() and member._is_in(cluster):
            member.close()
    _leave(cluster)


def _leave(cluster: Cluster | None = None) -> None:
    for each in list(_jobs) if cluster is None else [place_in(cluster)]:
        if job := _jobs.pop(each, None):
            job.leave()


def leave_jobs(error: BaseException | None) -> None:
    """Ends this process's part in every job, and fails them if it ends with that error."""
    cause = describe_failure(error)
    try:
        for member in list(_members):
            if cause is None:
                member._send_the_rest()
            if not member._may_be_busy():
                member._end(cause)
    finally:
        if cause is not None:
            for job in list(_jobs.values()):
                job.abort(cause)
        _leave()


@atexit.register
def _leave_at_exit() -> None:
    _preemption.protect_last_save()
    # Python leaves an uncaught exception here, and at a prompt one that the user got over.
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    members = list(_members)
    if error is not None or any(member._may_be_busy() for member in members):
        leave_jobs(error)
        return
    # Whether this is a sys.exit(1) is not known until Python has shut down.
    for member in members:
        member._end_at_exit()
    for job in _jobs.values():
        _core.end_at_exit(job)
