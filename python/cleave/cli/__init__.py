"""The `cleave` command. Each module that is listed here is one of its commands."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence

import cleave
from cleave.cli import launch, pserver, status, transpile
from cleave.cli._arguments import WrongCall

_COMMANDS = (transpile, launch, pserver, status)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns the exit status: 0, 2 for a wrong call, otherwise 1."""
    parser = argparse.ArgumentParser(
        prog="cleave", description="Train click and recommendation models on parameter servers."
    )
    parser.add_argument("--version", action="version", version=f"cleave {cleave.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        # Without abbreviations, a new option cannot break a call that works today.
        command = commands.add_parser(
            module.__name__.rpartition(".")[2],
            help=module.__doc__,
            description=module.__doc__,
            allow_abbrev=False,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run, parser=command)
    args = parser.parse_args(argv)
    try:
        return report_failure(args.parser.prog, lambda: args.run(args))
    except WrongCall as error:
        print(f"{args.parser.prog}: {error}", file=sys.stderr)
        return 2


def report_failure(name: str, work: Callable[[], None]) -> int:
    """Does the work. What a user can mend becomes one message and status 1, with no traceback."""
    try:
        work()
        sys.stdout.flush()
        return 0
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (cleave.Error, OSError) as error:
        print(f"{name}: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print(f"{name}: interrupted", file=sys.stderr)
    return 1
