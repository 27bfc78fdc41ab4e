"""Print a run's prediction for each sample of some files, in their order."""

import argparse
import csv
import json
import sys
from collections.abc import Iterator

import cleave
from cleave.cli import _data
from cleave.cli._arguments import WrongCall, add_json, add_run, given
from cleave.cli._run_folder import RunFolder

_BATCH_SIZE = 4096

Prediction = float | str | list[float]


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
    _data.add_reading(parser).add_argument(
        "--skip-bad-lines", action="store_true", default=None, help="count them; needs --keep"
    )


def run(args: argparse.Namespace) -> None:
    _data.check(args)
    if args.skip_bad_lines and not args.keep:
        raise WrongCall("--skip-bad-lines needs --keep, to show which line each prediction is for")
    rows = _predict(args)
    if args.json:
        scored = list(rows)
        kept = {name: [keys[i] for keys, _ in scored] for i, name in enumerate(args.keep)}
        print(json.dumps({"predictions": [prediction for _, prediction in scored], "kept": kept}))
        return
    writer = csv.writer(sys.stdout, delimiter="\t", lineterminator="\n")
    for keys, prediction in rows:
        writer.writerow(keys + (prediction if isinstance(prediction, list) else [prediction]))


def _predict(args: argparse.Namespace) -> Iterator[tuple[list[str], Prediction]]:
    folder = RunFolder.trained(args.run_folder)
    schema = folder.read_schema()
    if args.probabilities and schema.task == "regression":
        raise WrongCall(f"{folder.path} predicts a number, so it has no --probabilities")
    options = given(args, _data.READING)
    data = schema.dataset(
        args.data, batch_size=_BATCH_SIZE, labelled=False, keep=args.keep, **options
    )
    program = cleave.Program.load(folder.program)
    predictor = cleave.Predictor(folder.checkpoint, fetch="prediction")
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
        # By way of text, a float32 keeps its own few digits.
        numbers = values.astype(str).astype(float)
        if schema.task != "multiclass":
            predictions = numbers.ravel().tolist()
        elif args.probabilities:
            predictions = numbers.tolist()
        else:
            classes = schema.classes
            predictions = [classes[index] for index in values.argmax(axis=1)]
        for i, prediction in enumerate(predictions):
            yield [column[i] for column in kept], prediction
    if data.skipped:
        print(f"bad lines skipped: {data.skipped:,}", file=sys.stderr)
