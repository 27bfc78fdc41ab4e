"""Streams on several trainers, and across `kill -9`."""

import contextlib
import itertools
import os
import signal
import time
from pathlib import Path

import pytest

import cleave
from support.broker import Broker
from support.command import wait_until
from support.jobs import ProcessJob, ThreadJob
from support.streams import (
    as_csv,
    as_json,
    assert_each_once,
    counting_model,
    numbered,
    publish,
    saved_samples,
)


@pytest.fixture
def stream(request, tmp_path):
    """Its path, and a function that adds some events to it."""
    if request.param == "topic":
        with Broker(partitions=4) as broker:
            yield broker.url, lambda numbers: broker.send(as_json(numbers))
        return

    def add(numbers):
        for first in numbers[::500]:
            part = range(first, min(first + 500, numbers.stop))
            publish(tmp_path / "logs" / f"{first}.csv", as_csv(part))

    yield tmp_path / "logs", add


def train_until_sigterm(path, run, options):
    def slowly(feed):
        time.sleep(0.002)
        return feed

    with cleave.Trainer(counting_model(), checkpoint_dir=run, **options) as trainer:
        signal.signal(signal.SIGTERM, lambda *_: trainer.stop())
        trainer.train(numbered(path, batch_size=20).map(slowly))
        return trainer.stats().steps


@contextlib.contextmanager
def started(folder, path, trainers, options, **variables):
    with ProcessJob(folder, trainers, 2, **variables) as job:
        coordinator, _ = job.all_pservers()

        def start(rank):
            return job.trainer(rank, train_until_sigterm, path, folder / "run", options)

        yield [start(rank) for rank in range(trainers)], start, coordinator


def wait_for_save(run, samples, trainers):
    def is_saved():
        assert all(each.popen.poll() is None for each in trainers), [t.stderr for t in trainers]
        return saved_samples(run) >= samples

    wait_until(is_saved)


SYNC, ASYNC, OVERLAP = {}, {"mode": "async"}, {"mode": "async", "overlap": True}
LARGE = pytest.mark.large


@pytest.mark.parametrize(
    ("stream", "options", "counts"),
    [
        ("files", SYNC, (2, 1, 2)),
        ("topic", OVERLAP, (2, 1, 2)),
        pytest.param("files", ASYNC, (3, 3, 2, 1, 3, 2), marks=LARGE),
        pytest.param("topic", SYNC, (3, 3, 2, 1, 3, 2), marks=LARGE),
    ],
    indirect=["stream"],
)
def test_each_event_is_trained_once_across_kills_on_any_trainers(tmp_path, stream, options, counts):
    (path, add), run, events = stream, tmp_path / "run", 0
    # So many are to come that each kill falls between saves, with steps that no save has.
    for trainers in counts[:-1]:
        add(range(events, events := saved_samples(run) + 12_345))
        with started(tmp_path, path, trainers, options | {"checkpoint_every": 25}) as (running, *_):
            wait_for_save(run, saved_samples(run) + 1000, running)
            time.sleep(0.02)
        assert saved_samples(run) < events
    with started(tmp_path, path, counts[-1], options) as (running, *_):
        wait_for_save(run, events, running)
        running[-1].signal(signal.SIGTERM)
        assert all(trainer.succeeds() > 0 for trainer in running)
    assert_each_once(run, range(events))


@LARGE
@pytest.mark.parametrize("stream", ["files", "topic"], indirect=True)
def test_async_trainers_take_over_a_dead_ones_part_and_give_it_back(tmp_path, stream):
    (path, add), run = stream, tmp_path / "run"
    add(range(5000))
    with started(tmp_path, path, 2, ASYNC, CLEAVE_DEAD_SECONDS=2) as job:
        (first, second), start, coordinator = job
        wait_for_save(run, 5000, [first, second])
        second.signal(signal.SIGKILL)
        add(range(5000, 10_000))
        wait_for_save(run, 10_000, [first])
        second = start(1)
        wait_until(lambda: "trainer 1 is back" in coordinator.stderr)
        time.sleep(1)
        add(range(10_000, 15_000))
        wait_for_save(run, 15_000, [first, second])
        first.signal(signal.SIGTERM)
        assert first.succeeds() > 0
        assert second.succeeds() > 0
    assert_each_once(run, range(15_000))


