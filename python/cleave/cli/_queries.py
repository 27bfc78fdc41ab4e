"""Turns a run and a file of users into vectors, for `cleave recommend`."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

import cleave
from cleave import retrieval
from cleave.cli import _catalog, _data, _events
from cleave.cli._arguments import WrongCall, given
from cleave.cli._run_folder import RunFolder
from cleave.data.histories import width_in

_BATCH_SIZE = 16_384

# Some users' names, their queries, and what they have had among the run's items.
Asked = tuple[list[str], Any, tuple[Any, Any, Any]]


def vectors_and_queries(
    args: argparse.Namespace, folder: RunFolder, known: cleave.Histories
) -> tuple[Any, Iterator[Asked]]:
    """The vectors of the known items, and the queries of --data."""
    return (_of_events if folder.log_columns() else _of_columns)(args, folder, known)


class Finder:
    """Finds ids among some others."""

    def __init__(self, ids: Any) -> None:
        self._order = np.append(np.argsort(ids), -1)
        self._sorted = ids[self._order[:-1]]

    def places_of(self, ids: Any) -> Any:
        """-1 for one that is not there."""
        first, end = (np.searchsorted(self._sorted, ids, side) for side in ("left", "right"))
        return self._order[np.where(end > first, first, -1)]


def _runs_of(known: cleave.Histories, places: Any) -> tuple[Any, Any]:
    """The starts and ends of these users' events. A new user has none."""
    return np.append(known.starts, 0)[places], np.append(known.ends, 0)[places]


def _tell_of_new(count: int) -> None:
    if count:
        print(
            f"users that the run does not know, who get what suits anyone: {count:,}",
            file=sys.stderr,
        )


def fetcher(folder: RunFolder, *names: str) -> retrieval.Fetcher:
    save = cleave.Checkpoint(folder.checkpoint).path
    predictors = {name: cleave.Predictor(save, name, threads=None) for name in names}

    def fetch(feed: Mapping[str, Any], name: str) -> Any:
        return predictors[name].predict(feed)[name]

    return fetch


def _of_events(
    args: argparse.Namespace, folder: RunFolder, known: cleave.Histories
) -> tuple[Any, Iterator[Asked]]:
    log, had = known, known.events
    if args.data:
        log = _events.read_for(folder, args)
        if log.columns[1]:
            had = Finder(known.item_ids).places_of(log.item_ids)[log.events]
        else:
            places = Finder(known.user_ids).places_of(log.user_ids)
            _tell_of_new((places < 0).sum())
            starts, ends = _runs_of(known, places)
            log = dataclasses.replace(
                known, users=log.users, user_ids=log.user_ids, starts=starts, ends=ends
            )
    fetch = fetcher(folder, "states", "item")
    batches = retrieval.queries_of(fetch, width_in(cleave.Program.load(folder.program)), log)
    asked = (
        (some.users.to_pylist(), queries, (had, some.starts, some.ends))
        for some, queries in batches
    )
    return retrieval.item_vectors(fetch, known.item_ids), asked


def _of_columns(
    args: argparse.Namespace, folder: RunFolder, known: cleave.Histories
) -> tuple[Any, Iterator[Asked]]:
    """For a model whose query is made from the columns of a sample."""
    schema = folder.read_schema()
    user, item = _catalog.user_and_item(schema)
    if folder.read_settings()["model"] == "mf":
        # Its other terms are the same for all of a user's items.
        save = cleave.Checkpoint(folder.checkpoint)
        vectors = np.hstack(
            [_learnt(save, table, known.item_ids) for table in ("item", "item_bias")]
        )
        needed = [user]

        def query(feed: dict[str, Any]) -> Any:
            rows = _learnt(save, "user", feed["ids"][:, user].copy())
            return np.pad(rows, [(0, 0), (0, 1)], constant_values=1)
    else:
        fetch = fetcher(folder, "query", "item")
        vectors = retrieval.item_vectors(fetch, known.item_ids, len(schema.categorical))
        needed = None

        def query(feed: dict[str, Any]) -> Any:
            return fetch(feed, "query")

    name = None if user is None else schema.categorical[user]
    if (
        needed is None
        and not args.data
        and (schema.categorical[2:] or schema.numeric or schema.lists)
    ):
        raise WrongCall("this run's query has more columns than the user, so it needs --data")
    spare = [schema.categorical[item]] if needed is None else None
    return vectors, _rows(args, known, _lenient(schema, name, spare), name, user, query)


def _learnt(save: cleave.Checkpoint, table: str, ids: Any) -> Any:
    """The rows as predicting reads them, with zeros for an id that has none."""
    return save.read(table, ids) * np.isin(ids, save.ids(table))[:, None]


def _lenient(schema: cleave.Schema, user: str | None, spare: list[str] | None) -> cleave.Schema:
    """A file need not have the spare columns: by default, all but the user's."""
    saved = json.loads(schema.to_json())
    for column in saved["columns"]:
        if column["name"] != user if spare is None else column["name"] in spare:
            column["optional"] = True
    return cleave.Schema.from_json(json.dumps(saved))


def _rows(
    args: argparse.Namespace,
    known: cleave.Histories,
    schema: cleave.Schema,
    name: str | None,
    user: int | None,
    query: Any,
) -> Iterator[Asked]:
    import pyarrow as pa

    if not args.data and name is None:
        raise WrongCall("this run has no column of users, so it needs --data with the queries")
    data = schema.dataset(
        args.data or pa.table({name: known.users}),
        batch_size=_BATCH_SIZE,
        labelled=False,
        keep=[name] if name else [],
        **given(args, _data.READING),
    )
    finder, rows, new = Finder(known.user_ids), 0, 0
    for feed in data.batches():
        count = len(feed["ids"])
        if user is None:
            names, places = [str(rows + i + 1) for i in range(count)], np.full(count, -1)
        else:
            names, places = feed.pop("keep")[0], finder.places_of(feed["ids"][:, user])
            new += (places < 0).sum()
        rows += count
        yield names, query(feed), (known.events, *_runs_of(known, places))
    _tell_of_new(new)
