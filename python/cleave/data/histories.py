"""What each user of a log has had, for models that guess the next item."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Unpack

from cleave import _core, _storage
from cleave._drafts import drafting
from cleave.data import _options
from cleave.data._sources import Data, sources_of
from cleave.data.batches import Dataset, dataset
from cleave.data.schema import Schema

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Integers = NDArray[np.int64]


@dataclass(frozen=True, eq=False, repr=False)
class Histories:
    """The items of each user, oldest first. They are held in memory.

    Attributes:
        users, items: Arrow arrays of their names, in the order in which they first came.
        user_ids, item_ids: the ids of those.
        events: places in `items`. Those of user `u` are `events[starts[u]:ends[u]]`.
        schema, columns: how the log was read, and its columns of the user, the item and the time.
        skipped: the bad lines that were passed over.
    """

    users: Any
    items: Any
    user_ids: Integers
    item_ids: Integers
    events: Integers
    starts: Integers
    ends: Integers
    schema: Schema | None = field(default=None, kw_only=True)
    columns: tuple[str, str, str] = field(default=("", "", ""), kw_only=True)
    skipped: int = field(default=0, kw_only=True)

    @staticmethod
    def read(
        paths: Data,
        *,
        user: _options.Column = "",
        item: _options.Column = "",
        time: _options.Column = "",
        lists: bool | None = None,
        **options: Unpack[_options.Reading],
    ) -> Histories:
        """Reads a log with an event, or a list of items, on each line.

        Columns that are not named are found by their usual names. With no time, events are in the
        order of the files. `lists` says whether a cell such as a|b is a list, or one item's name.
        """
        _options.check_names(options, _options.Reading)
        named = _options.names([user, item, time], "user, item and time")
        return read_log(paths, (named[0], named[1], named[2]), options, lists=lists)

    def without_last(self, count: int) -> Histories:
        """As they were `count` events earlier. Each user keeps a first event."""
        if count < 0:
            raise _core.Error(f"count must not be negative, got {count}")
        kept = (self.starts + 1).clip(max=self.ends)
        return replace(self, ends=(self.ends - count).clip(min=kept))

    def of_users(self, places: Any) -> Histories:
        """Those of some users, by an array of their places or a slice."""
        return replace(
            self,
            users=self.users[places] if isinstance(places, slice) else self.users.take(places),
            user_ids=self.user_ids[places].copy(),
            starts=self.starts[places].copy(),
            ends=self.ends[places].copy(),
        )

    def dataset(self, program: _core.Program, **options: Unpack[_options.Order]) -> Dataset:
        """Batches for a model of `cleave.models.EVENTS`. A sample is a row of its "history"."""
        ids = self.item_ids[self.events]
        rows = _core.windows_to_learn(ids, self.starts, self.ends, width_in(program))
        # A step looks up the ids of every input, also those that only the output "item" uses.
        return dataset(rows | {"ids": rows["label"][:, :1] * 0}, **options)

    def save(self, users: str | os.PathLike[str], items: str | os.PathLike[str]) -> None:
        """As two Parquet files with an `id` and a `name`. The first has each user's `items`."""
        import pyarrow as pa
        import pyarrow.parquet

        views = pa.LargeListViewArray.from_arrays(self.starts, self.ends - self.starts, self.events)
        offsets = pa.concat_arrays([pa.array([0]), pa.array((self.ends - self.starts).cumsum())])
        had = pa.LargeListArray.from_arrays(offsets, views.flatten())
        for path, columns in (
            (_storage.path_of(users), {"id": self.user_ids, "name": self.users, "items": had}),
            (_storage.path_of(items), {"id": self.item_ids, "name": self.items}),
        ):
            with drafting(path.parent) as draft:
                pyarrow.parquet.write_table(pa.table(columns), draft(path.name))

    @staticmethod
    def load(users: str | os.PathLike[str], items: str | os.PathLike[str]) -> Histories:
        """What `save` wrote."""
        import pyarrow as pa
        import pyarrow.parquet

        def columns_of(path: str | os.PathLike[str], *names: str) -> list[Any]:
            try:
                stored = pa.BufferReader(_storage.path_of(path).read_bytes())
                table = pyarrow.parquet.ParquetFile(stored).read()
                return [table[name].combine_chunks() for name in names]
            except (OSError, KeyError, pa.ArrowException) as error:
                raise _core.Error(f"cannot read {path}: {error}") from None

        user_ids, user_names, had = columns_of(users, "id", "name", "items")
        item_ids, item_names = columns_of(items, "id", "name")
        offsets = had.offsets.to_numpy()
        return Histories(
            user_names,
            item_names,
            user_ids.to_numpy(),
            item_ids.to_numpy(),
            had.values.to_numpy(),
            offsets[:-1],
            offsets[1:],
        )

    def __len__(self) -> int:
        return len(self.user_ids)

    def __str__(self) -> str:
        events = (self.ends - self.starts).sum()
        return f"{events:,} events of {len(self):,} users and {len(self.item_ids):,} items"

    def __repr__(self) -> str:
        return f"<cleave.Histories with {self}>"


def width_in(program: _core.Program) -> int:
    """The places in a row of its input "history"."""
    width = program["history"].shape[-1] if "history" in program else None
    if width is None:
        raise _core.Error("this program has no input 'history': build it for cleave.models.EVENTS")
    return width


def read_log(
    paths: Data,
    named: tuple[str, str, str],
    options: Any,
    lenient: bool = False,
    lists: bool | None = None,
) -> Histories:
    """With `lenient`, the names are only tried first, and the log may have only users."""
    sources = sources_of(paths)
    read = _options.fill(_core.ReadOptions(), options)
    compiled, columns = _core.infer_log(sources, named, read, lenient, lists)
    return _read(sources, compiled, columns, compiled.read_options(), keeps_missing=False)


def read_pairs(paths: Data, schema: Schema, user: str, item: str, options: Any) -> Histories:
    """With the ids that the schema gives these two of its categorical columns."""
    read = _options.fill(schema._compiled.read_options(), options)
    sources = sources_of(paths, schema._of_version_1)
    return _read(sources, schema._compiled, (user, item, ""), read, keeps_missing=True)


def _read(
    sources: list[_core.Source],
    schema: _core.Schema,
    columns: tuple[str, str, str],
    read: _core.ReadOptions,
    keeps_missing: bool,
) -> Histories:
    import pyarrow as pa

    def array_of(text: Any) -> Any:
        buffers = pa.py_buffer(text.offsets), pa.py_buffer(text.values)
        return pa.LargeStringArray.from_buffers(len(text.offsets) - 1, *buffers)

    parts = _core.read_histories(sources, schema, columns, read, keeps_missing)
    return Histories(
        array_of(parts["users"]),
        array_of(parts["items"]),
        parts["user_ids"],
        parts["item_ids"],
        parts["events"],
        parts["offsets"][:-1],
        parts["offsets"][1:],
        schema=Schema(schema),
        columns=columns,
        skipped=parts["skipped"],
    )
