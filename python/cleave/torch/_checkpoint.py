"""One checkpoint of the tables, the dense weights and the optimizer."""

import copy
import io
import pickle
from typing import Any

import numpy as np
import torch

from cleave._core import Error
from cleave.cluster import Path
from cleave.torch._job import tables


def _without_numpy(value: Any) -> Any:
    """A schedule can leave NumPy's numbers in the state, and a safe load refuses them."""
    if isinstance(value, dict):
        plain = copy.copy(value)  # which keeps the versions that a state_dict has as an attribute
        for key, each in value.items():
            plain[key] = _without_numpy(each)
        return plain
    if type(value) in (list, tuple):
        return type(value)(map(_without_numpy, value))
    return value.item() if isinstance(value, np.generic) else value


def to_bytes(state: Any) -> bytes:
    saved = io.BytesIO()
    torch.save(_without_numpy(state), saved)
    return saved.getvalue()


def from_bytes(saved: bytes) -> Any:
    return torch.load(io.BytesIO(saved), map_location="cpu", weights_only=True)


def _named(model: object, optimizer: object, others: dict[str, Any]) -> dict[str, Any]:
    if isinstance(model, torch.optim.Optimizer):
        raise Error("the model comes first, and then the optimizer")
    both = {"model": model, "optimizer": optimizer}
    return {name: each for name, each in both.items() if each is not None} | others


def _pack(parts: dict[str, Any]) -> bytes:
    own = tables()
    own.copies_rows = False
    try:
        states = {k: v.state_dict() for k, v in parts.items() if hasattr(v, "state_dict")}
    finally:
        own.copies_rows = True
    values = {name: each for name, each in parts.items() if name not in states}
    try:
        saved = to_bytes({"states": states, "values": values})
        from_bytes(saved)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise Error(
            f"{', '.join(parts)} could not be loaded again, so nothing was saved: only tensors, "
            "numbers, text, containers of those, and objects with such a state_dict can be"
        ) from error
    return saved


def save(
    folder: Path,
    model: torch.nn.Module | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    **others: Any,
) -> None:
    """Commits all tables with their slots, and with them the first worker's other arguments.

    Those are objects with a `state_dict`, such as a scheduler, or plain values, such as a step.
    Every worker calls it.
    """
    for table in tables().all:
        table.check_has_rows()
    store, parts = tables().settled_store(), _named(model, optimizer, others)
    store.save(folder, _pack(parts) if parts else b"")


def load(
    folder: Path,
    model: torch.nn.Module | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    **others: Any,
) -> dict[str, Any]:
    """Restores the tables and the given objects on every worker, and gives the plain values."""
    parts = _named(model, optimizer, others)
    for name, each in parts.items():
        if not hasattr(each, "load_state_dict"):
            raise Error(f"{name} has no load_state_dict; a plain value is in the result of load")
    tables().finish_step()
    attachment = tables().store.load(folder)
    for table in tables().all:
        table.note_change(restores=True)
    saved = from_bytes(attachment) if attachment else {"states": {}, "values": {}}
    if missing := [name for name in parts if name not in saved["states"]]:
        raise Error(
            f"{folder} was saved without {' or '.join(missing)}; only its tables are loaded"
        )
    for name, each in parts.items():
        each.load_state_dict(saved["states"][name])
    return dict(saved["values"])
