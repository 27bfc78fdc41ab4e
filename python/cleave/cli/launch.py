"""Run a training script as several trainers, with their pservers."""

import argparse
import os
import signal
from collections.abc import Sequence
from typing import NoReturn

import cleave
from cleave._launcher import Lineup, launch
from cleave._launcher.replacement import report_unfinished
from cleave._launcher.roles import Memory
from cleave.cli import _kubernetes
from cleave.cli._arguments import WrongCall, add_processes, copy_count, pserver_count
from cleave.cli._task import become_trainer_or_serve, find_task
from cleave.cli._trace import add_trace, start_trace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_processes(parser)
    parser.add_argument(
        "--keep-going",
        action="store_true",
        help="for async jobs: if a killed trainer cannot be replaced and no restart is left, "
        "let the others finish",
    )
    add_trace(parser)
    _kubernetes.add_arguments(parser)
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="what each trainer runs"
    )


def run(args: argparse.Namespace) -> None:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise WrongCall("give the trainers' command, as in: cleave launch -- python train.py")
    if args.keep_going and args.colocate:
        raise WrongCall("--keep-going cannot go with --colocate: a trainer takes its pserver along")
    if _kubernetes.is_asked_for(args):
        _kubernetes.print_manifests(args, command)
    elif task := find_task():
        if become_trainer_or_serve(args, task):
            _replace_by(command)
    else:
        start_trace(args.trace)
        lineup = Lineup(
            command,
            trainers=args.trainers or 1,
            pservers=pserver_count(args),
            copies=copy_count(args),
            memory=Memory(args.memory_limit, args.spill),
            max_pservers=args.max_pservers,
        )
        losses = launch(lineup, restarts=args.restarts, keep_going=args.keep_going)
        # With no restart, since a script that has finished its epochs would train them again.
        report_unfinished(losses.unfinished, needs_rank_0=not args.keep_going)


def _replace_by(command: Sequence[str]) -> NoReturn:
    """An engine signals all of a task's processes, so a child would get each signal twice."""
    os.environ.setdefault("PYTHONUNBUFFERED", "1")
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], list(command))
    except OSError as error:
        name = f"trainer {os.environ['CLEAVE_RANK']}"
        raise cleave.Error(f"cannot run {command[0]!r} as {name}: {error.strerror}") from None
