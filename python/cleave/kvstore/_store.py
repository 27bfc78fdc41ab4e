"""The store that users hold."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from cleave import _core
from cleave._core import CollectiveOp, Error, Initializer, Optimizer, StoreKind
from cleave._membership import Member, job_of
from cleave.cluster import Cluster, Path, or_default
from cleave.kvstore import _arrays, _collectives
from cleave.kvstore._handle import Handle, joined
from cleave.kvstore._keys import Key, Send, name_of

Keys = str | int | Sequence[str | int]

_KINDS = {"device": StoreKind.local} | {kind.name: kind for kind in StoreKind}


def _for_each(keys: Sequence[object], given: Any, what: str) -> Sequence[Any]:
    if given is None:
        return [None] * len(keys)
    if not isinstance(given, list | tuple) or len(given) != len(keys):
        raise Error(f"{len(keys)} keys need {what} to be a list of {len(keys)}")
    return given


class KVStore(Member):
    """Named float32 arrays on the pservers. Its calls take the arrays of any DLPack library.

    The kinds `local` and `device` live in this process. In `dist_sync`, a key is updated once with
    the sum of every worker's next push; in `dist_async`, with each push as it arrives. With no
    `cluster`, the environment says where those two are.

    `init`, pushes and pulls also take a list of keys, with a list for each other argument;
    `set_rate` takes one rate for a list of keys.

    A call has read its arguments by the time it returns. Every worker makes the joint calls:
    `init`, `init_table`, `set_optimizer`, `set_rate`, `write_rows`, `barrier`, `save` and `load`.
    """

    def __init__(self, kind: str = "local", *, cluster: Cluster | None = None) -> None:
        if not isinstance(kind, str) or kind not in _KINDS:
            raise Error(f"a KVStore's kind is one of {', '.join(_KINDS)}, not {kind!r}")
        job = None
        if _KINDS[kind] is not StoreKind.local:
            cluster = or_default(cluster, Cluster.from_environment)
            job = _core.Job(cluster.compiled(), 1) if cluster.is_local else job_of(cluster)
        elif cluster is not None:
            raise Error(f"a {kind} store has no cluster: use dist_sync or dist_async")
        self.type = kind
        self._gpus: dict[str, int | None] = {}
        self._core = _core.KVStore(_KINDS[kind], job)
        super().__init__(self._core)

    @property
    def rank(self) -> int:
        return self._core.rank()

    @property
    def num_workers(self) -> int:
        return self._core.num_workers()

    def __contains__(self, key: str | int) -> bool:
        return self._core.contains(name_of(key))

    def init(self, key: Keys, value: Any) -> None:
        """Worker 0's value counts. A key is initialized once, and is pulled to the same device."""
        keys, values = [key], [value]
        if isinstance(key, list | tuple):
            keys, values = list(key), list(_for_each(key, value, "the value"))
        names = list(map(name_of, keys))
        arrays = [
            _arrays.floats(each, f"the value for '{name}'")
            for name, each in zip(names, values, strict=True)
        ]
        for name, count in Counter(names).items():
            if count > 1 or name in self:
                raise Error(f"the key '{name}' has been initialized before")
        for name, array, given in zip(names, arrays, values, strict=True):
            self._core.init(name, array)
            self._gpus[name] = _core.gpu_of(given)

    def init_table(
        self,
        key: str | int,
        dim: int,
        optimizer: Optimizer | None = None,
        *,
        num_rows: int | None = None,
        init: Initializer | float | None = None,
        padding_id: int | None = None,
        admit_after: int = 1,
        expire_after: int | None = None,
        dtype: str = "float32",
        max_rows: int | None = None,
        seed: int = 0,
    ) -> None:
        """A key that is a `cleave.table`, with an optimizer of its own."""
        self._core.init_table(
            name_of(key),
            dim,
            optimizer,
            num_rows,
            init,
            padding_id,
            admit_after,
            expire_after,
            dtype,
            max_rows,
            seed,
        )

    def set_optimizer(self, optimizer: Optimizer) -> None:
        """For all keys but tables, with fresh slots. Without one, a push replaces the value."""
        self._core.set_optimizer(optimizer)

    def set_rate(self, key: Keys, rate: float) -> None:
        """Changes the learning rate, and keeps the slots."""
        names = list(map(name_of, key if isinstance(key, list | tuple) else [key]))
        for name in names:
            self._core.shape_of(name)  # raises for an unknown key
        for name in names:
            self._core.set_rate(name, rate)

    def push(self, key: Keys, value: Any, *, row_ids: Any = None) -> None:
        """Sends an array, or the sum of a list of them, and does not wait for the update.

        With `row_ids`, the value has a row for each id, and no other row changes.
        """
        self.push_async(key, value, row_ids=row_ids)

    def push_async(self, key: Keys, value: Any, *, row_ids: Any = None) -> Handle:
        """`push`, with a handle that waits until it is applied."""
        return self._send(key, Key.push, value=value, row_ids=row_ids)

    def sit_out(self, key: Keys) -> Handle:
        """In `dist_sync`, lets the others' next push go ahead without one from this worker."""
        return self._send(key, Key.sit_out)

    def pull(self, key: Keys, out: Any = None) -> Any:
        """The value after this worker's earlier pushes: in each `out`, or in a new array."""
        return self.pull_async(key, out).wait()

    def pull_async(self, key: Keys, out: Any = None) -> Handle:
        return self._send(key, Key.pull, out=out)

    def pushpull(self, key: Keys, value: Any, out: Any = None) -> Any:
        """A push and a pull in one round trip. As in MXNet, `out` is by default the value."""
        return self.pushpull_async(key, value, out).wait()

    def pushpull_async(self, key: Keys, value: Any, out: Any = None) -> Handle:
        return self._send(key, Key.pushpull, value=value, out=value if out is None else out)

    def row_sparse_pull(self, key: Keys, out: Any = None, *, row_ids: Any) -> Any:
        """An array of the key's whole shape, with those rows and zeros for the others."""
        return self.row_sparse_pull_async(key, out, row_ids=row_ids).wait()

    def row_sparse_pull_async(self, key: Keys, out: Any = None, *, row_ids: Any) -> Handle:
        if isinstance(key, list | tuple) and _arrays.is_array(row_ids):
            row_ids = [row_ids] * len(key)
        return self._send(key, Key.row_sparse_pull, row_ids=row_ids, out=out)

    def pull_rows(
        self, key: Keys, row_ids: Any, out: Any = None, *, inference: bool = False
    ) -> Any:
        """A row for each id. With `inference`, a table reads missing rows as evaluation does."""
        return self.pull_rows_async(key, row_ids, out, inference=inference).wait()

    def pull_rows_async(
        self, key: Keys, row_ids: Any, out: Any = None, *, inference: bool = False
    ) -> Handle:
        def pull(each: Key, row_ids: object, out: object) -> Send:
            return each.pull_rows(row_ids, out, inference)

        return self._send(key, pull, row_ids=row_ids, out=out)

    def read_slot(self, key: str | int, slot: str, row_ids: Any = None) -> _arrays.Array:
        """A copy of the optimizer's state for the key, such as Adagrad's `sum`."""
        ids = None if row_ids is None else _arrays.ids(row_ids).ravel()
        value: _arrays.Array = self._core.read_slot(name_of(key), slot, ids)  # type: ignore[assignment]
        return value

    def write_rows(self, table: str | int, rows: Any, row_ids: Any) -> None:
        """Sets a row of a table for each id, and leaves the slots. Worker 0's rows count."""
        name = name_of(table)
        values = _arrays.floats(rows, f"the rows for '{name}'")
        self._core.write_rows(name, values, _arrays.ids(row_ids).ravel())

    def check_ids(self, key: str | int, row_ids: Any) -> None:
        """Raises unless the key has a row for each id."""
        self._core.check_ids(name_of(key), _arrays.ids(row_ids).ravel())

    def row_count(self, table: str | int) -> int:
        return self._core.row_count(name_of(table))

    def allreduce(self, array: Any, name: str = "unnamed", op: str = "sum", out: Any = None) -> Any:
        """The `sum` or `mean` of the workers' arrays of that name: in `out`, or a new array."""
        reduction = _collectives.reduction(op)
        return _collectives.combine(self._core, array, name, reduction, 0, out, True).wait()

    def allreduce_async(
        self, array: Any, name: str = "unnamed", op: str = "sum", out: Any = None
    ) -> Handle:
        """A small array waits for others to travel with, until `flush` or any wait on the store."""
        reduction = _collectives.reduction(op)
        return _collectives.combine(self._core, array, name, reduction, 0, out, False)

    def broadcast(self, array: Any, name: str = "unnamed", root: int = 0, out: Any = None) -> Any:
        """The array of the worker `root`: in `out`, or a new array."""
        op = CollectiveOp.broadcast
        return _collectives.combine(self._core, array, name, op, root, out, True).wait()

    def broadcast_async(
        self, array: Any, name: str = "unnamed", root: int = 0, out: Any = None
    ) -> Handle:
        op = CollectiveOp.broadcast
        return _collectives.combine(self._core, array, name, op, root, out, False)

    def flush(self) -> None:
        """Sends the small arrays that wait for others to travel with."""
        self._core.flush()

    def barrier(self) -> None:
        """Waits for all workers. A pull after it sees what all of them pushed before it."""
        self._core.barrier()

    def save(self, folder: Path, attachment: bytes = b"") -> None:
        """One checkpoint of every key with its slots. Every pserver must see the folder.

        The first worker's attachment is committed with them.
        """
        self._core.save(folder, attachment)

    def load(self, folder: Path) -> bytes:
        """Needs the keys and optimizers that were saved, on any number of workers and pservers.

        Gives the attachment.
        """
        return self._core.load(folder)

    def _send_the_rest(self) -> None:
        with contextlib.suppress(Error):  # the store is closed, or its job has ended
            self.flush()

    def _send(self, key: Keys, prepare: Callable[..., Send], **arguments: Any) -> Handle:
        if not isinstance(key, list | tuple):
            return prepare(Key(self._core, key, self._gpus, among_several=False), **arguments)()
        columns = {what: _for_each(key, given, what) for what, given in arguments.items()}
        sends = [
            prepare(
                Key(self._core, each, self._gpus, among_several=True),
                **{what: column[place] for what, column in columns.items()},
            )
            for place, each in enumerate(key)
        ]
        return joined([send() for send in sends])
