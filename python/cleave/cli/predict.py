"""Print a run's prediction for each sample of some files, in their order."""

import argparse
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import cleave
from cleave import _core
from cleave.cli import _data
from cleave.cli._arguments import MEMORY, WrongCall, add_json, add_memory, add_run, given
from cleave.cli._columns import print_columns, quoted
from cleave.cli._run_folder import RunFolder

_BATCH_SIZE = 4096

# A batch's kept columns, and the matrix of its predictions.
Scored = tuple[list[list[str]], Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    _data.add_files(parser, "--data", "to score; they need no label", required=True)
    parser.add_argument(
        "--keep",
        nargs="+",
        action=_data.Names,
        default=[],
        metavar="COLUMN",
        help="copy these cells, with tabs after them, in front of each prediction",
    )
    parser.add_argument(
        "--probabilities",
        action="store_true",
        help="with several classes, print the probability of each instead of the likeliest",
    )
    add_json(parser)
    add_memory(parser, "this process")
    _data.add_reading(parser).add_argument(
        "--skip-bad-lines", action="store_true", default=None, help="count them; needs --keep"
    )


def run(args: argparse.Namespace) -> None:
    _data.check(args)
    if args.skip_bad_lines and not args.keep:
        raise WrongCall("--skip-bad-lines needs --keep, to show which line each prediction is for")
    folder = RunFolder.trained(args.run_folder)
    if folder.log_columns():
        raise WrongCall(f"{folder.path} finds a user's next items, which cleave recommend prints")
    schema = folder.read_schema()
    heads = [schema.with_label(label) for label in schema.labels] or [schema]
    if args.probabilities and all(head.task == "regression" for head in heads):
        raise WrongCall(f"{folder.path} predicts a number, so it has no --probabilities")
    batches = _predict(args, folder, schema, heads)
    if args.json:
        _print_json(batches, args, heads)
    else:
        _print_lines(batches, heads, args.probabilities)


def _cells(
    values: Any,
    heads: list[cleave.Schema],
    probabilities: bool,
    separator: str,
    quote: Callable[[list[str]], list[str]],
) -> list[list[str]]:
    """For each label, the text of each sample."""
    columns, first = [], 0
    for head in heads:
        width = len(head.classes) if head.task == "multiclass" else 1
        own = values[:, first : (first := first + width)]
        if width > 1 and not probabilities:
            names = quote(list(head.classes))
            columns.append([names[index] for index in own.argmax(axis=1).tolist()])
        else:
            columns.append(_core.decimal_rows(own.copy(), separator))
    return columns


def _print_lines(
    batches: Iterable[Scored], heads: list[cleave.Schema], probabilities: bool
) -> None:
    for kept, values in batches:
        print_columns([*map(quoted, kept), *_cells(values, heads, probabilities, "\t", quoted)])


def _as_json(cell: str) -> str:
    return cell if cell[0] == '"' else cell.replace("nan", "NaN").replace("inf", "Infinity")


def _print_json(
    batches: Iterable[Scored], args: argparse.Namespace, heads: list[cleave.Schema]
) -> None:
    """Prints nothing before the last batch, so that a failure leaves no part of an object."""
    as_lists = len(heads) > 1 or (args.probabilities and heads[0].task == "multiclass")
    predictions = []
    columns: list[list[str]] = [[] for _ in args.keep]
    for kept, values in batches:
        for column, cells in zip(columns, kept, strict=True):
            column += cells
        texts = _cells(
            values, heads, args.probabilities, ", ", lambda names: list(map(json.dumps, names))
        )
        if not math.isfinite(values.sum()):
            texts = [list(map(_as_json, own)) for own in texts]
        rows = list(map(", ".join, zip(*texts, strict=True))) if texts[1:] else texts[0]
        predictions.append(f"[{'], ['.join(rows)}]" if as_lists else ", ".join(rows))
    rest = {"kept": dict(zip(args.keep, columns, strict=True))}
    labels = {"labels": [head.label for head in heads]} if heads[1:] else {}
    print(f'{{"predictions": [{", ".join(predictions)}], {json.dumps(labels | rest)[1:]}')


def _explain(heads: list[cleave.Schema], probabilities: bool) -> None:
    if heads[1:]:
        print(f"the predictions of {', '.join(str(head.label) for head in heads)}", file=sys.stderr)
    for head in heads:
        if head.task == "binary" and head.classes != ("0", "1"):
            print(f"the probability that {head.label} is {head.classes[1]}", file=sys.stderr)
        elif head.task == "multiclass" and probabilities:
            print(f"the probabilities of {', '.join(head.classes)}", file=sys.stderr)


def _predict(
    args: argparse.Namespace, folder: RunFolder, schema: cleave.Schema, heads: list[cleave.Schema]
) -> Iterator[Scored]:
    options = given(args, _data.READING)
    data = schema.dataset(
        args.data, batch_size=_BATCH_SIZE, labelled=False, keep=args.keep, **options
    )
    program = cleave.Program.load(folder.program)
    predictor = cleave.Predictor(
        folder.checkpoint, "prediction", threads=None, **given(args, MEMORY)
    )
    _explain(heads, args.probabilities)
    if not args.encoding and (encoding := json.loads(schema.to_json())["read"]["encoding"]):
        print(
            f"text is read as {encoding}, as in training; --encoding changes that", file=sys.stderr
        )
    for feed in data.batches(program=program):
        kept = feed.pop("keep", [])
        values = predictor.predict(feed)["prediction"]
        if len(values):  # every line of a batch may have been skipped
            yield kept, values.reshape(len(values), -1)
    if data.skipped:
        print(f"bad lines skipped: {data.skipped:,}", file=sys.stderr)
