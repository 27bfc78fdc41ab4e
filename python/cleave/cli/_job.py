"""A job of `cleave train`, and the data that it trains and tests on."""

from dataclasses import dataclass
from typing import Any

import cleave
from cleave import _storage
from cleave.cli import _catalog
from cleave.cli._data import READING
from cleave.cli._run_folder import RunFolder

Scores = dict[str, float]


@dataclass(frozen=True)
class Job:
    program: str
    schema: str
    data: dict[str, Any]  # the arguments of Schema.dataset
    test: dict[str, Any] | None
    log: dict[str, Any] | None  # for a log of events, the arguments that name its columns
    trainer: dict[str, Any]  # the arguments of Trainer
    epochs: int
    max_steps: int | None
    patience: int | None
    keep_in: str | None  # the run's folder, or another for its best model
    window: int | None = None  # of a stream's metrics

    @property
    def is_stream(self) -> bool:
        return bool(self.data.get("follow"))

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

    def count_skipped(self) -> int:
        """The bad lines in a whole pass over `data`, which it reads again."""
        for _ in self.data.batches():
            pass
        return self.data.skipped

    def skipped_in_test(self) -> int:
        """This trainer's part of them."""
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
        self._tested, self._validated = self._log, self._log.without_last(1)
        if "init_from" in job.trainer:
            origin = RunFolder(_storage.path_of(job.trainer["init_from"]).parent)
            earlier = _catalog.load(origin)
            learnt = earlier.without_last(2 if origin.read_settings().get("patience") else 1)
            self._tested = _with_news(self._tested, learnt)
            self._validated = _with_news(self._validated, learnt)
            if job.patience and not len(self._validated):
                raise cleave.Error(
                    f"--patience has nothing to watch: {origin.path} was trained on every "
                    "user's last event but one"
                )

    def test(self, trainer: cleave.Trainer) -> Scores:
        return cleave.evaluate_next_item(trainer, self._tested)

    def validate(self, trainer: cleave.Trainer) -> Scores:
        return cleave.evaluate_next_item(trainer, self._validated)

    def badness(self, scores: Scores) -> float:
        return -scores["ndcg_at_10"]

    def count_skipped(self) -> int:
        return self._log.skipped

    def skipped_in_test(self) -> int:
        return 0


def _with_news(log: cleave.Histories, learnt: cleave.Histories) -> cleave.Histories:
    """Without the users whose last item an earlier run has already learnt for them."""
    import numpy as np

    def pairs(users: Any, items: Any) -> Any:
        return users * 0x5851F42D4C957F2D + items  # ids are hashes, so these hardly collide

    counts = learnt.ends - learnt.starts
    places = np.arange(counts.sum()) + (learnt.ends - counts.cumsum()).repeat(counts)
    known = pairs(learnt.user_ids.repeat(counts), learnt.item_ids[learnt.events[places]])
    last = pairs(log.user_ids, log.item_ids[log.events[log.ends - 1]])
    return log.of_users(np.flatnonzero(~np.isin(last, known)))


Material = Samples | Events
