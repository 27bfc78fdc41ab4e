"""Shows a job's records as a progress bar."""

import json
import sys
import threading
from collections.abc import Iterable, Mapping
from typing import Any

from tqdm import tqdm

from cleave._launcher import Console
from cleave.cli._chorus import Chorus
from cleave.cli._history import History, metrics_of, title_of
from cleave.cli._trainer import Record

_LOG_SECONDS = 10  # between redraws, where stderr is a file or a pipe
_BAR = "{desc} {percentage:3.0f}%|{bar}| {remaining}, {rate_noinv_fmt}{postfix}"


class Watcher(Console):
    def __init__(
        self, expected_samples: int | None, epochs: int | None, history: History | None
    ) -> None:
        """A stream has no `epochs`."""
        super().__init__()
        tqdm.set_lock(threading.RLock())  # its own would load multiprocessing
        self.chorus = Chorus()
        self._expected_samples = expected_samples if epochs else None
        self._epochs = epochs
        self._history = history
        self._bar: tqdm[Any] | None = None
        self._failure: OSError | None = None

    def stdout(self, name: str, line: str) -> None:
        try:
            record = json.loads(line)
        except ValueError:  # the last line of a trainer that was killed
            self.stderr(name, line)
        else:
            self.take(record, name)

    def stderr(self, name: str, line: str) -> None:
        tqdm.write(f"[{name}] {line}", file=sys.stderr, end="")

    def farewell(self, name: str, line: str) -> None:
        """They would read as errors, and the launcher says what has happened."""

    def restarting(self) -> None:
        self._note(self.chorus.finish())
        self.chorus = Chorus()

    def take(self, record: Record, name: str = "trainer 0") -> None:
        self._note(self.chorus.take(name, record))

    def close(self) -> None:
        self._note(self.chorus.finish())
        if self._bar is not None:
            if self.chorus.ends and self._epochs:
                self._bar.total = self._bar.n
            self._bar.close()
        if self._failure:
            raise self._failure
        if self._history:
            self._history.close()

    def _note(self, records: Iterable[Record]) -> None:
        for record in records:
            self._show(record)
            if self._history and not self._failure:
                try:
                    self._history.take(record)
                except OSError as error:  # training matters more than its history, and goes on
                    self._failure = error

    def _show(self, record: Record) -> None:
        if record["kind"] == "start":
            self._start_bar(record)
            return
        assert self._bar is not None
        metrics = metrics_of(record)
        if record["kind"] in ("test", "validation"):
            if self._epochs not in (None, 1):
                scores = describe(metrics)
                tqdm.write(
                    f"epoch {record['epoch']}, on the {record['kind']} data: {scores}",
                    file=sys.stderr,
                )
            return
        self._bar.set_description_str(self._title(record["epoch"]), refresh=False)
        # The loss and one metric fit a terminal of 80 columns.
        kinds = ("auc", "rmse", "accuracy")
        shown = ["loss", *(name for kind in kinds for name in metrics if name.startswith(kind))]
        shown = [name for name in shown if name in metrics][:2]
        self._bar.set_postfix_str(describe({name: metrics[name] for name in shown}), refresh=False)
        if self._bar.total is not None:  # it is only an estimate
            self._bar.total = max(self._bar.total, record["samples"])
        self._bar.update(record["samples"] - self._bar.n)

    def _title(self, epoch: int) -> str:
        return f"epoch {min(epoch, self._epochs)}/{self._epochs}" if self._epochs else "following"

    def _start_bar(self, record: Record) -> None:
        if self._bar is not None:
            self._bar.close()
        if record["step"]:
            tqdm.write(f"resuming at step {record['step']}", file=sys.stderr)
        expected = self._expected_samples
        self._bar = tqdm(
            desc=self._title(record["epoch"] + 1),
            total=expected and max(expected, record["samples"]),
            initial=record["samples"],
            unit=" samples",
            unit_scale=True,
            dynamic_ncols=True,
            miniters=1,
            mininterval=0.1 if sys.stderr.isatty() else _LOG_SECONDS,
            maxinterval=2 * _LOG_SECONDS,
            bar_format=_BAR if expected else None,
        )


def describe(metrics: Mapping[str, float | None], prefix: str = "") -> str:
    def value(number: float | None) -> str:
        return "undefined" if number is None else f"{number:.4f}"

    names = sorted(metrics, key=lambda name: name != "loss")
    return ", ".join(f"{prefix}{title_of(name)} {value(metrics[name])}" for name in names)
