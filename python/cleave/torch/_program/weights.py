"""A module's parameters as a program's, and back."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

import cleave
from cleave._core import Checkpoint, Error, Program
from cleave.torch._program.layers import TABLE
from cleave.torch._program.values import Layout, Value, Whole

_aten = torch.ops.aten
_BAGS = (_aten.embedding_bag.default, _aten.embedding_bag.padding_idx)
_NORMS = (_aten._native_batch_norm_legit_functional.default,)
_ROWS_AT_ONCE = 1 << 20

Use = tuple[torch.fx.Node, torch.fx.Node]  # a placeholder, and a node that reads it


def _padding_of(placeholder: torch.fx.Node, node: torch.fx.Node) -> int | None:
    """-1 if it has none, and None unless the node looks rows up."""
    if node.target not in (_aten.embedding.default, *_BAGS) or node.args[0] is not placeholder:
        return None
    place = 8 if node.target in _BAGS else 2
    padding: Any = node.args[place] if len(node.args) > place else None
    return -1 if padding is None else int(padding)


def declare(name: str, tensor: torch.Tensor, uses: Iterable[Use]) -> Value | Whole | torch.Tensor:
    """A table if it is only looked up in. A buffer that no op changes is a constant."""
    uses = list(uses)
    paddings = {_padding_of(*use) for use in uses}
    is_tracked = any(node.target in _NORMS and own in node.args[3:5] for own, node in uses)
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    if is_parameter and len(paddings) == 1 and (padding := paddings.pop()) is not None:
        return _table(name, tensor, None if padding < 0 else padding)
    if tensor.is_meta:
        raise Error(f"'{name}' has no values. Only an embedding that is not tied can be on 'meta'")
    values = tensor.detach().cpu()
    if not (is_tracked or (is_parameter and tensor.is_floating_point() and tensor.numel())):
        return values
    trains = is_tracked or tensor.requires_grad
    variable = cleave.parameter(name, values.shape, values.float().numpy(), trainable=trains)
    return Value(variable, Layout(tuple(values.shape), torch.float32))


def _table(name: str, tensor: torch.Tensor, padding: int | None) -> Whole:
    options: dict[str, Any] = {"padding_id": padding, "trainable": tensor.requires_grad}
    if tensor.is_meta:
        return Whole(TABLE, cleave.table(name, tensor.shape[1], **options))
    rows = tensor.detach().cpu().float().numpy()
    table = cleave.table(name, rows.shape[1], num_rows=len(rows), init=rows, **options)
    return Whole(
        TABLE, table, rows[padding] if padding is not None and rows[padding].any() else None
    )


def first_names(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """For each name, the first one of the same tensor."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(tensor), name) for name, tensor in tensors.items()}


def read_into(module: torch.nn.Module, source: "cleave.Trainer | Checkpoint") -> None:
    """Copies the weights of a program that `to_program` made into such a module.

    An embedding on the `meta` device stays as it is: read its rows from `source` by their ids.
    """
    if not isinstance(source, cleave.Trainer | Checkpoint):
        raise Error(f"read_into reads a Trainer or a Checkpoint, not a {type(source).__name__}")
    program: Program = source.program
    tensors = dict(module.named_parameters(remove_duplicate=False))
    tensors |= module.named_buffers(remove_duplicate=False)
    held = [var for var in program.vars if var.role == "parameter" and var.name in tensors]
    for var in held:
        shape = tuple(tensors[var.name].shape)
        if None not in var.shape and var.shape != shape:
            raise Error(f"'{var.name}' has the shape {shape} in the module, not {var.shape}")
    if not held:
        raise Error("the module has none of the program's parameters")
    with torch.no_grad():
        for var in held:
            tensor = tensors[var.name]
            if tensor.is_meta:
                continue
            if var.kind != "table":
                tensor.copy_(torch.from_numpy(source.read(var.name)))
                continue
            for first in range(0, len(tensor), _ROWS_AT_ONCE):
                ids = np.arange(first, min(first + _ROWS_AT_ONCE, len(tensor)))
                ids = ids[ids != var.attrs.get("padding_id")]
                tensor[ids] = torch.from_numpy(source.read(var.name, ids)).to(tensor)
