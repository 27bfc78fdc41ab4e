"""Datasets: batches that can be shuffled, dealt out to trainers and resumed."""

import functools
import inspect
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, Literal, Unpack

from cleave import _core
from cleave._arguments import ArgumentError
from cleave.data import _feeds, _options
from cleave.data._sources import Data, sources_of, stream_of
from cleave.values import Ragged

# What first gets a reader's batches. A trainer has no use for kept columns, and the batches for a
# function that maps them need not be the program's yet.
Taker = Literal["trainer", "loop", "map"]
# Opens a reader for a program's inputs, if it is known.
Opener = Callable[[_core.Program | None, Taker], _core.Reader]
Change = Callable[[dict[str, Any]], Mapping[Any, Any]]


def _texts(cells: Ragged) -> list[str]:
    return _core.split_text(cells.values, cells.offsets)


def _changed(
    kept: Sequence[str], changes: Sequence[Change], feed: dict[str, Any]
) -> dict[str, Any]:
    if kept:
        feed["keep"] = [_texts(feed.pop(name)) for name in kept]
    for change in changes:
        changed = change(feed)
        if not isinstance(changed, Mapping):
            raise ArgumentError(
                f"map: the function must return a feed, not {type(changed).__name__}"
            )
        feed = dict(changed)
    return feed


def _changed_for(
    program: _core.Program, kept: Sequence[str], changes: Sequence[Change], feed: dict[str, Any]
) -> dict[str, Any]:
    """Without what was read only for the changes' sake."""
    spare = {name for name in (*feed, "keep") if name not in program}
    return {
        name: value for name, value in _changed(kept, changes, feed).items() if name not in spare
    }


class Dataset:
    """Batches for `Trainer.train` and `Trainer.evaluate`, which give each trainer its share.

    `cleave.dataset` and `Schema.dataset` make one. A plain loop over it gives all the batches of
    the first pass, as feeds; `batches` gives one trainer's, of any pass.
    """

    def __init__(
        self,
        open_for: Opener,
        order: _core.Order,
        kept: Sequence[str] = (),
        changes: Sequence[Change] = (),
    ) -> None:
        self._open_for = open_for
        self._order = order
        self._kept = kept
        self._changes = changes
        self._program: _core.Program | None = None
        self._first = self._open(None, "loop")

    def _open(self, program: _core.Program | None, taker: Taker) -> _core.Reader:
        self._latest = self._open_for(program, "map" if self._changes else taker)
        return self._latest

    def map(self, function: Change) -> "Dataset":
        """A dataset of `function(feed)` for each feed. It is dealt out and resumed as this is."""
        if not callable(function):
            raise ArgumentError(f"map: expected a function, got {type(function).__name__}")
        return Dataset(self._open_for, self._order, self._kept, [*self._changes, function])

    def batch_source(self, program: _core.Program | None = None) -> _core.Reader:
        """A new reader, whose batches have the inputs of this program, with its types."""
        self._program = program or self._program
        reader = self._open(program, "trainer")
        if self._changes and program is not None:
            reader.map(functools.partial(_changed_for, program, self._kept, self._changes), program)
        return reader

    def batches(
        self,
        rank: int = 0,
        world_size: int = 1,
        *,
        epoch: int = 0,
        first_batch: int = 0,
        program: _core.Program | None = None,
    ) -> Iterator[dict[str, Any]]:
        """One trainer's feeds in one pass, from its batch number `first_batch` on.

        They are read for `program`, or else for the one that was last trained on this dataset.
        """
        if self.is_stream and first_batch:
            raise _core.Error("a stream's batches have no numbers; Trainer.train keeps its place")
        feeds = self._feeds(program, (epoch, rank, world_size, first_batch))
        if first_batch == 0:
            _shares[feeds] = (self, rank, world_size)
        return feeds

    def _feeds(
        self, program: _core.Program | None, place: tuple[int, int, int, int]
    ) -> Generator[dict[str, Any], None, None]:
        is_guess = program is None and self._first.is_guess()
        # A schema needs no program, and may fill more inputs than the last one had.
        program = self._program if is_guess else program
        reader = self._open(program, "loop")
        reader.start(*place)
        try:
            while (feed := reader.next()) is not None or self.is_stream:
                if feed is not None:
                    changed = _changed(self._kept, self._changes, dict(feed))
                    yield _feeds.GuessedFeed(changed, feed, reader) if is_guess else changed
        finally:
            reader.end_pass()

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for feed in self.batches():
            _feeds.refuse_repeats()
            yield feed

    @functools.cached_property
    def identity(self) -> str:
        """Equal for the same samples in the same order, wherever the files lie."""
        return self._first.identity()

    @functools.cached_property
    def estimated_rows(self) -> int:
        """The samples of one pass, over all trainers. For large text files it is an estimate."""
        return self._first.estimated_rows()

    @property
    def is_stream(self) -> bool:
        """Whether it has no end, as a topic and a followed folder have none."""
        return bool(self._first.stream_name())

    @property
    def is_shuffled(self) -> bool:
        return self._order.shuffle > 0

    @property
    def skipped(self) -> int:
        """The bad lines that this trainer has skipped in its latest pass."""
        return self._latest.skipped()

    @property
    def unknown_columns(self) -> list[str]:
        """Those that lines of the latest pass named, and that inference never saw."""
        return self._latest.unknown_columns()


