"""The options of `cleave train` for a log of users, items and times."""

import argparse
from typing import Any

import cleave
from cleave.cli._arguments import WrongCall, given
from cleave.cli._data import READING, ROLES
from cleave.cli._run_folder import RunFolder
from cleave.data.histories import read_log

COLUMNS = ("user", "item", "time")
_OF_SAMPLES = ("test", "test_fraction", "group", *ROLES)
_OF_ITEMS = ("categorical", "lists")  # which say whether their column holds lists
_SEQUENCE_MODELS = ("sasrec", "bst", "hstu")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "a log of events",
        "For a model that guesses each user's next item. Columns with usual names need no option.",
    ).add_argument
    add("--user", metavar="COLUMN", help="who")
    add("--item", metavar="COLUMN", help="had which item, or which list of items")
    add("--time", metavar="COLUMN", help="and when (default: in the order of the files)")


def is_asked(args: argparse.Namespace) -> bool:
    if args.model == "mf" or (args.model == "two_tower" and given(args, _OF_SAMPLES)):
        return args.time is not None
    if given(args, COLUMNS):
        return True
    if args.init_from and RunFolder(args.init_from).job.is_file():
        return RunFolder(args.init_from).log_columns() is not None
    return args.model in _SEQUENCE_MODELS and not given(args, ["label", "shared"])


def check(args: argparse.Namespace) -> None:
    if not args.is_log:
        return
    if args.model not in (None, *_SEQUENCE_MODELS, "two_tower"):
        raise WrongCall(
            f"--model {args.model} does not learn from a log of events: take "
            f"{', '.join(_SEQUENCE_MODELS)} or two_tower, or leave out --user, --item and --time"
        )
    for option in given(args, _OF_SAMPLES):
        if option in _OF_ITEMS:
            continue
        raise WrongCall(
            f"--{option.replace('_', '-')} is not for a log of events, which has only a user, an "
            "item and a time, and is tested on each user's last event. To rank by a label, give "
            "--label and, for a history, --shared item,history"
        )


def columns_of(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `Histories.read` that are about columns."""
    told = bool(args.lists) if given(args, _OF_ITEMS) else None
    return given(args, COLUMNS) | {"lists": told}


def read_for(folder: RunFolder, args: argparse.Namespace) -> cleave.Histories:
    """--data, which may have only users, as that run read its own log."""
    lists = False if folder.read_settings().get("categorical") else None
    columns = folder.log_columns() or ("", "", "")
    return read_log(args.data, columns, given(args, READING), lenient=True, lists=lists)


def read(args: argparse.Namespace, origin: RunFolder | None) -> cleave.Histories:
    """With --init-from, the columns are by default those of that run."""
    if origin and not (columns := origin.log_columns()):
        raise WrongCall(f"{origin.path} was not trained on a log of events")
    if origin and columns and columns[0] != columns[1] and not given(args, COLUMNS):
        vars(args).update(zip(COLUMNS, columns, strict=True))
    log = cleave.Histories.read(args.data, **columns_of(args), **given(args, READING))
    for option, names in given(args, _OF_ITEMS).items():
        if [name.lower() for name in names] != [log.columns[1].lower()]:
            raise WrongCall(f"in a log, --{option} can name only the items, {log.columns[1]}")
    if not (log.ends - log.starts > 1).any():
        raise cleave.Error(
            f"no user of {args.data[0]} has two events, so there is no next item to learn"
        )
    return log


def describe(log: cleave.Histories) -> str:
    user, item, time = log.columns
    if user == item:
        return f"{log}, with a user and then its items on each line"
    order = f"time: {time}" if time else "in the order of the files"
    return f"{log}\nuser: {user or 'one on each line'}, item: {item}, {order}"
