"""Tells the launcher what this process is to the job. See `Roll` in `_launcher/roles.py`."""

import contextlib
import os
from pathlib import Path


def tell_launcher(verb: str, subject: str) -> None:
    if roll := os.environ.get("CLEAVE_ROLL"):
        with contextlib.suppress(OSError), Path(roll).open("a") as file:
            file.write(f"{verb} {subject}\n")
