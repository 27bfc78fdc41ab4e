"""Modules whose rows live on the pservers."""

from collections.abc import Mapping
from typing import Any, NoReturn, Self

import torch

from cleave._core import Error, Initializer, Optimizer
from cleave.torch import _job
from cleave.torch._tables import Table


def _on_host(value: Any) -> Any:
    return value.cpu() if isinstance(value, torch.Tensor) else value


class _Lookup(torch.autograd.Function):
    """`anchor` only makes autograd record the call."""

    @staticmethod
    def forward(context: Any, anchor: torch.Tensor, module: "_Rows", ids: torch.Tensor) -> Any:
        context.module = module
        context.save_for_backward(on_host := ids.cpu())
        rows = module._read(on_host).to(ids.device)
        module._table.awaits_backward.add(context)
        return rows

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[None, None, None]:
        module = context.module
        module._table.awaits_backward.discard(context)
        module._tables.add_gradient(module._table, *context.saved_tensors, gradient.cpu())
        return None, None, None


class _Rows(torch.nn.Module):
    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        optimizer: Optimizer | None,
        name: str | None = None,
        init: Initializer | float | None = None,
        seed: int = 0,
        admit_after: int = 1,
        expire_after: int | None = None,
    ) -> None:
        super().__init__()
        if num_embeddings is not None and padding_idx is not None and padding_idx < 0:
            padding_idx += num_embeddings
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self.padding_idx = padding_idx
        self._tables = _job.tables()
        self.name = f"embedding_{len(self._tables.all)}" if name is None else name
        self._tables.store.init_table(
            self.name,
            embedding_dim,
            optimizer,
            num_rows=num_embeddings,
            init=init,
            padding_id=padding_idx,
            admit_after=admit_after,
            expire_after=expire_after,
            seed=seed,
        )
        self._table = Table(self.name, trains=optimizer is not None)
        self._tables.all.append(self._table)
        self._anchor = torch.empty(0, requires_grad=self._table.trains)

    @classmethod
    def from_pretrained(cls, embeddings: torch.Tensor, **options: Any) -> Self:
        """A bounded table that starts with worker 0's rows."""
        if embeddings.dim() != 2:
            raise Error(f"embeddings must be a matrix, not of shape {list(embeddings.shape)}")
        module = cls(*embeddings.shape, **options)
        module.write(torch.arange(len(embeddings)), embeddings)
        return module

    def write(self, ids: torch.Tensor, rows: torch.Tensor) -> None:
        """Sets a row for each id. Every worker calls it, and worker 0's rows count."""
        self._tables.store.write_rows(self.name, _on_host(rows), _on_host(ids))
        self._tables.forget_rows()

    def read(self, ids: torch.Tensor) -> torch.Tensor:
        """A copy of those rows, as training would read them."""
        rows = torch.from_numpy(self._tables.store.pull_rows(self.name, _on_host(ids)))
        return rows.to(ids.device) if isinstance(ids, torch.Tensor) else rows

    def set_rate(self, rate: float) -> None:
        """Changes the learning rate. Every worker calls it."""
        self._tables.store.set_rate(self.name, rate)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freezes or thaws the table. A parent's call does not reach it: rows are no parameter."""
        self._anchor.requires_grad_(requires_grad and self._table.trains)
        return self

    def prefetch(self, ids: torch.Tensor) -> None:
        """Starts to fetch the rows for a later call with the same ids, and changes no result.

        Between a forward pass and its backward pass, the request follows that pass's gradient.
        """
        self._tables.prefetch(self._table, self._checked(ids).cpu(), self._infers())

    def _infers(self) -> bool:
        return self._table.trains and not self.training

    def _checked(self, ids: torch.Tensor) -> torch.Tensor:
        if not isinstance(ids, torch.Tensor) or ids.is_floating_point():
            kind = ids.dtype if isinstance(ids, torch.Tensor) else type(ids).__name__
            raise Error(f"the ids for '{self.name}' must be a tensor of integers, not {kind}")
        return ids

    def _read(self, ids: torch.Tensor) -> torch.Tensor:
        return self._tables.read(self._table, ids, self._infers())

    def _lookup(self, ids: torch.Tensor) -> torch.Tensor:
        if self._anchor.requires_grad and torch.is_grad_enabled():
            return _Lookup.apply(self._anchor, self, self._checked(ids))
        return self._read(self._checked(ids).cpu()).to(ids.device)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, name={self.name!r}"

    def __getstate__(self) -> NoReturn:
        raise Error(
            f"the rows of '{self.name}' are on the pservers, so its module cannot be copied or "
            "pickled: save the model's state_dict, and the tables with cleave.torch.save"
        )


class Embedding(_Rows):
    """As `torch.nn.Embedding`. With `num_embeddings=None` it takes any 64-bit id.

    Every worker makes the same tables in the same order. The pservers run `optimizer` on the rows
    at the end of each backward pass; with None the table is frozen. The other options are those of
    `cleave.table`.
    """

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self._lookup(ids)


class EmbeddingBag(_Rows):
    """As `torch.nn.EmbeddingBag`, with the options of `Embedding`."""

    def __init__(
        self,
        num_embeddings: int | None,
        embedding_dim: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise Error(f"mode must be 'sum', 'mean' or 'max', not {mode!r}")
        super().__init__(num_embeddings, embedding_dim, **options)
        self.mode = mode
        self.include_last_offset = include_last_offset

    def forward(
        self,
        ids: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        rows = self._lookup(ids).reshape(-1, self.embedding_dim)
        places = torch.arange(len(rows), device=ids.device).reshape(ids.shape)
        padding = None
        if self.padding_idx is not None and (is_padding := ids == self.padding_idx).any():
            padding = int(places[is_padding][0])
            places = places.masked_fill(is_padding, padding)
        return torch.nn.functional.embedding_bag(
            places,
            rows,
            None if offsets is None else offsets.long(),
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )


def prefetch(ids_by_module: Mapping[Embedding | EmbeddingBag, torch.Tensor]) -> None:
    """`prefetch` on each module, so that their next lookups share one round trip."""
    for module, ids in ids_by_module.items():
        module.prefetch(ids)
