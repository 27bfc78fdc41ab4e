"""What each trainer of `cleave train` does.

As a process of its own, it reads the job from stdin and writes its records to stdout, both as JSON.
"""

import contextlib
import json
import math
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import cleave
from cleave import _storage
from cleave.cli._data import pipe_among
from cleave.cli._failure import report_failure
from cleave.cli._job import Job, Material
from cleave.cli._patience import Patience
from cleave.cli._run_folder import RunFolder, has_save
from cleave.cli._stream import SignalStop
from cleave.trainer import WINDOW

# Each has a "kind": one "start", then "train", "validation" and "test", and one "end".
# "progress" is like "train", but is only shown and not kept.
Record = dict[str, Any]

_REPORT_SECONDS = 0.05
_STREAM_REPORT_SECONDS = 0.5  # each of its reports adds up a whole window
# A report is kept once the steps have grown by this factor, or after this time. So a run of a
# second has a curve, and one of a day has no million points.
_KEEP_GROWTH = 1.02
_KEEP_SECONDS = 10


def train(job: Job, material: Material, emit: Callable[[Record], None]) -> None:
    try:
        with SignalStop() if job.is_stream else contextlib.nullcontext() as signal_stop:
            _train(job, material, emit, signal_stop)
    except SystemExit as stop:
        assert isinstance(stop.code, int)
        folder = _storage.path_of(job.trainer["checkpoint_dir"])
        saved = f"step {cleave.Checkpoint(folder).step}" if has_save(folder) else "nothing"
        name = signal.Signals(stop.code - 128).name
        raise cleave.Error(f"stopped by {name}; {saved} is saved") from None


def _train(
    job: Job, material: Material, emit: Callable[[Record], None], signal_stop: SignalStop | None
) -> None:
    data = material.data
    patience = (
        Patience(job.patience, RunFolder(_storage.path_of(job.keep_in)))
        if job.patience and job.keep_in
        else None
    )
    with cleave.Trainer(cleave.Program.parse(job.program), **job.trainer) as trainer:
        first_step = trainer.steps
        epoch, testing_seconds = trainer.epoch + 1, 0.0
        kept_step, kept_seconds = first_step, 0.0
        recent: Mapping[str, float] = {}

        def report(kind: str, epoch: int, metrics: Mapping[str, float]) -> None:
            place = {"step": trainer.steps, "epoch": epoch, "samples": trainer.samples}
            emit({"kind": kind} | place | _defined(metrics))

        def judge(patience: Patience) -> None:
            scores = material.validate(trainer)
            report(material.validation, epoch, scores)
            patience.judge(trainer, epoch, material.badness(scores))

        def on_event(event: cleave.Event) -> None:
            nonlocal epoch, testing_seconds, kept_step, kept_seconds, recent
            recent = event.metrics if job.is_stream else {}
            epoch = event.epoch + 1
            keep = (
                event.kind == "epoch_end"
                or event.step >= kept_step * _KEEP_GROWTH
                or event.seconds >= kept_seconds + _KEEP_SECONDS
            )
            if keep:
                kept_step, kept_seconds = event.step, event.seconds
            report("train" if keep else "progress", epoch, event.metrics)
            if event.kind != "epoch_end":
                return
            start = time.monotonic()
            if patience:
                judge(patience)
            # The last test waits for the last checkpoint, since the test data may be bad.
            elif (
                epoch < job.epochs
                and event.step < (job.max_steps or math.inf)
                and (scores := material.test(trainer))
            ):
                report("test", epoch, scores)
            testing_seconds += time.monotonic() - start

        report("start", trainer.epoch, {"is_replacement": trainer.stats().is_replacement})
        results = []
        if signal_stop:
            signal_stop.trainer = trainer
            result = trainer.train(
                data,
                max_steps=job.max_steps,
                on_event=on_event,
                report_seconds=_STREAM_REPORT_SECONDS,
                window=job.window or WINDOW,
            )
            results.append(result)
        for until_epoch in _epochs_to_reach(job, trainer, patience):
            kept_seconds = 0.0
            result = trainer.train(
                data,
                until_epoch=until_epoch,
                max_steps=job.max_steps,
                on_event=on_event,
                report_seconds=_REPORT_SECONDS,
            )
            results.append(result)
        if trainer.samples == 0:
            raise cleave.Error(f"there is no sample to train on in {job.data['paths'][0]}")
        # A replacement has timed only what came after its return.
        timed_samples = sum(result.samples for result in results if result.seconds)
        seconds = sum(result.seconds for result in results)
        seconds = seconds - testing_seconds if trainer.steps > first_step else 0.0
        steps, samples = trainer.steps, trainer.samples
        skipped = {"own": data.skipped, "all": _all_skipped(job, trainer, material, first_step > 0)}
        if patience:
            patience.catch_up()
            if patience.step < steps and not patience.is_over:  # as after --max-steps
                judge(patience)
            trainer.load(patience.folder.checkpoint)
        scores = material.test(trainer)
        if scores and seconds and not patience:
            report("test", epoch, scores)
        if not job.is_stream and (unknown := data.unknown_columns):
            print(f"ignored, since inference never saw them: {', '.join(unknown)}", file=sys.stderr)
        emit(
            {
                "kind": "end",
                "steps": steps,
                **({"best_epoch": patience.best_epoch} if patience else {}),
                "samples": samples,
                "seconds": seconds,
                "samples_per_second": seconds and timed_samples / seconds,
                "skipped_lines": skipped | {"test": material.skipped_in_test()},
                "skipped_batches": trainer.stats().skipped_batches,
                "failovers": trainer.stats().failovers,
                "test": _defined(scores),
                "recent": _defined(recent),
            }
        )


def _epochs_to_reach(job: Job, trainer: cleave.Trainer, patience: Patience | None) -> Iterator[int]:
    """One at a time with patience, since `stop` would take several trainers one step further."""
    if job.is_stream:
        return
    if not patience:
        yield job.epochs
        return
    for epoch in range(trainer.epoch + 1, job.epochs + 1):
        patience.catch_up()
        # A job that was killed after its last verdict first comes back to that step.
        has_ended = patience.is_over and trainer.steps >= patience.step
        if has_ended or trainer.steps >= (job.max_steps or math.inf):
            return
        yield epoch


def _all_skipped(
    job: Job, trainer: cleave.Trainer, material: Material, resumed: bool
) -> int | None:
    """The bad lines of the training data, if the trainers' own counts do not add up to them."""
    if job.log is not None:
        return material.count_skipped()
    if job.is_stream or not job.data.get("skip_bad_lines") or pipe_among(job.data["paths"]):
        return None
    may_be_dealt_anew = job.trainer["mode"] == "async" and trainer.world_size > 1
    # After a failover, trainer 0 may be gone.
    counts = trainer.stats().failovers or ((resumed or may_be_dealt_anew) and trainer.rank == 0)
    return material.count_skipped() if counts and trainer.epoch >= job.epochs else None


def _defined(metrics: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN, which is what the AUC of one class is."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


def main() -> NoReturn:
    def work() -> None:
        job = Job(**json.load(sys.stdin))
        train(job, job.open(), lambda record: print(json.dumps(record), flush=True))

    sys.exit(report_failure("error", work))
