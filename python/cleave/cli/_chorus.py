"""Makes one series of records from those of all trainers, of which any may die."""

import collections
import time
from collections.abc import Iterator

from cleave.cli._trainer import Record

_PATIENCE_SECONDS = 1  # with a speaker that another trainer is ahead of

_Position = tuple[int, bool, int]


def _position(record: Record) -> _Position:
    """An epoch has one test, which follows its steps."""
    is_test = record["kind"] in ("test", "validation")
    return record["epoch"], is_test, 0 if is_test else record["step"]


class Chorus:
    """One trainer speaks for the job. When it falls silent, another goes on where it stopped."""

    def __init__(self) -> None:
        self.start: Record | None = None
        self.ends: dict[str, Record] = {}
        self._speaker: str | None = "trainer 0"
        self._started: set[str] = set()
        self._reached: _Position = (0, False, 0)
        self._inherited = self._reached  # from the speaker before
        # What the others have said beyond `_reached`, and when.
        self._unheard: dict[str, collections.deque[tuple[float, Record]]] = collections.defaultdict(
            collections.deque
        )

    def take(self, name: str, record: Record) -> Iterator[Record]:
        """Yields the records that are now the job's."""
        if record["kind"] == "end":
            self.ends[name] = record
        elif record["kind"] == "start" and self.start is None:
            self.start = record
            yield record
        elif record["kind"] == "start":
            if name == self._speaker and name in self._started:
                self._speaker = None  # its replacement has missed what came between
        elif name == self._speaker:
            yield from self._pass_on(record)
        else:
            self._unheard[name].append((time.monotonic(), record))
            if self._seconds_ahead(name) > _PATIENCE_SECONDS:
                yield from self._turn_to(self._longest_ahead())
        self._started.add(name)

    def finish(self) -> Iterator[Record]:
        """Yields what the speaker did not live to say."""
        if self._speaker not in self.ends:
            while self._unheard:
                yield from self._turn_to(self._longest_ahead())

    def _pass_on(self, record: Record) -> Iterator[Record]:
        if _position(record) > self._inherited:
            self._reached = max(self._reached, _position(record))
            yield record

    def _seconds_ahead(self, name: str) -> float:
        unheard = self._unheard[name]
        while unheard and _position(unheard[0][1]) <= self._reached:
            unheard.popleft()
        return time.monotonic() - unheard[0][0] if unheard else 0

    def _longest_ahead(self) -> str:
        return max(self._unheard, key=self._seconds_ahead)

    def _turn_to(self, name: str) -> Iterator[Record]:
        self._speaker, self._inherited = name, self._reached
        for _, record in self._unheard.pop(name):
            yield from self._pass_on(record)
