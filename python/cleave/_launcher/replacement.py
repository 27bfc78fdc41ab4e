"""Which processes of a job can be replaced while the others go on, and how often."""

import collections
import time
from collections.abc import Set

MOST_REPLACEMENTS = 10  # of one process, within the following time
WINDOW_SECONDS = 600
# A process of which one of these is said ends alone.
FAREWELLS = frozenset({"drained", "expelled"})


def is_replaceable(words: Set[str]) -> bool:
    """Of a trainer, by what it and its predecessors have said."""
    return "replaceable" in words and "pushes" not in words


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
