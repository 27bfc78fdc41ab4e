"""Cleave's pservers for PyTorch models: modules as programs, tables, and Horovod's calls."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        "cleave.torch needs PyTorch: install Cleave with its extra `torch`", name="torch"
    )

from cleave.torch._checkpoint import load, save
from cleave.torch._collectives import (
    allgather,
    allreduce,
    broadcast,
    broadcast_optimizer_state,
    broadcast_parameters,
)
from cleave.torch._embedding import Embedding, EmbeddingBag, prefetch
from cleave.torch._job import (
    accumulate,
    init,
    local_rank,
    rank,
    shutdown,
    size,
    step_tables,
    store,
    use_grad_scaler,
)
from cleave.torch._local import to_local
from cleave.torch._optimizer import DistributedOptimizer
from cleave.torch._program import read_into, to_program

Average, Sum = "mean", "sum"  # Horovod's names for `op`

__all__ = [
    "Average",
    "DistributedOptimizer",
    "Embedding",
    "EmbeddingBag",
    "Sum",
    "accumulate",
    "allgather",
    "allreduce",
    "broadcast",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "init",
    "load",
    "local_rank",
    "prefetch",
    "rank",
    "read_into",
    "save",
    "shutdown",
    "size",
    "step_tables",
    "store",
    "to_local",
    "to_program",
    "use_grad_scaler",
]
