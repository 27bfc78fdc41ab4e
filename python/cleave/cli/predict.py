"""Print a run's prediction for each sample of some files, in their order."""

import argparse
import csv
import io
import json
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import cleave
from cleave import _core
from cleave.cli import _data
from cleave.cli._arguments import MEMORY, WrongCall, add_json, add_memory, add_run, given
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
    schema = folder.read_schema()
    if args.probabilities and schema.task == "regression":
        raise WrongCall(f"{folder.path} predicts a number, so it has no --probabilities")
    several = schema.task == "multiclass"
    classes = list(schema.classes) if several and not args.probabilities else None
    batches = _predict(args, folder, schema)
    if args.json:
        _print_json(batches, args.keep, classes, as_lists=several)
    else:
        _print_lines(batches, classes)


def _likeliest(values: Any, classes: list[str]) -> list[str]:
    return [classes[index] for index in values.argmax(axis=1).tolist()]


def _quoted(cells: list[str]) -> list[str]:
    """As cells of a line with tabs. Few need quotes, so all are checked at once."""

    def quote(cell: str) -> str:
        line = io.StringIO()
        csv.writer(line, delimiter="\t", lineterminator="\n").writerow([cell])
        return line.getvalue()[:-1]

    def is_plain(text: str) -> bool:
        return not ('"' in text or "\t" in text or "\n" in text or "\r" in text)

    if is_plain("".join(cells)):
        return cells
    return [cell if is_plain(cell) else quote(cell) for cell in cells]


def _print_lines(batches: Iterable[Scored], classes: list[str] | None) -> None:
    names = classes and _quoted(classes)
    for kept, values in batches:
        lines = _likeliest(values, names) if names else _core.decimal_rows(values, "\t")
        if kept:
            lines = list(map("\t".join, zip(*map(_quoted, kept), lines, strict=True)))
        sys.stdout.write("\n".join([*lines, ""]))


def _print_json(
    batches: Iterable[Scored], keep: list[str], classes: list[str] | None, *, as_lists: bool
) -> None:
    """Prints nothing before the last batch, so that a failure leaves no part of an object."""
    predictions = []
    columns: list[list[str]] = [[] for _ in keep]
    for kept, values in batches:
        for column, cells in zip(columns, kept, strict=True):
            column += cells
        if classes:
            predictions.append(json.dumps(_likeliest(values, classes))[1:-1])
            continue
        rows = _core.decimal_rows(values, ", ")
        numbers = f"[{'], ['.join(rows)}]" if as_lists else ", ".join(rows)
        predictions.append(numbers.replace("nan", "NaN").replace("inf", "Infinity"))
    by_name = json.dumps(dict(zip(keep, columns, strict=True)))
    print(f'{{"predictions": [{", ".join(predictions)}], "kept": {by_name}}}')


def _predict(
    args: argparse.Namespace, folder: RunFolder, schema: cleave.Schema
) -> Iterator[Scored]:
    options = given(args, _data.READING)
    data = schema.dataset(
        args.data, batch_size=_BATCH_SIZE, labelled=False, keep=args.keep, **options
    )
    program = cleave.Program.load(folder.program)
    predictor = cleave.Predictor(
        folder.checkpoint, "prediction", threads=None, **given(args, MEMORY)
    )
    if schema.task == "binary" and schema.classes != ("0", "1"):
        print(f"the probability that {schema.label} is {schema.classes[1]}", file=sys.stderr)
    elif schema.task == "multiclass" and args.probabilities:
        print(f"the probabilities of {', '.join(schema.classes)}", file=sys.stderr)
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
