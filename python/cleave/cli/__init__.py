"""The `cleave` command. Each module that is listed here is one of its commands."""

import argparse
import importlib
import sys
from collections.abc import Sequence

import cleave
from cleave.cli._arguments import WrongCall
from cleave.cli._failure import report_failure, say_last
from cleave.cli._process import restart_if_ascii, trim_start_and_exit, write_utf8

_COMMANDS = (
    *("train", "evaluate", "predict", "recommend", "serve", "export", "fold"),
    *("transpile", "launch", "pserver", "status", "resize"),
)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns the exit status: 0, 2 for a wrong call, otherwise 1."""
    if argv is None:
        restart_if_ascii()
    write_utf8()
    parser = argparse.ArgumentParser(
        prog="cleave", description="Train click and recommendation models on parameter servers."
    )
    parser.add_argument("--version", action="version", version=f"cleave {cleave.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    words = sys.argv[1:] if argv is None else list(argv)
    # A command need not wait for the others' imports.
    names = [name for name in _COMMANDS if words[:1] == [name]] or _COMMANDS
    for name in names:
        module = importlib.import_module(f"{__name__}.{name}")
        # Without abbreviations, a new option cannot break a call that works today.
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run, parser=command, words=words)
    args = parser.parse_args(words)
    if argv is None:
        trim_start_and_exit(runs_user_code=words[0] == "launch")
    try:
        return report_failure(args.parser.prog, lambda: args.run(args))
    except WrongCall as error:
        say_last(args.parser.prog, error)
        return 2
