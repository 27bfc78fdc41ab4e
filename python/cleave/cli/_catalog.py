"""The names of a run's users and items, which `cleave recommend` needs beside the model."""

import argparse

import cleave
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


def save(
    folder: RunFolder,
    model: str,
    log: cleave.Histories | None,
    schema: cleave.Schema,
    args: argparse.Namespace,
) -> None:
    if log is None:
        if model not in RETRIEVERS or pipe_among(args.data):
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