_shares: weakref.WeakKeyDictionary[object, tuple[Dataset, int, int]] = weakref.WeakKeyDictionary()


def whole_of(batches: object, rank: int, world_size: int) -> Dataset | None:
    """The dataset, if these are that trainer's share of it, and none has been read."""
    if (
        not inspect.isgenerator(batches)
        or inspect.getgeneratorstate(batches) != inspect.GEN_CREATED
    ):
        return None
    share = _shares.get(batches)
    return share[0] if share and share[1:] == (rank, world_size) else None


def _array_dataset(arrays: Mapping[str, Any], order: _core.Order) -> Dataset:
    held = {}
    for name, value in arrays.items():
        try:
            held[name] = value if isinstance(value, Ragged) else _core.to_numpy(value)
        except ValueError:
            raise _core.Error(
                f"input {name!r}: lists of different lengths go in a cleave.Ragged"
            ) from None
    return Dataset(
        lambda program, taker: _core.array_dataset(
            held, order, None if taker == "map" else program
        ),
        order,
    )


def dataset(
    paths: Data,
    *,
    inputs: Mapping[str, _options.Columns] | None = None,
    **options: Unpack[_options.DatasetOptions],
) -> Dataset:
    """Batches for a program of your own.

    Args:
        paths: files, folders, globs or a pipe; a frame, an Arrow table or an array; a Kafka topic;
            or, without `inputs`, a dict with one whole array for each input.
        inputs: the columns that fill each input, from left to right. A float32 input takes numbers
            as they are written, an int64 input takes hashed categories, and "label" the label.
        options: `batch_size`, `shuffle`, `seed`, and the others of docs/data.md.
    """
    _options.check_names(options, _options.DatasetOptions)
    order = _options.order_of(options)
    if inputs is None and isinstance(paths, Mapping):
        _options.check_names(options, _options.Order)
        return _array_dataset(paths, order)
    if not isinstance(inputs, Mapping):
        raise ArgumentError(
            "say which columns fill each input, as in inputs={'ids': ['user', 'item'], 'label': "
            "'click'}; or have them inferred with cleave.Schema.infer(paths).dataset(paths)"
        )
    scaling = options.get("scaling")
    scalings = scaling.values() if isinstance(scaling, Mapping) else [scaling]
    if any(each in ("auto", "standard") for each in scalings):
        raise _core.Error(
            "this scaling would differ between training and test data; a cleave.Schema keeps it"
        )
    columns = {name: _options.names(each, f"input {name!r}") for name, each in inputs.items()}
    roles = _options.fill(_core.Roles(), options)
    read = _options.fill(_core.ReadOptions(), options)
    stream = stream_of(paths, options)
    sources = stream.first_events(1) if stream else sources_of(paths)
    return Dataset(
        lambda program, taker: _core.selected_dataset(
            sources, stream, columns, roles, read, order, program, taker != "map"
        ),
        order,
    )
