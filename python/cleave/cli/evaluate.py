"""Measure how well a run predicts some files, in all and slice by slice."""

import argparse
import dataclasses
import json
import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

import cleave
from cleave import retrieval
from cleave.cli import _catalog, _data, _events
from cleave.cli._arguments import (
    MEMORY,
    WrongCall,
    add_json,
    add_memory,
    add_run,
    given,
    stored_path,
)
from cleave.cli._calibration import draw_calibration
from cleave.cli._columns import quoted
from cleave.cli._history import title_of
from cleave.cli._queries import Finder, fetcher
from cleave.cli._run_folder import RunFolder
from cleave.cli._scored import Scored
from cleave.cli._watch import describe
from cleave.data.histories import width_in

Figures = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    _data.add_files(parser, "--data", "with their labels", required=True)
    add = parser.add_argument
    add(
        "--by",
        nargs="+",
        action=_data.Names,
        default=[],
        metavar="COLUMN",
        help="also measure the samples of each of its values",
    )
    add("--group", metavar="COLUMN", help="for the group AUC (default: as in training)")
    add(
        "--plot",
        type=stored_path,
        metavar="FILE",
        help="of calibration (default: RUN/calibration.png)",
    )
    add_json(parser)
    add_memory(parser, "this process")
    _data.add_reading(parser).add_argument(
        "--skip-bad-lines", action="store_true", default=None, help="count them, and go on"
    )


def run(args: argparse.Namespace) -> None:
    _data.check(args)
    folder = RunFolder.trained(args.run_folder)
    if args.plot and args.plot.resolve() != folder.calibration.resolve() and folder.owns(args.plot):
        raise WrongCall(f"{args.plot} is part of the run; choose another, such as plot.png")
    if folder.read_settings()["model"] == "two_tower" or folder.log_columns():
        if args.by or args.group or args.plot:
            raise WrongCall(f"{folder.path} finds items, so it has no --by, --group or --plot")
        result = (_of_events if folder.log_columns() else _of_matches)(args, folder)
    else:
        result = _of_labels(args, folder)
    if result["skipped_lines"]:
        print(f"bad lines skipped: {result['skipped_lines']:,}", file=sys.stderr)
    print(json.dumps(result) if args.json else _text(result))


def _figures(samples: int, metrics: Mapping[str, float]) -> Figures:
    return {"samples": samples} | {k: v if math.isfinite(v) else None for k, v in metrics.items()}


def _of_labels(args: argparse.Namespace, folder: RunFolder) -> Figures:
    by = list(dict.fromkeys(args.by))
    group = args.group or folder.read_settings().get("group")
    with Scored(
        folder, args.data, group, by, given(args, _data.READING), given(args, MEMORY)
    ) as scored:
        if args.plot and not scored.binary:
            raise WrongCall(f"{folder.path} predicts no probability, so it has no --plot")
        slices = {column: scored.slices(column) for column in by}
        result = _figures(len(scored), scored.measure(slice(None))) | {
            "skipped_lines": scored.skipped,
            "by": {
                column: {
                    value: _figures(len(rows), scored.measure(rows)) for value, rows in own.items()
                }
                for column, own in slices.items()
            },
        }
        if scored.binary:
            path = args.plot or folder.calibration
            try:
                draw_calibration(scored, slices[by[0]] if by else {}, path)
            except (OSError, ValueError, cleave.Error) as error:
                if args.plot:
                    raise cleave.Error(f"cannot write {path}: {error}") from None
                print(f"there is no plot; --plot names a place for it: {error}", file=sys.stderr)
            else:
                print(f"calibration is plotted in {path}", file=sys.stderr)
    return result


def _of_events(args: argparse.Namespace, folder: RunFolder) -> Figures:
    """Each user's last event, ranked among the run's items."""
    log = _events.read_for(folder, args)
    if not log.columns[1]:
        raise cleave.Error(f"{args.data[0]} has no column of items, so there is nothing to find")
    known = _catalog.load(folder).item_ids
    # Items that the run lacks come after its own, and are never found.
    places = Finder(known).places_of(log.item_ids)
    new = places < 0
    places[new] = len(known) + np.arange(new.sum())
    log = dataclasses.replace(
        log, item_ids=np.append(known, log.item_ids[new]), events=places[log.events]
    )
    fetch = fetcher(folder, "states", "item")
    index = cleave.ItemIndex(retrieval.item_vectors(fetch, known))
    width = width_in(cleave.Program.load(folder.program))
    hits = retrieval.hits_by_rank(fetch, width, log, 10, index)
    return _figures(int(hits.sum()), retrieval.metrics_of(hits)) | {"skipped_lines": log.skipped}


def _of_matches(args: argparse.Namespace, folder: RunFolder) -> Figures:
    """The loss and accuracy among the items of each batch, as in the test of training."""
    samples = 0

    def count(feed: dict[str, Any]) -> dict[str, Any]:
        nonlocal samples
        samples += len(feed["ids"])
        return feed

    data = folder.read_schema().dataset(args.data, **given(args, _data.READING)).map(count)
    with cleave.Trainer(cleave.Program.load(folder.program), cluster=cleave.Cluster()) as trainer:
        trainer.load(folder.checkpoint)
        metrics = trainer.evaluate(data)
    return _figures(samples, metrics) | {"skipped_lines": data.skipped}


def _text(result: Figures) -> str:
    names = [name for name in result if name not in ("samples", "skipped_lines", "by")]
    names.sort(key=lambda name: name != "loss")
    lines = [f"{result['samples']:,} samples: {describe({name: result[name] for name in names})}"]
    for column, slices in result.get("by", {}).items():
        values = quoted([value or "(missing)" for value in slices])
        rows = [[column, "samples", *map(title_of, names)]] + [
            [
                value,
                f"{own['samples']:,}",
                *("-" if own[n] is None else f"{own[n]:.4f}" for n in names),
            ]
            for value, own in zip(values, slices.values(), strict=True)
        ]
        first, *widths = (max(map(len, cells)) for cells in zip(*rows, strict=True))
        lines += [
            "",
            *("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows),
        ]
    return "\n".join(lines)
