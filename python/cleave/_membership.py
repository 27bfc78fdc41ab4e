"""Keeps this process in its jobs from one Trainer to the next, and takes it out of them at exit."""

import atexit
import sys
import threading
import traceback
import weakref
from types import TracebackType
from typing import Protocol, Self

from cleave import _core
from cleave.cluster import Cluster


class _Closable(Protocol):
    def close(self) -> None: ...
    def abort(self, cause: str) -> None: ...


_jobs: dict[Cluster, _core.Job] = {}
_joining: dict[Cluster, threading.Lock] = {}
_members: "weakref.WeakSet[Member]" = weakref.WeakSet()


def job_of(cluster: Cluster) -> _core.Job:
    with _joining.setdefault(cluster, threading.Lock()):
        if cluster not in _jobs or not _jobs[cluster].is_open():
            _jobs[cluster] = _core.Job(cluster.compiled(), 1)
        return _jobs[cluster]


def describe_failure(error: BaseException | None) -> str | None:
    """None if the process is ending as it should."""
    if error is None or isinstance(error, GeneratorExit):
        return None
    if isinstance(error, SystemExit) and not error.code:
        return None
    text = str(error) if isinstance(error, _core.Error) else None
    text = text or "".join(traceback.format_exception_only(error)).strip()
    return text.encode(errors="backslashreplace").decode()


class Member:
    """What takes part in a job. Leaving its `with` block by an exception fails the job."""

    def __init__(self, core: _Closable) -> None:
        self._closable = core
        self._owner = threading.current_thread()
        _members.add(self)

    def close(self) -> None:
        """Leaves, so that the other trainers go on without this one."""
        self._closable.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._end(describe_failure(error))

    def _send_the_rest(self) -> None:
        """Runs before this process leaves a job."""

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
    for each in list(_jobs) if cluster is None else [cluster]:
        if job := _jobs.pop(each, None):
            job.leave()


def leave_jobs(error: BaseException | None) -> None:
    """Ends this process's part in every job, and fails them if it ends with that error."""
    cause = describe_failure(error)
    if cause is not None:
        for job in list(_jobs.values()):
            job.abort(cause)
    disconnect()
    for member in list(_members):
        # A daemon thread may be in the middle of a call, and is left to end with the process.
        if not (member._owner.daemon and member._owner.is_alive()):
            member._end(cause)


@atexit.register
def _leave_at_exit() -> None:
    # Python leaves an uncaught exception here, and at a prompt one that the user got over.
    leave_jobs(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))
