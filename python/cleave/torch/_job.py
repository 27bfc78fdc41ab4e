"""This process's part in the job, which all of cleave.torch shares."""

import contextlib
from collections.abc import Iterator

import torch

from cleave._core import Error
from cleave.cluster import Cluster
from cleave.kvstore import Handle, KVStore
from cleave.torch._hosts import gather_hosts, told_local_rank
from cleave.torch._tables import Tables

_tables: Tables | None = None
_hosts: Handle | None = None


def init(mode: str = "sync", *, cluster: Cluster | None = None) -> None:
    """Joins the job, which any other call does too, in sync mode and from the environment.

    In `async` mode, the tables take each worker's gradient as it arrives.
    """
    global _tables, _hosts
    if mode not in ("sync", "async"):
        raise Error(f"mode must be 'sync' or 'async', not {mode!r}")
    if _tables is None:
        _tables = Tables(KVStore(f"dist_{mode}", cluster=cluster))
        _hosts = gather_hosts(_tables.store)
    elif _tables.store.type != f"dist_{mode}" or cluster is not None:
        raise Error("cleave.torch has started already: call init first, or shutdown before it")


def shutdown() -> None:
    """Leaves the job to the other workers. The modules that were made can no longer be used."""
    global _tables
    if _tables is not None:
        ended, _tables = _tables, None
        ended.close()


def tables() -> Tables:
    if _tables is None:
        init()
    assert _tables is not None
    return _tables


def store() -> KVStore:
    """Holds each table as the key of its name."""
    tables().sees_all_changes = False
    return tables().settled_store()


def rank() -> int:
    return tables().store.rank


def local_rank() -> int:
    """This worker's place, by rank, among the workers of its host.

    Unless the launcher has told it, this waits until all workers have joined.
    """
    if (told := told_local_rank()) is not None:
        return told
    own = rank()
    assert _hosts is not None
    hosts = _hosts.wait()
    return int((hosts[:own] == hosts[own]).sum())


def size() -> int:
    return tables().store.num_workers


def step_tables() -> None:
    """Stands in for a backward pass that reaches no table, when other workers' passes do."""
    tables().push()


def use_grad_scaler(scaler: torch.amp.GradScaler) -> None:
    """Counts every backward pass as scaled, even if its loss did not come from `scaler.scale`."""
    tables().scale_all_by(scaler)


@contextlib.contextmanager
def accumulate() -> Iterator[None]:
    """A backward pass in this block only adds to the tables' gradients. The next one pushes."""
    own = tables()
    before, own.accumulating = own.accumulating, True
    try:
        yield
    finally:
        own.accumulating = before
