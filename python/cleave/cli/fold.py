"""Copy a run or a save, with the rows that it takes from earlier saves, to stand alone."""

import argparse
import json
from pathlib import Path

import cleave
from cleave._drafts import drafting
from cleave.cli._arguments import WrongCall, add_json, stored_path
from cleave.cli._run_folder import RunFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        type=stored_path,
        metavar="FROM",
        help="a run, a checkpoint, or one of its saves",
    )
    parser.add_argument(
        "out", type=stored_path, metavar="TO", help="a new run, or else a checkpoint folder"
    )
    add_json(parser)


def _fold_run(source: RunFolder, target: RunFolder) -> Path:
    if target.path.exists() and any(target.path.iterdir()):
        raise WrongCall(f"{target.path} is not empty; the copy of a run needs a new folder")
    save = cleave.Checkpoint(source.checkpoint).fold(target.checkpoint)
    with drafting(target.path) as draft:
        # The last of them makes the folder a run.
        for path in (source.schema, source.program, source.users, source.items, source.job):
            if path.exists():
                draft(path.name).write_bytes(path.read_bytes())
    return save


def run(args: argparse.Namespace) -> None:
    target = RunFolder(args.out)
    if target.job.exists():
        raise WrongCall(f"{args.out} already holds a run; choose another folder")
    if RunFolder(args.checkpoint).job.exists():
        save = _fold_run(RunFolder.trained(args.checkpoint), target)
    else:
        save = cleave.Checkpoint(args.checkpoint).fold(args.out)
    print(json.dumps({"save": str(save)}) if args.json else save)
