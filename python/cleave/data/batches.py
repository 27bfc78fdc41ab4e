"""Datasets: batches that can be shuffled, dealt out to trainers and resumed."""

import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, Unpack

from cleave import _core
from cleave._arguments import ArgumentError
from cleave.data import _options
from cleave.data._sources import Data, sources_of
from cleave.values import Ragged

Reader = _core.TextDataset | _core.ArrayDataset


def _texts(cells: Ragged) -> list[str]:
    text = cells.values.tobytes()
    return [text[start:end].decode() for start, end in itertools.pairwise(cells.offsets.tolist())]


class Dataset:
    """Batches for `Trainer.train` and `Trainer.evaluate`, which give each trainer its share.

    `cleave.dataset` and `Schema.dataset` make one. A plain loop over it gives all the batches of
    the first pass, as feeds; `batches` gives one trainer's, of any pass.
    """

    def __init__(
        self, open_for: Callable[[_core.Program | None], Reader], kept: Sequence[str] = ()
    ) -> None:
        self._open_for = open_for
        self._kept = kept
        self._first = self._latest = open_for(None)

    def batch_source(self, program: _core.Program | None = None) -> _core.BatchSource:
        """A new reader, whose batches have the inputs of this program, with its types."""
        self._latest = self._open_for(program)
        return self._latest

    def batches(
        self, rank: int = 0, world_size: int = 1, *, epoch: int = 0, first_batch: int = 0
    ) -> Iterator[dict[str, Any]]:
        """One trainer's feeds in one pass, from its batch number `first_batch` on."""
        feeds = self._feeds(rank, world_size, epoch, first_batch)
        if first_batch == 0:
            _shares[feeds] = (self, rank, world_size)
        return feeds

    def _feeds(
        self, rank: int, world_size: int, epoch: int, first_batch: int
    ) -> Generator[dict[str, Any], None, None]:
        source = self.batch_source()
        source.start(epoch, rank, world_size, first_batch)
        while (feed := source.next()) is not None:
            if self._kept:
                feed["keep"] = [_texts(feed.pop(name)) for name in self._kept]
            yield feed

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self.batches()

    @functools.cached_property
    def identity(self) -> str:
        """Equal for the same samples in the same order, wherever the files lie."""
        return self._first.identity()

    @functools.cached_property
    def estimated_rows(self) -> int:
        """The samples of one pass, over all trainers. For large text files it is an estimate."""
        return self._first.estimated_rows()

    @property
    def skipped(self) -> int:
        """The bad lines that this trainer has skipped in its latest pass."""
        return self._latest.skipped()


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
    return Dataset(lambda program: _core.array_dataset(held, order, program))


def dataset(
    paths: Data,
    *,
    inputs: Mapping[str, _options.Columns] | None = None,
    **options: Unpack[_options.DatasetOptions],
) -> Dataset:
    """Batches for a program of your own.

    Args:
        paths: files, folders or globs; a pandas frame, an Arrow table or an array; or, without
            `inputs`, a dict with one whole array for each input.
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
    if options.get("scaling") in ("auto", "standard"):
        raise _core.Error(
            "this scaling would differ between training and test data; a cleave.Schema keeps it"
        )
    columns = {name: _options.names(each, f"input {name!r}") for name, each in inputs.items()}
    sources = sources_of(paths)
    roles = _options.fill(_core.Roles(), options)
    read = _options.fill(_core.ReadOptions(), options)
    return Dataset(
        lambda program: _core.selected_dataset(sources, columns, roles, read, order, program)
    )
