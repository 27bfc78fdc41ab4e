"""Modules whose rows live on the pservers."""

from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, Self

import torch

from cleave._core import Error, Initializer, Optimizer
from cleave.torch import _job, _state
from cleave.torch._tables import Table, make_anchor
from cleave.torch._tracing import refuse_tracing

_HOST = torch.device("cpu")


def _on_host(value: Any) -> Any:
    return value.cpu() if isinstance(value, torch.Tensor) else value


def _as(rows: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """`to` is slow to find that it has nothing to do."""
    return rows if rows.dtype is dtype and rows.device == device else rows.to(device, dtype)


def _accumulates_into(leaf: torch.autograd.graph.Node) -> bool:
    """Not so in `autograd.grad`, nor in a `backward` whose `inputs` leave the leaf out."""
    try:
        return bool(torch._C._will_engine_execute_node(leaf))
    except RuntimeError:  # which is its answer for a leaf that autograd.grad is asked about
        return False


class _Lookup(torch.autograd.Function):
    """The anchor takes the place of the rows in the graph, and its gradient is 0."""

    @staticmethod
    def forward(context: Any, anchor: torch.Tensor, module: "_Rows", ids: torch.Tensor) -> Any:
        context.module = module
        context.save_for_backward(on_host := ids.cpu())
        rows = _as(module._read(on_host, context), ids.device, anchor.dtype)
        module._table.awaits_backward.add(context)
        return rows

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        module = context.module
        table, anchor = module._table, module.anchor
        table.awaits_backward.discard(context)
        context.fetched = None
        if _accumulates_into(context.next_functions[0][0]):
            table.anchor = anchor  # which `to` may have replaced
            rows = _as(
                gradient.detach() if gradient.requires_grad else gradient, _HOST, torch.float32
            )
            module._tables.add_gradient(table, *context.saved_tensors, rows)
        return torch.zeros_like(anchor), None, None


class _Rows(torch.nn.Module):
    _version = 2  # from which on a state_dict has an entry for the table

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
        max_rows: int | None = None,
        table_dtype: str | torch.dtype = "float32",
        sparse: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if num_embeddings is not None and padding_idx is not None and padding_idx < 0:
            padding_idx += num_embeddings
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self.padding_idx = padding_idx
        self.sparse = sparse
        self.anchor = make_anchor(device, dtype).requires_grad_(optimizer is not None)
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
            dtype=str(table_dtype).removeprefix("torch."),
            max_rows=max_rows,
            seed=seed,
        )
        trains = optimizer is not None
        self._table = Table(self.name, num_embeddings, embedding_dim, trains, sparse, self.anchor)
        self._tables.add(self._table)

    @classmethod
    def from_pretrained(
        cls, embeddings: torch.Tensor, freeze: bool = False, **options: Any
    ) -> Self:
        """A bounded table that starts with worker 0's rows. A frozen one needs no `optimizer`."""
        if embeddings.dim() != 2:
            raise Error(f"embeddings must be a matrix, not of shape {list(embeddings.shape)}")
        options.setdefault("device", embeddings.device)
        if freeze:
            options.setdefault("optimizer", None)
        module = cls(*embeddings.shape, **options)
        module.write(torch.arange(len(embeddings)), embeddings)
        return module.requires_grad_(False) if freeze else module

    def write(self, ids: torch.Tensor, rows: torch.Tensor) -> None:
        """Sets a row for each id. Every worker calls it, and worker 0's rows count."""
        self._tables.settled_store().write_rows(self.name, _on_host(rows), _on_host(ids))
        self._table.note_change(restores=True)

    def read(self, ids: torch.Tensor) -> torch.Tensor:
        """A copy of those rows, as training would read them."""
        self._refuse_tracing()
        self._table.check_has_rows()
        rows = torch.from_numpy(self._tables.settled_store().pull_rows(self.name, _on_host(ids)))
        return rows.to(ids.device) if isinstance(ids, torch.Tensor) else rows

    def set_rate(self, rate: float) -> None:
        """Changes the learning rate. Every worker calls it."""
        self._tables.settled_store().set_rate(self.name, rate)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, torch.nn.Parameter]]:
        # DDP asks each module for its own, and would wait for a table that a pass leaves out.
        for name, each in super().named_parameters(prefix, recurse, remove_duplicate):
            if recurse or each is not self.anchor:
                yield name, each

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

    def _read(self, ids: torch.Tensor, node: object = None) -> torch.Tensor:
        return self._tables.read(self._table, ids, self._infers(), node)

    def _trains(self) -> bool:
        return self._table.trains and bool(self.anchor.requires_grad)

    def _refuse_tracing(self) -> None:
        refuse_tracing(f"the table '{self.name}'", "; cleave.torch.to_local(model) can be")

    def _lookup(self, ids: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self._lookup)(ids)
        self._refuse_tracing()
        if self._trains() and torch.is_grad_enabled():
            return _Lookup.apply(self.anchor, self, self._checked(ids))
        return self._read(self._checked(ids).cpu()).to(ids.device, self.anchor.dtype)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)  # what a subclass has added
        del destination[prefix + "anchor"]
        self._refuse_tracing()
        key, value = _state.entry_of(self._tables, self._table, destination)
        destination[prefix + key] = value

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        rest = dict(state)
        rows, stamp = (rest.pop(prefix + key, None) for key in (_state.ROWS, _state.STAMP))
        rest.pop(prefix + "anchor", None)
        super()._load_from_state_dict(rest, prefix, metadata, strict, missing, unexpected, errors)
        if prefix + "anchor" in missing:
            missing.remove(prefix + "anchor")
        shape = (self.num_embeddings, self.embedding_dim)
        if rows is not None and tuple(rows.shape) != shape:
            errors.append(
                f"size mismatch for {prefix}{_state.ROWS}: the state_dict has {tuple(rows.shape)}, "
                f"and the table '{self.name}' has {shape}"
            )
        elif rows is not None:
            self._tables.write_all(self._table, rows)
        elif stamp is not None or metadata.get("version") == 1:
            _state.expect_rows(self._tables, self._table, stamp)
        else:
            missing.append(prefix + _state.ROWS)

    def __prepare_scriptable__(self) -> NoReturn:
        raise Error(f"the table '{self.name}' cannot be scripted; cleave.torch.to_local(model) can")

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, name={self.name!r}"

    def __getstate__(self) -> NoReturn:
        raise Error(
            f"the rows of '{self.name}' are on the pservers, so its module cannot be copied or "
            "pickled: use the model's state_dict, cleave.torch.save or cleave.torch.to_local"
        )


class Embedding(_Rows):
    """As `torch.nn.Embedding`. With `num_embeddings=None` it takes any 64-bit id.

    Every worker makes the same tables in the same order. The pservers run `optimizer` on the rows
    at the end of each backward pass; with None the table is frozen. Only the rows that were looked
    up change, whatever `sparse` says. `dtype` is that of the result, and `table_dtype` that of the
    rows as stored. The other options are those of `cleave.table`.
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
