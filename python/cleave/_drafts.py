"""Writes files that are whole or absent, however the process ends."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from cleave import _core


@contextlib.contextmanager
def drafting(folder: Path) -> Iterator[Callable[[str], Path]]:
    """Gives where to write each name. At the end they replace the folder's files, in that order."""
    names: list[str] = []

    def path_of(name: str) -> Path:
        names.append(name)
        return drafts.path_of(name)

    with contextlib.closing(_core.Drafts(folder)) as drafts:
        yield path_of
        drafts.publish(names)
