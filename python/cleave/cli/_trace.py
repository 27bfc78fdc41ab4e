"""The option --trace, which sets CLEAVE_TRACE for this process and those that it starts."""

import argparse
import os
from pathlib import Path


def add_trace(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--trace", type=Path, metavar="FILE", help="write all processes' timeline, for Perfetto"
    )


def start_trace(path: Path | None, *, afresh: bool = True) -> None:
    if path is not None:
        path.open("w" if afresh else "a").close()
        os.environ["CLEAVE_TRACE"] = str(path.absolute())