@pytest.mark.parametrize("mode", ["sync", pytest.param("async", marks=LARGE)])
def test_an_idle_stream_is_no_stall_and_all_trainers_get_its_events(tmp_path, mode, capfd):
    logs, run = tmp_path / "logs", tmp_path / "run"
    publish(logs / "only.csv", as_csv(range(3)))  # so that one trainer never has a batch

    def work(cluster):
        events = []
        with cleave.Trainer(counting_model(), mode, cluster=cluster, checkpoint_dir=run) as trainer:
            trainer.train(numbered(logs), max_steps=2, on_event=events.append)
        return [(event.step, event.samples, event.metrics) for event in events]

    job = ThreadJob(stall_seconds=1, timeout_seconds=2)
    trainers = [job.start(work, rank) for rank in range(2)]
    wait_until(lambda: saved_samples(run) == 3)
    time.sleep(2.5)
    with (logs / "only.csv").open("a") as file:
        file.write(as_csv([0], header=""))
    # The loss is minus the counts so far, and only the last event has been seen before.
    expected = [(1, 3, {"loss": 0}), (2, 4, {"loss": -1})]
    assert [trainer.result(30) for trainer in trainers] == [expected] * 2
    job.wait()
    assert "has waited" not in capfd.readouterr().err


def test_trainers_that_read_a_stream_differently_are_refused(tmp_path):
    publish(tmp_path / "a.csv", "n,m\n1,2\n")

    def work(cluster):
        column = "nm"[cluster.rank]
        data = cleave.dataset(tmp_path, inputs={"n": column}, ids=column, follow=True)
        with cleave.Trainer(counting_model(), cluster=cluster) as trainer:
            trainer.train(data)

    job = ThreadJob()
    errors = job.errors([job.start(work, rank) for rank in range(2)])
    assert all("train on different datasets" in error for error in errors)


def memory_over_steps(path, run):
    def note(event):
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        sizes.append((event.step, resident))

    sizes = []
    schema = cleave.Schema.from_json((run.parent / "schema.json").read_text())
    program = cleave.models.build("logistic", cleave.models.Features.of(schema))
    with cleave.Trainer(program, checkpoint_dir=run, cluster=cleave.Cluster()) as trainer:
        data = schema.dataset(path, follow=True, batch_size=2)
        trainer.train(data, max_steps=3_000_000, on_event=note)
    return sizes


@pytest.mark.large
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("kind", ["files", "topic"])
def test_memory_stays_flat_for_a_million_steps(tmp_path, kind):
    lines = [f"u{n % 97},i{n % 89},{int(n % 3 == 0)}" for n in range(1000)]
    text, logs, run = (
        "\n".join(["user,item,click", *lines, ""]),
        tmp_path / "logs",
        tmp_path / "run",
    )
    publish(logs / "0.csv", text)
    (tmp_path / "schema.json").write_text(cleave.Schema.infer(logs).to_json())
    with Broker(partitions=2) as broker, ProcessJob(tmp_path) as job:
        path = logs if kind == "files" else broker.url
        trainer = job.trainer(0, memory_over_steps, path, run)
        for sent in itertools.count():
            wait_until(
                lambda sent=sent: (
                    trainer.popen.poll() is not None or saved_samples(run) >= (sent - 100) * 1000
                )
            )
            if trainer.popen.poll() is not None:
                break
            if kind == "topic":
                broker.send(lines)
            else:
                publish(logs / f"{sent + 1}.csv", text)
                (logs / f"{sent - 200}.csv").unlink(missing_ok=True)
        sizes = trainer.succeeds()
    # The pool of buffers and the reader's queues fill up at first.
    first, second, third = (max(s for step, s in sizes if step <= n * 10**6) for n in (1, 2, 3))
    print("MiB by each million steps:", first >> 20, second >> 20, third >> 20)
    assert sizes[-1][0] == 3_000_000
    assert third - second < 10 * 2**20
    assert third < 1.25 * first


def test_a_rotated_log_stays_with_its_trainer(tmp_path):
    log, run = tmp_path / "logs" / "app.csv", tmp_path / "run"
    publish(log, as_csv([0]))
    with started(tmp_path, log.parent, 2, SYNC) as (running, *_):
        wait_for_save(run, 1, running)
        for n, ending in enumerate([".1", ".2", ".10", "-20240530", "-20240531"], 1):
            log.rename(f"{log}{ending}")
            publish(log, as_csv([n]))
            wait_for_save(run, n + 1, running)
        running[-1].signal(signal.SIGTERM)
        assert sorted(trainer.succeeds() for trainer in running) == [0, 6]
    assert_each_once(run, range(6))
