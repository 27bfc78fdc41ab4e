"""Add or drain a running job's processes."""

import argparse
import json

import cleave
from cleave.cli._arguments import WrongCall, add_json, address, whole_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "address", type=address, metavar="HOST:PORT", help="the job's, as its launcher printed it"
    )
    for role in ("pservers", "trainers"):
        parser.add_argument(
            f"--{role}", type=whole_number(1), metavar="N", help="processes to go on with"
        )
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    if args.pservers is None and args.trainers is None:
        raise WrongCall("give --pservers, --trainers or both")
    text = cleave.resize(args.address, pservers=args.pservers, trainers=args.trainers)
    print(json.dumps({"resize": text}) if args.json else text.rstrip("\n"))
