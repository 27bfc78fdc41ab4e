"""The option --trace, which sets CLEAVE_TRACE for this process and those that it starts."""

import argparse
import contextlib
import fcntl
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
        with path.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)  # as every process does that writes to it
            if afresh or file.seek(0, os.SEEK_END) == 0:
                file.truncate(0)
                file.write(b"[\n]\n")
        os.environ["CLEAVE_TRACE"] = str(path.absolute())
