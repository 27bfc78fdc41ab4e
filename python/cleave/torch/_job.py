"""This process's part in the job, which all of cleave.torch shares."""

import contextlib
import os
from collections.abc import Iterator

import torch

from cleave._core import Error, find_task
from cleave.cluster import Cluster, Path
from cleave.kvstore import KVStore
from cleave.torch._tables import Tables

_tables: Tables | None = None


def init(mode: str = "sync", *, cluster: Cluster | None = None) -> None:
    """Joins the job, which any other call does too, in sync mode and from the environment.

    In `async` mode, the tables take each worker's gradient as it arrives.
    """
    global _tables
    if mode not in ("sync", "async"):
        raise Error(f"mode must be 'sync' or 'async', not {mode!r}")
    if _tables is None:
        _tables = Tables(KVStore(f"dist_{mode}", cluster=cluster))
    elif _tables.store.type != f"dist_{mode}" or cluster is not None:
        raise Error("cleave.torch has started already: call init first, or shutdown before it")


def shutdown() -> None:
    """Leaves the job to the other workers. The modules that were made can no longer be used."""
    global _tables
    if _tables is not None:
        ended, _tables = _tables, None
        ended.store.close()


def tables() -> Tables:
    if _tables is None:
        init()
    assert _tables is not None
    return _tables


def store() -> KVStore:
    """Holds each table as the key of its name."""
    return tables().store


def rank() -> int:
    return store().rank


def local_rank() -> int:
    """Among this host's workers under mpirun, srun or torchrun, and otherwise the rank."""
    if os.environ.get("CLEAVE_RANK"):
        return int(os.environ.get("CLEAVE_LOCAL_RANK") or rank())
    task = find_task()
    return task.local_rank if task else rank()


def size() -> int:
    return store().num_workers


def save(folder: Path) -> None:
    """Saves all tables with their slots, which no `state_dict` has. Every worker calls it."""
    store().save(folder)


def load(folder: Path) -> None:
    store().load(folder)
    tables().forget_rows()


def step_tables() -> None:
    """Stands in for a backward pass that reaches no table, when other workers' passes do."""
    tables().push()


def use_grad_scaler(scaler: torch.amp.GradScaler) -> None:
    """Unscales the tables' gradients. A worker whose gradients overflow sits that step out."""
    tables().loss_scale = scaler.get_scale


@contextlib.contextmanager
def accumulate() -> Iterator[None]:
    """A backward pass in this block only adds to the tables' gradients. The next one pushes."""
    own = tables()
    before, own.accumulating = own.accumulating, True
    try:
        yield
    finally:
        own.accumulating = before
