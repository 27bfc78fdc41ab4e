"""Trains a program alone, on threads or as one process of a job."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal

from cleave import _core, _storage
from cleave._arguments import ArgumentError
from cleave._core import Error, Program, Variable
from cleave._membership import Member, job_of, place_in
from cleave._preemption import Guard
from cleave._profile import OpProfile, Profile
from cleave._roll import tell_launcher
from cleave.cluster import Cluster, Path, or_default
from cleave.data import Dataset
from cleave.data._feeds import read_by
from cleave.data.batches import whole_of
from cleave.executor import Feed, Fetch
from cleave.predictor import predict_all

Batches = Iterable[Feed] | Dataset

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

WINDOW = 100_000  # the latest samples of a stream that its metrics are over
_UNGUARDED = contextlib.nullcontext()
_NOTHING = object()


@dataclass(frozen=True)
class Event:
    """`metrics` are of the pass so far: this process's batches, and at its end every trainer's.

    Of a stream, they are of every trainer's latest batches, each scored before it was learnt.
    """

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
    stopped: bool  # by stop or max_steps, before the last pass was complete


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
    failovers: int  # of the job's pservers, as far as this process has heard
    is_replacement: bool  # it has taken the place of a trainer that the job had lost


@dataclass(frozen=True)
class WarmStart:
    loaded: list[str]
    left: dict[str, str]  # with the reason
    grown: dict[str, str] = field(default_factory=dict)  # how `grow` changed or added each

    def __str__(self) -> str:
        left = ", ".join(f"{name} ({reason})" for name, reason in self.left.items())
        grown = ", ".join(f"{name} ({how})" for name, how in self.grown.items())
        told = f"loaded {', '.join(self.loaded)}; left {left or 'nothing'}"
        return f"{told}; grew {grown}" if grown else told


class _Epoch(int):
    """`N - trainer.epoch` asks for N passes in all, so it must be counted on the data that is then
    trained on, which need not be the data that `epoch` told of."""

    def __rsub__(self, total: int) -> int:
        return _PassesLeft(total, self) if type(total) is int else total - int(self)


class _PassesLeft(int):
    until_epoch: int

    def __new__(cls, total: int, done: int) -> _PassesLeft:
        left = super().__new__(cls, total - int(done))
        left.until_epoch = total
        return left

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)


class Trainer(Member):
    """With no `cluster`, the environment says where to train.

    `train`, `evaluate`, `write`, `save`, `load`, `warm_start` and, in sync mode, `step` are joint
    calls: every trainer process makes them.

    It computes on `threads` threads, by default this process's share of the cores. Their number
    changes no bit. `replicas` each take a part of every batch as a trainer of their own. Alone, the
    process also holds `pservers` pserver threads, by default one for each replica. In async mode,
    `overlap` starts a step while the last push is under way, and `max_lead` bounds how far a
    trainer runs ahead.

    With `checkpoint_dir` it resumes from that folder. It saves there as it goes, when `train` ends,
    and when it is closed, also by an exception or a signal. `checkpoint_seconds` is the longest
    time between saves, and `checkpoint_every` counts steps instead. `init_from` is a warm start
    that only a job with no checkpoint of its own makes, and `grow` is as in `warm_start`.

    With `copies=2`, each pserver has a backup, which takes over with no lost step when it dies.

    With `skip_non_finite`, `train` counts a batch that gives NaN or overflows, and goes on instead
    of raising `NotFinite`. With `bfloat16_wire`, steps round the values and gradients that they
    send.

    `precision="bfloat16"` rounds the operands of matrix products. With `device="cuda"` each replica
    computes on a GPU, which also has "tf32". Parameters and tables stay on the pservers.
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
        checkpoint_seconds: float | None = None,
        init_from: Path | None = None,
        grow: bool = False,
        keep: int = 1,
        skip_non_finite: bool = False,
        bfloat16_wire: bool = False,
        precision: str = "float32",
        threads: int | None = None,
        copies: int | None = None,
    ) -> None:
        if not isinstance(program, Program):
            raise ArgumentError(f"Trainer: expected a Program, got {type(program).__name__}")
        if not isinstance(replicas, int) or replicas < 1:
            raise Error(f"replicas must be a whole number from 1, not {replicas!r}")
        if threads is not None and not (
            isinstance(threads, Integral) and 1 <= int(threads) <= 1024
        ):
            raise Error(f"threads must be a whole number from 1 to 1024, not {threads!r}")
        if not isinstance(precision, str):
            raise ArgumentError(f"precision must be a name such as 'bfloat16', not {precision!r}")
        cluster = or_default(cluster, Cluster.from_environment)
        if copies is not None:
            cluster = replace(cluster, copies=copies)
        if (cluster.copies > 1 or cluster.max_pservers) and cluster.views is None:
            cluster = replace(cluster, views=checkpoint_dir)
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
            checkpoint_seconds,
            init_from,
            grow,
            threads,
        )
        super().__init__(self._core)
        self._program = program
        self._cluster = cluster
        self._last_iterable: object = _NOTHING
        self._has_trained = False
        self._guard = None if checkpoint_dir is None else Guard(self._core)
        if checkpoint_dir is not None and not cluster.is_local:
            tell_launcher("saves", json.dumps(str(_storage.as_path(checkpoint_dir).absolute())))
        if init_from is not None and (loaded := self._core.initial_warm_start()):
            self._announce(init_from, WarmStart(*loaded))

    @property
    def program(self) -> Program:
        """The program that it trains."""
        return self._program

    @property
    def cluster(self) -> Cluster:
        """Where it trains."""
        return self._cluster

    @property
    def rank(self) -> int:
        """This process's place among the trainer processes."""
        return self._core.rank()

    @property
    def world_size(self) -> int:
        return self._core.world_size()

    @property
    def threads(self) -> int:
        """On how many this process computes."""
        return self._core.threads()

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
        return _Epoch(self._core.epoch())

    def stats(self) -> Stats:
        return Stats(*self._core.stats())

    def step(self, feed: Feed, fetch: Fetch = None) -> dict[str, Any]:
        """Fetched values are of this process's batch, and parameters are read after the step."""
        with self._guarded():
            return self._core.step(feed, fetch)

    def train(
        self,
        batches: Batches,
        epochs: int | None = None,
        *,
        until_epoch: int | None = None,
        max_steps: int | None = None,
        on_event: Callable[[Event], object] | None = None,
        report_seconds: float = 0.5,
        restart_pass: bool = False,
        window: int = WINDOW,
    ) -> TrainResult:
        """`until_epoch` counts the passes over this data across restarts, and `epochs` (1) only
        this call's, of which an interrupted job makes those that are left. `max_steps` counts the
        job's steps.

        A dataset goes on from where it stood. Any other iterable starts afresh in each call, and is
        read up to two batches ahead; after a restart, the batches that were applied are skipped.
        `restart_pass` trains instead on all of a pass that the checkpoint left unfinished.

        A stream is trained on until `stop`, `max_steps` or a signal. The metrics of its events are
        over about its latest `window` samples.
        """
        if epochs is not None and until_epoch is not None:
            raise ArgumentError("train: give epochs or until_epoch, not both")
        if isinstance(epochs, _PassesLeft):
            until_epoch, epochs = epochs.until_epoch, None
        if isinstance(batches, Iterator) and isinstance(epochs, int) and epochs > 1:
            raise Error(f"an iterator can be read once, not for {epochs} epochs: pass a list")
        if on_event is not None and not callable(on_event):
            raise ArgumentError(f"on_event must be a function, not a {type(on_event).__name__}")

        def tell(*fields: Any) -> None:
            assert on_event is not None
            with read_by(1):
                on_event(Event(*fields))

        source = self._source(batches)
        if batches is self._last_iterable:
            restart_pass = True  # it is the same data, even if it shuffles itself
        epochs = 1 if epochs is None else epochs
        with self._guarded(), self._reading(batches):
            fields = self._core.train(
                source,
                epochs,
                max_steps,
                on_event and tell,
                report_seconds,
                until_epoch,
                restart_pass,
                window,
            )
        result = TrainResult(*fields)
        if not self._has_trained and self.stats().steps:
            self._has_trained = True
            tell_launcher("trained", f"trainer {self.rank}")
        if result.steps and not isinstance(batches, Dataset | Sequence):
            self._last_iterable = batches
        return result

    def profile(self, batches: Batches, steps: int | None = None) -> Profile:
        """Trains on the batches, or for so many `steps`, and prints this process's ops by time."""
        if steps is not None and not (isinstance(steps, int) and steps >= 1):
            raise ArgumentError(f"profile: steps must be a whole number from 1, not {steps!r}")
        with self._guarded(), self._reading(batches):
            last = None if steps is None else self.steps + steps
            fields = self._core.profile(self._source(batches), last)
        *totals, ops = fields
        profile = Profile(*totals, ops=[OpProfile(*op) for op in ops])  # type: ignore[misc]
        print(profile)
        return profile

    def stop(self) -> None:
        """Ends `train` on every trainer after the next step. Any thread or callback can call it."""
        self._core.stop()

    def evaluate(self, batches: Batches) -> dict[str, float]:
        """The loss and each metric over all trainers' batches; NaN where it is undefined."""
        # The trainers that do not make this call would leave their shares unscored.
        whole = whole_of(batches, self.rank, self.world_size)
        with self._guarded(), self._reading(batches):
            return self._core.evaluate(self._source(whole or batches))

    def predict(self, feed: Feed | Dataset, fetch: Fetch) -> dict[str, Any]:
        """Of a batch or a dataset. Needs only the inputs that it uses, and no other trainer."""
        if isinstance(feed, Dataset):
            return predict_all(lambda batch: self.predict(batch, fetch), feed, self._program)
        with self._guarded():
            return self._core.predict(feed, fetch)

    def read(self, name: str | Variable, ids: ArrayLike | None = None) -> NDArray[Any]:
        """A copy of a parameter or of optimizer state; or rows, as training would read them."""
        with self._guarded():
            value: NDArray[Any] = self._core.read(name, ids)  # type: ignore[assignment]
        return value

    def write(self, name: str | Variable, value: ArrayLike, ids: ArrayLike | None = None) -> None:
        """Trainer 0's value counts. With `ids`, all trainers' rows are united."""
        with self._guarded():
            self._core.write(name, value, ids)

    def row_count(self, table: str | Variable) -> int:
        with self._guarded():
            return self._core.row_count(table)

    def save(self, folder: Path) -> None:
        """Every pserver must see the folder under this same path."""
        with self._guarded():
            self._core.save(folder)

    def load(self, folder: Path) -> None:
        with self._guarded():
            self._core.load(folder)
        self._last_iterable = _NOTHING

    def warm_start(self, folder: Path, skip: Sequence[str] = (), grow: bool = False) -> WarmStart:
        """Loads the parameters, with their slots, that a checkpoint has by name and type.

        `skip` lists glob patterns of names to leave. The step count and the rates stay as they are.

        With `grow`, a layer that gained inputs keeps its old weights and starts the new ones at
        zero. If the predictions would still change, it raises and changes nothing.
        """
        with self._guarded():
            loaded = self._core.warm_start(folder, [skip] if isinstance(skip, str) else skip, grow)
        return self._announce(folder, WarmStart(*loaded))

    def _announce(self, folder: Path, result: WarmStart) -> WarmStart:
        if self.rank == 0 and result.loaded:
            _core.warn(f"trainer 0: warm start from {folder}: {result}")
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

    def _reading(self, batches: Batches) -> contextlib.AbstractContextManager[None]:
        return read_by(1 if isinstance(batches, Dataset) else self.world_size)

    def _guarded(self) -> contextlib.AbstractContextManager[None]:
        return _UNGUARDED if self._guard is None else self._guard.call()

    def _has_work_to_save(self) -> bool:
        return getattr(self, "_guard", None) is not None

    def _is_in(self, cluster: Cluster | None) -> bool:
        is_asked = cluster is None or place_in(cluster) == place_in(self._cluster)
        return is_asked and not self._cluster.is_local

    def _end(self, cause: str | None) -> None:
        try:
            with self._guarded():
                if cause is not None and self._guard is not None:
                    self._guard.before_abort()
                super()._end(cause)
        finally:
            if self._guard is not None and self._core.is_closed():
                self._guard.release()
                self._guard = None
