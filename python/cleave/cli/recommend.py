"""Print the best items of a run for each user, among those that the user has not had."""

import argparse
import json
import sys

import numpy as np

import cleave
from cleave.cli import _catalog, _data, _queries
from cleave.cli._arguments import add_json, add_run, whole_number
from cleave.cli._columns import quoted
from cleave.cli._run_folder import RunFolder

_PROBES = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    _data.add_files(
        parser, "--data", "with the users, or with their events (default: all users of the run)"
    )
    parser.add_argument(
        "--top", type=whole_number(1), default=10, metavar="N", help="(default: 10)"
    )
    parser.add_argument("--repeats", action="store_true", help="also offer what a user has had")
    parser.add_argument(
        "--index",
        nargs="?",
        type=whole_number(1),
        const=_PROBES,
        metavar="PROBES",
        help=f"for millions of items, search so many cells of an index (default: {_PROBES})",
    )
    add_json(parser)
    _data.add_reading(parser)


def run(args: argparse.Namespace) -> None:
    _data.check(args)
    folder = RunFolder.trained(args.run_folder)
    known = _catalog.load(folder)
    vectors, asked = _queries.vectors_and_queries(args, folder, known)
    index = cleave.ItemIndex(vectors, probes=args.index)
    lists = []
    for users, queries, had in asked:
        top = index.search(
            queries, min(args.top, max(len(vectors), 1)), None if args.repeats else had
        )
        counts = (top.places >= 0).sum(axis=1).tolist()
        names = known.items.take(top.places[top.places >= 0]).to_pylist()
        ends = np.cumsum(counts).tolist()
        if not args.json:
            users, names = quoted(users), quoted(names)
        rows = [names[end - count : end] for end, count in zip(ends, counts, strict=True)]
        if args.json:
            lists += [
                {"user": user, "items": items, "scores": scores[: len(items)]}
                for user, items, scores in zip(
                    users, rows, top.scores.astype(float).round(6).tolist(), strict=True
                )
            ]
        else:
            sys.stdout.writelines(
                "\t".join([user, *items]) + "\n" for user, items in zip(users, rows, strict=True)
            )
    if args.json:
        print(json.dumps({"recommendations": lists}))
