"""Distributed training of click and recommendation models."""

import typing as _typing

# This goes first, since it wraps the compiled functions that the other modules import.
from cleave._arguments import ArgumentError as ArgumentError

# isort: split
from cleave import _core
from cleave import init as init
from cleave import models as models
from cleave import nn as nn
from cleave import optim as optim
from cleave._core import Checkpoint as Checkpoint
from cleave._core import Error as Error
from cleave._core import GpuArray as GpuArray
from cleave._core import NotFinite as NotFinite
from cleave._core import Program as Program
from cleave._core import Variable as Variable
from cleave._core import verify_plan as verify_plan
from cleave._log import set_logger as set_logger
from cleave._membership import disconnect as disconnect
from cleave._profile import Profile as Profile
from cleave.cluster import Cluster as Cluster
from cleave.cluster import resize as resize
from cleave.cluster import serve as serve
from cleave.cluster import status as status
from cleave.data import Dataset as Dataset
from cleave.data import Histories as Histories
from cleave.data import Schema as Schema
from cleave.data import dataset as dataset
from cleave.data import hash as hash
from cleave.data import write_click_logs as write_click_logs
from cleave.executor import Executor as Executor
from cleave.export import export_onnx as export_onnx
from cleave.plan import Plan as Plan
from cleave.plan import transpile as transpile
from cleave.predictor import Predictor as Predictor
from cleave.program import input as input
from cleave.program import parameter as parameter
from cleave.program import table as table
from cleave.retrieval import ItemIndex as ItemIndex
from cleave.retrieval import TopItems as TopItems
from cleave.retrieval import evaluate_next_item as evaluate_next_item
from cleave.trainer import Event as Event
from cleave.trainer import Stats as Stats
from cleave.trainer import Trainer as Trainer
from cleave.trainer import TrainResult as TrainResult
from cleave.trainer import WarmStart as WarmStart
from cleave.values import Ragged as Ragged
from cleave.values import SparseRows as SparseRows

__version__: str = _core.VERSION

# The store needs NumPy, which takes longer to load than all the rest. Training from files does not.
if _typing.TYPE_CHECKING:
    from cleave.kvstore import Handle as Handle
    from cleave.kvstore import KVStore as KVStore
else:
    _DEFERRED = ("Handle", "KVStore", "kvstore")

    def __getattr__(name):
        if name not in _DEFERRED:
            raise AttributeError(f"module 'cleave' has no attribute {name!r}")
        import cleave.kvstore as kvstore

        return kvstore if name == "kvstore" else getattr(kvstore, name)

    def __dir__():
        return sorted({*globals(), *_DEFERRED})

    __all__ = [name for name in __dir__() if not name.startswith("_")]
