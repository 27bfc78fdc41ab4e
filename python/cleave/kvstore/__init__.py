"""Push, pull and allreduce, for models that compute their own gradients."""

from cleave.kvstore._handle import Handle
from cleave.kvstore._store import KVStore

__all__ = ["Handle", "KVStore"]
