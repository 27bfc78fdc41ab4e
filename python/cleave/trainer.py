"""Trains a program alone, on threads or as one process of a job."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import ArrayLike, NDArray

from cleave import _core
from cleave._arguments import ArgumentError
from cleave._core import Error, Program, Variable
from cleave._membership import Member, job_of
from cleave.cluster import Cluster, Path, or_default
from cleave.data import Dataset
from cleave.executor import Feed, Fetch

Batches = Iterable[Feed] | Dataset


@dataclass(frozen=True)
class Event:
    """`metrics` are of the pass so far: this process's batches, and at its end every trainer's."""

    kind: Literal["progress", "epoch_end"]
    step: int
    epoch: int  # the passes over this data that were complete before this one
    samples: int  # in this call of train, over all trainers
    seconds: float
    metrics: dict[str, float]


@dataclass(frozen=True)
class TrainResult:
    steps: int  # in this call
    samples: int  # in this call, over all trainers
    seconds: float
    stopped: bool  # by stop, SIGTERM or max_steps, before the last pass was complete


@dataclass(frozen=True)
class Stats:
    """Of this process. Staleness is the steps applied between a batch's pull and its push."""

    bytes_sent: int
    bytes_received: int
    exchanges: int
    skipped_batches: int
    mean_staleness: float
    max_staleness: int
    steps: int
    input_seconds: float  # reading batches and finding their distinct ids
    compute_seconds: float
    waiting_seconds: float  # sending, and waiting for the pservers' answers


@dataclass(frozen=True)
class WarmStart:
    loaded: list[str]
    left: dict[str, str]  # with the reason

    def __str__(self) -> str:
        left = ", ".join(f"{name} ({reason})" for name, reason in self.left.items())
        return f"loaded {', '.join(self.loaded)}; left {left or 'nothing'}"


