"""Allreduce, allgather and broadcast on PyTorch's tensors."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch

from cleave._core import Error
from cleave.kvstore import Handle
from cleave.kvstore._arrays import FromBfloat16
from cleave.torch._checkpoint import from_bytes, to_bytes
from cleave.torch._job import rank, size, tables
from cleave.torch._state import is_entry_of_table
from cleave.torch._tracing import refuse_tracing


def _portable(tensor: torch.Tensor) -> torch.Tensor | FromBfloat16:
    """On the host, in a dtype that NumPy has."""
    on_host = tensor.detach().cpu()
    is_bfloat16 = tensor.dtype == torch.bfloat16
    return on_host.float().numpy().view(FromBfloat16) if is_bfloat16 else on_host


def allreduce_in_place(tensor: torch.Tensor, name: str, op: str) -> Handle:
    """The tensor has its result once the handle has been waited for."""
    sent = _portable(tensor)
    return _written_back(tables().store.allreduce_async(sent, name, op, out=sent), tensor)


def _written_back(handle: Handle, tensor: torch.Tensor) -> Handle:
    if tensor.is_cpu and tensor.dtype != torch.bfloat16:
        return handle
    return Handle(lambda: tensor.detach().copy_(torch.as_tensor(handle.wait(), device="cpu")))


def allreduce(
    tensor: torch.Tensor,
    average: bool | str | None = None,
    name: str | None = None,
    op: str | None = None,
) -> torch.Tensor:
    """The mean over the workers, as a new tensor with no gradient.

    With `average=False` or `op=Sum`, their sum. Text in the place of `average` is the name, and
    `op` can then follow it.
    """
    if isinstance(average, str):
        average, name, op = None, average, op or name
    if average is not None and op is not None:
        raise Error("allreduce takes average or op, not both")
    if op is None:
        op = "mean" if average is None or average else "sum"
    refuse_tracing("an allreduce")
    result = tables().store.allreduce(_portable(tensor), name or "unnamed", op)
    return torch.from_numpy(result).to(tensor)


def broadcast(tensor: torch.Tensor, root_rank: int = 0, name: str | None = None) -> torch.Tensor:
    refuse_tracing("a broadcast")
    result = tables().store.broadcast(_portable(tensor), name or "unnamed", root_rank)
    return torch.from_numpy(result).to(tensor)


def allgather(tensor: torch.Tensor, name: str | None = None) -> torch.Tensor:
    """The workers' tensors, joined along the first axis, whose length can differ among them."""
    refuse_tracing("an allgather")
    if tensor.dim() == 0:
        raise Error("allgather joins along the first axis, which a scalar does not have")
    name, store = name or "unnamed", tables().store
    own = np.zeros(size(), np.int64)
    own[rank()] = len(tensor)
    sending = []
    for root, length in enumerate(store.allreduce(own, f"the lengths of {name}", "sum")):
        part = tensor if root == rank() else tensor.new_empty(length, *tensor.shape[1:])
        sending.append(store.broadcast_async(_portable(part), f"{name} of worker {root}", root))
    return torch.cat([torch.from_numpy(handle.wait()) for handle in sending]).to(tensor)


def broadcast_parameters(
    params: Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]], root_rank: int = 0
) -> None:
    """Gives every worker one worker's `state_dict()` or `named_parameters()`, in place."""
    if tables().repeats_start_up():
        return
    handles = []
    for name, tensor in dict(params).items():
        if not is_entry_of_table(tensor):  # the workers share those rows already
            sent = _portable(tensor)
            sending = tables().store.broadcast_async(sent, name, root_rank, sent)
            handles.append(_written_back(sending, tensor))
    for handle in handles:
        handle.wait()
    if tables().all and size() > 1:
        _broadcast_loaded_rows(root_rank)


def _broadcast_loaded_rows(root_rank: int) -> None:
    """Writes the rows that the root, perhaps alone, has from `load_state_dict`."""
    own = torch.tensor([each.loaded is not None for each in tables().all], device="cpu")
    loaded = broadcast(own, root_rank, "the tables that were loaded")
    for table, is_loaded in zip(tables().all, loaded, strict=True):
        rows, table.loaded = table.loaded, None
        if is_loaded:
            if rows is None:
                rows = torch.empty(table.size, table.dim, dtype=torch.float32, device="cpu")
            table.loaded = broadcast(rows, root_rank, f"the rows of {table.name}")
    tables().settled_store()


def broadcast_optimizer_state(optimizer: torch.optim.Optimizer, root_rank: int = 0) -> None:
    if tables().repeats_start_up():
        return
    own = torch.frombuffer(bytearray(to_bytes(optimizer.state_dict())), dtype=torch.uint8)
    length = int(broadcast(torch.tensor(len(own)), root_rank, "optimizer state's size"))
    sent = own if rank() == root_rank else torch.empty(length, dtype=torch.uint8)
    state = broadcast(sent, root_rank, "optimizer state").cpu().numpy().tobytes()
    optimizer.load_state_dict(from_bytes(state))
