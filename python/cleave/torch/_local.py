"""A model's tables as PyTorch's own, for tracing and export."""

import copy
from typing import TypeVar

import torch

from cleave._core import Error
from cleave.torch._embedding import EmbeddingBag, _Rows

Model = TypeVar("Model", bound=torch.nn.Module)


def to_local(model: Model) -> Model:
    """A copy of the model in plain PyTorch, with the rows of its tables inside."""
    tables = {id(each): _plain(each) for each in model.modules() if isinstance(each, _Rows)}
    return copy.deepcopy(model, tables)


def _plain(module: _Rows) -> torch.nn.Module:
    if module.num_embeddings is None:
        raise Error(f"'{module.name}' takes any id, which no table of PyTorch's does")
    kind, options = torch.nn.Embedding, {}
    if isinstance(module, EmbeddingBag):
        kind = torch.nn.EmbeddingBag
        options = {"mode": module.mode, "include_last_offset": module.include_last_offset}
    if not type(module).forward.__module__.startswith("cleave.torch"):
        raise Error(f"'{module.name}' has a forward of its own, which a copy would lose")
    return kind.from_pretrained(
        module._tables.read_all(module._table).to(module.anchor),
        freeze=not module._trains(),
        padding_idx=module.padding_idx,
        sparse=module.sparse,
        **options,
    ).train(module.training)
