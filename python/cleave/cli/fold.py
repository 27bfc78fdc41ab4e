"""Copy a save, with the rows that it takes from earlier ones, so that it stands alone."""

import argparse
import json

import cleave
from cleave.cli._arguments import add_json, stored_path
from cleave.cli._run_folder import RunFolder, has_save


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        type=stored_path,
        metavar="FROM",
        help="a run, a checkpoint, or one of its saves",
    )
    parser.add_argument(
        "out", type=stored_path, metavar="TO", help="the checkpoint folder to save to"
    )
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    in_run = RunFolder(args.checkpoint).checkpoint
    save = cleave.Checkpoint(in_run if has_save(in_run) else args.checkpoint).fold(args.out)
    print(json.dumps({"save": str(save)}) if args.json else save)
