"""Turns a program into one for each trainer and each pserver of a job."""

import shutil
import subprocess
from collections.abc import Callable

from cleave import _core
from cleave._core import Program

_DRAWING_SECONDS = 30


class Plan(_core.Plan):
    """A program for each role of a job. It holds no addresses, and is the same in every process.

    A notebook shows it as a picture if Graphviz is installed, and otherwise as `explain()`.
    """

    def svg(self) -> str:
        """The picture of `dot()`, drawn by Graphviz."""
        graphviz = shutil.which("dot")
        if graphviz is None:
            raise _core.Error("drawing a plan needs Graphviz, but there is no `dot` on the PATH")
        try:
            drawn = subprocess.run(
                [graphviz, "-Tsvg"],
                input=self.dot(),
                capture_output=True,
                encoding="utf-8",
                timeout=_DRAWING_SECONDS,
                check=False,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise _core.Error(f"Graphviz could not draw the plan: {error}") from error
        if drawn.returncode != 0:
            raise _core.Error(f"Graphviz could not draw the plan: {drawn.stderr.strip()}")
        return drawn.stdout

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        try:
            return {"text/plain": self.explain(), "image/svg+xml": self.svg()}
        except _core.Error as error:
            return {"text/plain": f"{self.explain()}\n({error})"}


def transpile(
    program: Program,
    trainers: int = 1,
    pservers: int = 1,
    mode: str = "sync",
    *,
    placement: str = "balanced",
    min_block_size: int = 8192,
    max_lead: int | None = None,
    dump: Callable[[str, str], None] | None = None,
) -> Plan:
    """Leaves `program` unchanged. Raises, naming the op, if it cannot be distributed exactly.

    `mode` is "sync" or "async". A dense parameter is cut into blocks of about `min_block_size`
    elements or more, and `placement` deals them to the pservers: "balanced" by bytes,
    "round_robin", or by a "hash" of their names. With `max_lead`, no async trainer gets more than
    that many steps ahead of the slowest.

    `dump` is called with each pass's name and the program's text after it, for trainer 0 and
    pserver 0.
    """
    return Plan(program, trainers, pservers, mode, placement, min_block_size, max_lead, dump)