class Trainer(Member):
    """With no `cluster`, the environment says where to train.

    `train`, `evaluate`, `write`, `save`, `load`, `warm_start` and, in sync mode, `step` are joint
    calls: every trainer process makes them.

    `replicas` threads each take a part of every batch. Alone, the process also holds `pservers`
    pserver threads, by default one for each replica. In async mode, `overlap` starts a step while
    the last push is under way, and `max_lead` bounds how far a trainer runs ahead.

    With `checkpoint_dir` it resumes from that folder, and saves to it every `checkpoint_every`
    steps, when `train` ends, and on SIGTERM. With `skip_non_finite`, `train` counts a batch that
    gives NaN and goes on, instead of raising `NotFinite`. With `bfloat16_wire`, steps round the
    values and gradients that cross the network.

    With `device="cuda"` each replica computes on a GPU, and `precision` can be "tf32" or
    "bfloat16" for its matrix products. Parameters and tables stay on the pservers.
    """

    def __init__(
        self,
        program: Program,
        mode: str = "sync",
        replicas: int = 1,
        device: str = "cpu",
        *,
        cluster: Cluster | None = None,
        pservers: int | None = None,
        overlap: bool = False,
        max_lead: int | None = None,
        placement: str = "balanced",
        min_block_size: int = 8192,
        checkpoint_dir: Path | None = None,
        checkpoint_every: int | None = None,
        keep: int = 1,
        skip_non_finite: bool = False,
        bfloat16_wire: bool = False,
        precision: str = "float32",
    ) -> None:
        if not isinstance(program, Program):
            raise ArgumentError(f"Trainer: expected a Program, got {type(program).__name__}")
        if not isinstance(replicas, int) or replicas < 1:
            raise Error(f"replicas must be a whole number from 1, not {replicas!r}")
        cluster = or_default(cluster, Cluster.from_environment)
        if cluster.is_local:
            job = _core.Job(cluster.compiled(), replicas if pservers is None else pservers)
        elif pservers is None:
            job = job_of(cluster)
        else:
            raise Error("pservers= is for training in one process, but this one is in a cluster")
        self._core = _core.Trainer(
            program,
            job,
            mode,
            replicas,
            overlap,
            max_lead,
            placement,
            min_block_size,
            checkpoint_dir,
            checkpoint_every,
            keep,
            skip_non_finite,
            bfloat16_wire,
            device,
            precision,
        )
        self._program = program
        self._saves = checkpoint_dir is not None
        super().__init__(self._core)

    @property
    def rank(self) -> int:
        """This process's place among the trainer processes."""
        return self._core.rank()

    @property
    def world_size(self) -> int:
        return self._core.world_size()

    @property
    def steps(self) -> int:
        """The job's steps, as this trainer last heard."""
        return self._core.steps()

    @property
    def samples(self) -> int:
        """The samples in those steps, over all trainers."""
        return self._core.samples()

    @property
    def epoch(self) -> int:
        """The complete passes over the data that was trained on last."""
        return self._core.epoch()

    def stats(self) -> Stats:
        return Stats(*self._core.stats())

    def step(self, feed: Feed, fetch: Fetch = None) -> dict[str, Any]:
        """Fetched values are of this process's batch, and parameters are read after the step."""
        return self._core.step(feed, fetch)

    def train(
        self,
        batches: Batches,
        epochs: int = 1,
        *,
        max_steps: int | None = None,
        on_event: Callable[[Event], object] | None = None,
        report_seconds: float = 0.5,
    ) -> TrainResult:
        """`epochs` counts this call's passes, and `max_steps` the job's steps.

        A dataset goes on from where it stood. Any other iterable starts afresh in each pass, and
        is read up to two batches ahead.
        """
        if isinstance(batches, Iterator) and isinstance(epochs, int) and epochs > 1:
            raise Error(f"an iterator can be read once, not for {epochs} epochs: pass a list")
        if on_event is not None and not callable(on_event):
            raise ArgumentError(f"on_event must be a function, not a {type(on_event).__name__}")
        tell = None if on_event is None else lambda *fields: on_event(Event(*fields))
        with self._saving_on_sigterm():
            fields = self._core.train(
                self._source(batches), epochs, max_steps, tell, report_seconds
            )
        return TrainResult(*fields)

    def stop(self) -> None:
        """Ends `train` on every trainer after the next step. Any thread or callback can call it."""
        self._core.stop()

    def evaluate(self, batches: Batches) -> dict[str, float]:
        """The loss and each metric over all trainers' batches; NaN where it is undefined."""
        return self._core.evaluate(self._source(batches))

    def predict(self, feed: Feed, fetch: Fetch) -> dict[str, Any]:
        """Needs only the inputs that it uses, and no other trainer."""
        return self._core.predict(feed, fetch)

    def read(self, name: str | Variable, ids: ArrayLike | None = None) -> NDArray[Any]:
        """A copy of a parameter or of optimizer state; or rows, as training would read them."""
        value: NDArray[Any] = self._core.read(name, ids)  # type: ignore[assignment]
        return value

    def write(self, name: str | Variable, value: ArrayLike, ids: ArrayLike | None = None) -> None:
        """Trainer 0's value counts. With `ids`, all trainers' rows are united."""
        self._core.write(name, value, ids)

    def row_count(self, table: str | Variable) -> int:
        return self._core.row_count(table)

    def save(self, folder: Path) -> None:
        """Every pserver must see the folder under this same path."""
        self._core.save(folder)

    def load(self, folder: Path) -> None:
        self._core.load(folder)

    def warm_start(self, folder: Path, skip: Sequence[str] = ()) -> WarmStart:
        """Loads the parameters, with their slots, that a checkpoint has by name and type.

        `skip` lists glob patterns of names to leave. The step count and the rates stay as they are.
        """
        result = WarmStart(
            *self._core.warm_start(folder, [skip] if isinstance(skip, str) else skip)
        )
        if self.rank == 0:
            print(f"cleave: trainer 0: warm start from {folder}: {result}", file=sys.stderr)
        return result

    def _source(self, batches: Batches) -> object:
        if isinstance(batches, Dataset):
            return batches.batch_source(self._program)
        if isinstance(batches, dict | str) or not (
            isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
        ):
            kind = type(batches).__name__
            raise ArgumentError(f"expected a dataset or an iterable of feeds, got {kind}")
        return batches

    @contextlib.contextmanager
    def _saving_on_sigterm(self) -> Iterator[None]:
        """Puts off a SIGTERM until `train` has stopped and saved. A second one is not put off."""
        if (
            not self._saves
            or threading.current_thread() is not threading.main_thread()
            or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
        ):
            yield
            return

        def stop_first(number: int, frame: object) -> None:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            self.stop()

        signal.signal(signal.SIGTERM, stop_first)
        try:
            yield
        finally:
            received = signal.signal(signal.SIGTERM, signal.SIG_DFL) == signal.SIG_DFL
        if received:
            raise SystemExit(128 + signal.SIGTERM)
