"""The options that say how to read data files, and what their columns mean."""

import argparse
import os
import re
from typing import Any, get_args

from cleave import _core
from cleave.cli._arguments import WrongCall, given, spell, whole_number
from cleave.data._options import Reading, Roles, Scaling, Task, fill
from cleave.data._sources import is_topic

_SCALINGS = get_args(Scaling)
READING = tuple(Reading.__annotations__)
ROLES = tuple(Roles.__annotations__)


class Names(argparse.Action):
    """Collects names that are given apart, joined by commas, or by repeating the option."""

    def __call__(self, _: Any, namespace: Any, values: Any, option: str | None = None) -> None:
        names = [name for value in values for name in value.split(",")]
        setattr(namespace, self.dest, (getattr(namespace, self.dest) or []) + names)


class Labels(Names):
    """A sole label is a name, and several are a list."""

    def __call__(self, _: Any, namespace: Any, values: Any, option: str | None = None) -> None:
        earlier = getattr(namespace, self.dest)
        setattr(namespace, self.dest, [earlier] if isinstance(earlier, str) else earlier)
        super().__call__(_, namespace, values, option)
        labels = list(dict.fromkeys(getattr(namespace, self.dest)))
        setattr(namespace, self.dest, labels if labels[1:] else labels[0])


class ByLabel(argparse.Action):
    """Takes one value for all labels, or LABEL=VALUE for each."""

    def __call__(self, _: Any, namespace: Any, text: Any, option: str | None = None) -> None:
        pairs = [part.partition("=") for part in text.split(",")]
        value = {label: own for label, _, own in pairs} if all(all(p) for p in pairs) else text
        earlier = getattr(namespace, self.dest)
        if isinstance(value, dict) and isinstance(earlier, dict):
            value = earlier | value
        elif earlier not in (None, value):
            advice = f"for several labels, write {option} LABEL={self.metavar}"
            raise argparse.ArgumentError(self, f"got both {spell(earlier)} and {text}; {advice}")
        setattr(namespace, self.dest, value)


class Classes(argparse.Action):
    """Takes the values of all labels, or LABEL= and then that label's."""

    def __call__(self, _: Any, namespace: Any, values: Any, option: str | None = None) -> None:
        classes = getattr(namespace, self.dest)
        for value in values:
            label, _, own = value.partition("=")
            # A class can have that sign in it too, as <=50K has.
            is_named = "," in own and label.replace(" ", "_").isidentifier()
            if classes is not None and is_named != isinstance(classes, dict):
                raise argparse.ArgumentError(self, "name the label of each list, or of none")
            if is_named:
                classes = (classes or {}) | {label: own.split(",")}
            else:
                classes = (classes or []) + value.split(",")
        setattr(namespace, self.dest, classes)


def _separator(text: str) -> str:
    if re.fullmatch(r"\\(t|[0-7]{1,3}|x[0-9a-fA-F]{2}|u00[0-9a-fA-F]{2})", text):
        return text.encode().decode("unicode_escape")
    return {"tab": "\t", "space": " "}.get(text, text)


def _scaling(text: str) -> str | dict[str, str]:
    each = {column: how for column, _, how in (part.rpartition("=") for part in text.split(","))}
    if not set(each.values()) <= set(_SCALINGS) or ("" in each and text not in _SCALINGS):
        raise argparse.ArgumentTypeError(
            f"expected {', '.join(_SCALINGS)} or COLUMN=one of those, got {text!r}"
        )
    return each.get("") or each


def pipe_among(paths: list[str] | None) -> str | None:
    """The first that can be read only once."""
    return next(
        (path for path in paths or () if _core.is_pipe(os.fsencode(path).decode(errors="replace"))),
        None,
    )


def _not_a_topic(path: str) -> str:
    if is_topic(path):
        raise argparse.ArgumentTypeError(f"{path} has no end, so it can only be trained on")
    return path


def add_files(parser: argparse._ActionsContainer, option: str, use: str, **more: Any) -> None:
    meaning = f"files, folders or globs, or - for standard input, {use}"
    more.setdefault("type", _not_a_topic)
    parser.add_argument(option, nargs="+", action="extend", metavar="PATH", help=meaning, **more)


def add_reading(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("reading files", "What is not given is taken from the files.")
    add = group.add_argument
    add("--format", choices=_core.formats())
    add("--separator", type=_separator, metavar="CHAR", help="between cells; or tab, or space")
    add("--header", action=argparse.BooleanOptionalAction, help="the first row names the columns")
    add("--columns", nargs="+", action=Names, metavar="NAME", help="names, for a file without them")
    add("--decimal", choices=[".", ","], metavar="CHAR", help="the decimal mark")
    add("--list-separator", type=_separator, metavar="CHAR", help="between a cell's list items")
    add("--slot-order", choices=["slot:value", "value:slot"])
    add("--quotes", action=argparse.BooleanOptionalAction, help="quotes can enclose a cell")
    add("--encoding", metavar="NAME", help="of text that is not UTF-8")
    add("--skip-rows", type=whole_number(0), metavar="N", help="lines to pass over at the top")
    return group


def add_roles(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "column roles", "The others are inferred. Without a header, columns are 1, 2, ... or last."
    )
    group.add_argument(
        "--label",
        nargs="+",
        action=Labels,
        metavar="COLUMN",
        help="what to predict; one or several",
    )
    group.add_argument(
        "--weight",
        action=ByLabel,
        metavar="COLUMN",
        help="each sample's weight; or each label's, as in buy=price",
    )
    for option, meaning in (
        ("--categorical", "categories, which are hashed to ids"),
        ("--numeric", "numbers"),
        ("--lists", "lists of categories"),
        ("--ids", "whole numbers that are ids already"),
        ("--ignore", "not used"),
    ):
        group.add_argument(option, nargs="+", action=Names, metavar="COLUMN", help=meaning)
    group.add_argument(
        "--shared",
        action="append",
        type=lambda text: text.split(","),
        metavar="COLUMN,COLUMN",
        help="columns that share ids, such as a history and its target; once per group",
    )
    group.add_argument(
        "--task",
        action=ByLabel,
        metavar="TASK",
        help=f"{', '.join(get_args(Task))}; or each label's, as in stars=regression",
    )
    group.add_argument(
        "--classes",
        nargs="+",
        action=Classes,
        metavar="VALUE",
        help="the label's, negative first; or each label's, as in buy=left,stayed",
    )
    group.add_argument(
        "--scaling",
        type=_scaling,
        metavar="HOW",
        help=f"of numbers: {', '.join(_SCALINGS)}; or of some, as in price=log,age=none",
    )


def _values(option: Any) -> list[str]:
    if isinstance(option, str):
        return [option]
    return list(option.values() if isinstance(option, dict) else option)


def check(args: argparse.Namespace) -> None:
    """Refuses what is wrong whatever the files hold."""
    for name, value in given(args, READING).items():
        try:
            fill(_core.ReadOptions(), {name: value}).check()
        except _core.Error as error:
            raise WrongCall(f"--{name.replace('_', '-')}: {error}") from None
    for task in _values(getattr(args, "task", None) or ()):
        if task not in get_args(Task):
            raise WrongCall(f"--task: expected {', '.join(get_args(Task))}, got {task!r}")
    roles: dict[str, str] = {}
    exclusive = ("label", "weight", "categorical", "numeric", "lists", "ignore")
    for role, columns in given(args, exclusive).items():
        for column in _values(columns):
            if column and roles.setdefault(column, role) != role:
                raise WrongCall(f"--{roles[column]} and --{role} both name the column {column}")
