"""Which processes of a job can be replaced while the others go on, and how often."""

import collections
import time
from collections.abc import Set

from cleave._core import Error, warn

MOST_REPLACEMENTS = 10  # of one process, within the following time
WINDOW_SECONDS = 600
# A process of which one of these is said ends alone.
FAREWELLS = frozenset({"drained", "expelled"})


def is_replaceable(words: Set[str]) -> bool:
    """Of a trainer, by what it and its predecessors have said."""
    return "replaceable" in words and "pushes" not in words


def report_unfinished(trainers: Set[str], needs_rank_0: bool = True) -> None:
    """Of those that a job has gone on without. Scripts leave their results to rank 0, so without
    that one the command must not seem to have succeeded."""
    for name in sorted(trainers, reverse=True):  # trainer 0 last, since it may raise
        text = (
            f"{name} did not reach the end of its script, and no replacement did. Training went on "
            "without it, but whatever only that rank does afterwards is left undone"
        )
        if needs_rank_0 and name == "trainer 0":
            raise Error(text)
        warn(text)


class Allowance:
    """Ends a loop of crashes."""

    def __init__(self) -> None:
        self._times: dict[str, collections.deque[float]] = collections.defaultdict(
            lambda: collections.deque(maxlen=MOST_REPLACEMENTS)
        )

    def take(self, name: str) -> bool:
        """Whether that process may be replaced once more."""
        times, now = self._times[name], time.monotonic()
        if len(times) == MOST_REPLACEMENTS and now < times[0] + WINDOW_SECONDS:
            return False
        times.append(now)
        return True
