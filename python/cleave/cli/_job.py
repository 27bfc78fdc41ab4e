"""A job of `cleave train`, and the data that it trains and tests on."""

from dataclasses import dataclass
from typing import Any

import cleave
from cleave.cli._data import READING

Scores = dict[str, float]


@dataclass(frozen=True)
class Job:
    program: str
    schema: str
    data: dict[str, Any]  # the arguments of Schema.dataset
    test: dict[str, Any] | None
    log: dict[str, Any] | None  # for a log of events, the columns that were named
    trainer: dict[str, Any]  # the arguments of Trainer
    epochs: int
    max_steps: int | None
    patience: int | None
    keep_in: str | None  # the run's folder, or another for its best model

    def open(self, log: cleave.Histories | None = None) -> "Material":
        """A log that has been read is not read again."""
        return Samples(self) if self.log is None else Events(self, log)


class Samples:
    """Files with a sample on each line. `--patience` watches the loss of the test."""

    validation = "test"

    def __init__(self, job: Job) -> None:
        schema = cleave.Schema.from_json(job.schema)
        self.data = schema.dataset(**job.data)
        self._test = schema.dataset(**job.test) if job.test else None

    def test(self, trainer: cleave.Trainer) -> Scores:
        return {} if self._test is None else trainer.evaluate(self._test)

    def validate(self, trainer: cleave.Trainer) -> Scores:
        return self.test(trainer)

    def badness(self, scores: Scores) -> float:
        return scores["loss"]

    def other_skipped(self, trainer: cleave.Trainer) -> int:
        """This trainer's bad lines, besides those of `data`."""
        return self._test.skipped if self._test else 0


class Events:
    """A log. Each user's last event is the test, and `--patience` watches the one before it."""

    validation = "validation"

    def __init__(self, job: Job, log: cleave.Histories | None) -> None:
        order = dict(job.data)
        reading = {name: order.pop(name) for name in ("paths", *READING) if name in order}
        self._log = log or cleave.Histories.read(**reading, **(job.log or {}))
        known = self._log.without_last(2 if job.patience else 1)
        self.data = known.dataset(cleave.Program.parse(job.program), **order)

    def test(self, trainer: cleave.Trainer) -> Scores:
        return cleave.evaluate_next_item(trainer, self._log)

    def validate(self, trainer: cleave.Trainer) -> Scores:
        return cleave.evaluate_next_item(trainer, self._log.without_last(1))

    def badness(self, scores: Scores) -> float:
        return -scores["ndcg_at_10"]

    def other_skipped(self, trainer: cleave.Trainer) -> int:
        return self._log.skipped if trainer.rank == 0 else 0


Material = Samples | Events
