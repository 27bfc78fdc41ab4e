"""The names of a run's users and items, which `cleave recommend` needs beside the model."""

import argparse
import json

import cleave
from cleave import _core
from cleave._drafts import drafting
from cleave.cli._arguments import given
from cleave.cli._data import READING, pipe_among
from cleave.cli._run_folder import RunFolder
from cleave.data.histories import read_pairs

RETRIEVERS = ("two_tower", "mf")


def user_and_item(schema: cleave.Schema) -> tuple[int | None, int]:
    """Their places among the categorical columns, as a model of `RETRIEVERS` takes them."""
    *others, item = cleave.models.Features.of(schema).subjects
    return others[0] if others else None, item


def arranged(schema: cleave.Schema, args: argparse.Namespace) -> cleave.Schema:
    """With the user's column first and the item's last, if options or their names tell them."""
    saved = json.loads(schema.to_json())
    columns = saved["columns"]
    places = [
        place
        for place, column in enumerate(columns)
        if column["role"] == "categorical" and "context" not in column
    ]

    def is_among(place: int, named: str | None, usual: list[str]) -> bool:
        return _core.column_key(columns[place]["name"]) in (
            [_core.column_key(named)] if named else usual
        )

    users, items = _core.usual_names()
    order = sorted(
        places, key=lambda p: is_among(p, args.item, items) - is_among(p, args.user, users)
    )
    for place, column in zip(places, [columns[each] for each in order], strict=True):
        columns[place] = column
    return cleave.Schema.from_json(json.dumps(saved))


def describe(schema: cleave.Schema) -> str:
    user, item = user_and_item(schema)
    who = "none" if user is None else schema.categorical[user]
    return f"user: {who}, item: {schema.categorical[item]} (--user and --item name others)"


def save(
    folder: RunFolder,
    model: str,
    log: cleave.Histories | None,
    schema: cleave.Schema,
    args: argparse.Namespace,
) -> None:
    if log is None:
        if model not in RETRIEVERS or pipe_among(args.data) or args.follow:
            return
        if folder.has_checkpoint() and folder.items.exists():
            return
        user, item = user_and_item(schema)
        columns = "" if user is None else schema.categorical[user], schema.categorical[item]
        # Bad lines are for training to report.
        log = read_pairs(
            args.data, schema, *columns, given(args, READING) | {"skip_bad_lines": True}
        )
    with drafting(folder.path) as draft:
        log.save(draft(folder.users.name), draft(folder.items.name))


def load(folder: RunFolder) -> cleave.Histories:
    if not folder.items.exists():
        raise cleave.Error(
            f"{folder.path} does not list its items. Train {' or '.join(RETRIEVERS)} on files, or "
            "any model on a log of events; for an older run, repeat its cleave train"
        )
    return cleave.Histories.load(folder.users, folder.items)
