"""Where a step's time and bytes go: stats, the trace, and bfloat16 on the wire."""

import collections
import json
import time

import numpy as np
import pytest

import cleave
from cleave import nn, optim
from support.clicks import batches, click_model
from support.jobs import ProcessJob, ThreadJob


def test_stats_tell_a_slow_reader_from_a_slow_peer():
    def slowly(feeds):
        for feed in feeds:
            time.sleep(0.3)
            yield feed

    def work(cluster):
        feeds = batches(cluster.rank, 5)
        with cleave.Trainer(click_model(), cluster=cluster) as trainer:
            trainer.train(slowly(feeds) if cluster.rank == 0 else feeds)
        return trainer.stats()

    reader, waiter = ThreadJob().run(work)
    assert reader.steps == waiter.steps == 5
    assert reader.input_seconds >= 1.5 > waiter.input_seconds
    assert waiter.waiting_seconds > reader.waiting_seconds
    assert 0 < reader.compute_seconds < reader.input_seconds


def train_three_steps():
    with cleave.Trainer(click_model()) as trainer:
        trainer.train(batches(trainer.rank, 3))


def test_one_trace_holds_every_process_in_the_order_of_a_step(tmp_path):
    started = time.time()
    with ProcessJob(tmp_path, CLEAVE_TRACE=tmp_path / "trace.json") as job:
        trainers = [job.trainer(rank, train_three_steps) for rank in range(2)]
        for process in job.all_pservers() + trainers:
            process.succeeds()
    events = json.loads((tmp_path / "trace.json").read_text())
    names = {
        (event["pid"], event["tid"]): event["args"]["name"].partition(" (")[0]
        for event in events
        if event["ph"] == "M"
    }
    assert sorted(names.values()) == ["pserver 0", "pserver 1", "trainer 0", "trainer 1"]
    spans = collections.defaultdict(list)
    for event in events:
        spans[names[event["pid"], event["tid"]], event["name"]].append(event)
    for number in range(2):
        computed = spans[f"trainer {number}", "compute"]
        updated = spans[f"pserver {number}", "optimize.emb"]
        times = [span["ts"] for pair in zip(computed, updated, strict=True) for span in pair]
        assert len(times) == 6
        assert times == sorted(times)
        assert started < times[0] / 1e6 < time.time()


def test_a_trace_that_cannot_be_written_is_reported_and_the_job_goes_on(tmp_path):
    with ProcessJob(tmp_path, 1, 1, CLEAVE_TRACE=tmp_path / "missing/trace.json") as job:
        job.pserver(0)
        trainer = job.trainer(0, train_three_steps)
        trainer.succeeds()
    assert "missing/trace.json (CLEAVE_TRACE) ends: No such file" in trainer.stderr


def rounded(values):
    """To eight significant bits, ties to even."""
    fraction, exponent = np.frexp(values)
    return np.ldexp(np.rint(fraction * 256) / 256, exponent).astype("float32")


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_bfloat16_rounds_what_a_step_moves_and_nothing_else(mode):
    with cleave.Program() as program:
        rows = nn.lookup(cleave.table("emb", dim=64), cleave.input("ids", [None], "int64"))
        x = cleave.input("x", [None, 64])
        optim.SGD(1).minimize(nn.sum(nn.identity(rows, name="rows") * x))
    start, x = np.random.default_rng(0).normal(size=(2, 500, 64)).astype("float32")
    x[0, :2] = 1 + 2**-8, 1 + 3 * 2**-8
    feed = {"ids": np.arange(500), "x": x}

    def work(cluster):
        with cleave.Trainer(program, mode, cluster=cluster, bfloat16_wire=True) as trainer:
            trainer.write("emb", start, ids=feed["ids"])
            np.testing.assert_array_equal(trainer.predict(feed, "rows")["rows"], start)
            before = trainer.stats()
            np.testing.assert_array_equal(trainer.step(feed, "rows")["rows"], rounded(start))
            after = trainer.stats()
            np.testing.assert_array_equal(trainer.read("emb", feed["ids"]), start - rounded(x))
            return (
                after.bytes_sent - before.bytes_sent,
                after.bytes_received - before.bytes_received,
            )

    for moved in ThreadJob(trainers=1).run(work)[0]:
        assert x.nbytes / 2 < moved < 0.55 * x.nbytes
