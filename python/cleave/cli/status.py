"""Show what a running job holds, and whom it is waiting for."""

import argparse
import json

import cleave
from cleave.cli._arguments import add_json, address


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "address", type=address, metavar="HOST:PORT", help="one of the job's pservers"
    )
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    text = cleave.status(args.address)
    print(json.dumps({"status": text}) if args.json else text.rstrip("\n"))
