"""Which workers share a host."""

import hashlib
import os
import socket
from pathlib import Path

import numpy as np

from cleave._core import Error, find_task
from cleave.kvstore import Handle, KVStore


def told_local_rank() -> int | None:
    if told := os.environ.get("CLEAVE_LOCAL_RANK", "").strip():
        if not told.isdecimal():
            raise Error(f"CLEAVE_LOCAL_RANK must be a whole number from 0, not {told!r}")
        return int(told)
    # With CLEAVE_RANK, the engine's tasks are not the workers.
    task = None if os.environ.get("CLEAVE_RANK") else find_task()
    return task.local_rank if task else None


def gather_hosts(store: KVStore) -> Handle:
    """A number for each worker's host. All workers send theirs, and only those who ask wait."""
    # Machines may have one name, and containers one kernel.
    name = Path("/proc/sys/kernel/random/boot_id").read_text() + socket.gethostname()
    hosts = np.zeros(store.num_workers, np.int64)
    hosts[store.rank] = int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:7])
    gathered = store.allreduce_async(hosts, "the workers' hosts")
    store.flush()
    return gathered
