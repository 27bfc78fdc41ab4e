"""Run a training script as several trainers on this host, with their pservers."""

import argparse

from cleave._launcher import launch
from cleave.cli._arguments import WrongCall, add_processes
from cleave.cli._trace import add_trace, start_trace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_processes(parser)
    parser.add_argument(
        "--keep-going",
        action="store_true",
        help="for async jobs: if a trainer is killed and no restart is left, let the others finish",
    )
    add_trace(parser)
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="what each trainer runs"
    )


def run(args: argparse.Namespace) -> None:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise WrongCall("give the trainers' command, as in: cleave launch -- python train.py")
    if args.keep_going and args.colocate:
        raise WrongCall("--keep-going cannot go with --colocate: a trainer takes its pserver along")
    start_trace(args.trace)
    launch(
        command,
        trainers=args.trainers or 1,
        pservers=0 if args.colocate else args.pservers or 1,
        restarts=args.restarts,
        keep_going=args.keep_going,
    )
