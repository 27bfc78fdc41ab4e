"""The option --trace, which sets CLEAVE_TRACE for this process and those that it starts."""

import argparse
import contextlib
import os
from pathlib import Path


def _trace_file(text: str) -> Path:
    path = Path(text)
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(2)
            if start and not start.startswith((b"[", b'{"')):
                raise argparse.ArgumentTypeError(f"{path} holds no trace, and would be overwritten")
    return path


def add_trace(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--trace",
        type=_trace_file,
        metavar="FILE",
        help="write all processes' timeline, for Perfetto",
    )


def start_trace(path: Path | None, *, afresh: bool = True) -> None:
    if path is not None:
        path.open("w" if afresh else "a").close()
        os.environ["CLEAVE_TRACE"] = str(path.absolute())
