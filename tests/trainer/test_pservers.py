"""How a job's work is divided and carried changes no bit."""

import dataclasses
import os
import signal
from pathlib import Path

import numpy as np
import pytest

import cleave
from cleave import nn, optim
from support.command import wait_until
from support.jobs import ProcessJob, ThreadJob

IDS, TRAINERS, SAMPLES, STEPS = 20_000, 6, 150, 4
LOSSES = {
    "mean": lambda losses, weight: nn.mean(losses, weight=weight),
    "sum": lambda losses, weight: nn.sum(losses * weight) * 1e-3,
    "two means": lambda losses, weight: nn.mean(losses) + nn.mean(losses, weight=weight),
}


def model(loss="mean", **options):
    """Its tables and layers are large enough for threads, and for gradients to be sent ahead."""
    with cleave.Program() as program:
        ids = cleave.input("ids", [None, 8], "int64")
        dims = {"emb": 16, "first": 1, "odd": 5}
        rows = [nn.flatten(nn.lookup(cleave.table(name, dim), ids)) for name, dim in dims.items()]
        x = nn.concat(rows, axis=1)
        for width in (300, 300, 1):
            x = nn.tanh(nn.linear(x, width))
        total = LOSSES[loss](nn.square(x - 0.5), cleave.input("weight", [None, 1]))
        optim.Adagrad(0.05, **options).minimize(total)
    return program


def batch(step, first, trainers):
    random = np.random.default_rng(step)
    ids = (IDS * random.random((TRAINERS * SAMPLES, 8)) ** 3).astype(np.int64)
    own = slice(first * SAMPLES, (first + trainers) * SAMPLES)
    return {"ids": ids[own], "weight": random.random((len(ids), 1), np.float32)[own]}


def train(program, cluster=None, replicas=TRAINERS, **options):
    with cleave.Trainer(program, cluster=cluster, replicas=replicas, **options) as trainer:
        first = cluster.rank * replicas if cluster else 0
        joining = trainer.stats().bytes_sent  # the first to reach a pserver sends it the plan
        trainer.train(batch(step, first, replicas) for step in range(STEPS))
        stats = trainer.stats()
        stats = dataclasses.replace(stats, bytes_sent=stats.bytes_sent - joining)
        state = {
            name: trainer.read(name, np.arange(IDS)) for name in ("emb", "emb.sum", "first", "odd")
        }
        return state | {"weight": trainer.read("linear_1.weight")}, stats


@pytest.mark.parametrize(
    ("loss", "options"),
    [("mean", {}), ("sum", {}), ("two means", {}), ("mean", {"clip_norm": 0.01})],
)
def test_threads_replicas_and_the_transport_change_no_bit(loss, options):
    expected, _ = train(model(loss, **options), threads=1, pservers=1)
    for processes, pservers, threads, shared_memory in [
        (6, 1, 3, False),
        (3, 2, 2, True),
        (2, 1, 4, False),
        (1, 3, 1, True),
    ]:
        job = ThreadJob(processes, pservers, {"threads": threads}, shared_memory=shared_memory)
        results = job.run(
            lambda cluster: train(model(loss, **options), cluster, TRAINERS // cluster.trainers)
        )
        np.testing.assert_equal(results[0][0], expected)


def test_replicas_send_and_receive_each_row_and_parameter_once():
    def moved(replicas):
        def work(cluster):
            with cleave.Trainer(model(), cluster=cluster, replicas=replicas) as trainer:
                trainer.train([batch(0, 0, 4)] * 20)
                return trainer.stats().bytes_sent, trainer.stats().bytes_received

        return ThreadJob(trainers=1).run(work)[0]

    np.testing.assert_allclose(moved(4), moved(1), rtol=0.01)


@pytest.mark.parametrize("bfloat16_wire", [False, True])
def test_gradients_leave_during_the_backward_pass_and_travel_once(bfloat16_wire):
    plan = cleave.transpile(model(), trainers=2, pservers=2)
    compute = (
        str(plan.optimized_program(0)).partition("block compute:")[2].partition("block push")[0]
    )
    assert compute.index("send_ahead(") < compute.index("linear_0.weight@GRAD")

    def run(shared_memory):
        job = ThreadJob(shared_memory=shared_memory)
        return job.run(lambda cluster: train(model(), cluster, 1, bfloat16_wire=bfloat16_wire))[0]

    (ahead, with_ahead), (at_once, without) = run(False), run(True)
    np.testing.assert_equal(ahead, at_once)
    assert with_ahead.bytes_sent == pytest.approx(without.bytes_sent, rel=0.01)


def test_a_batch_that_is_dropped_after_some_gradients_have_left_changes_nothing():
    def work(cluster, bad):
        with cleave.Trainer(model(), cluster=cluster, skip_non_finite=True) as trainer:
            spoilt = batch(5, 0, 1) | {"weight": np.full((SAMPLES, 1), np.nan, np.float32)}
            trainer.train([batch(0, 0, 1), *[spoilt] * bad, batch(1, 0, 1)])
            assert trainer.stats().skipped_batches == bad
            return trainer.read("linear_1.weight")

    clean, spoilt = (
        ThreadJob(trainers=1, shared_memory=False).run(lambda cluster, bad=bad: work(cluster, bad))
        for bad in (0, 2)
    )
    np.testing.assert_array_equal(spoilt, clean)


def train_for_ever():
    with cleave.Trainer(model()) as trainer:
        for step in range(10**9):
            trainer.step(batch(step % 3, 0, 1))
            print("stepped", flush=True)


def segments_of(process):
    return Path(f"/proc/{process.popen.pid}/maps").read_text().count("memfd:cleave")


@pytest.mark.parametrize(
    ("variables", "shares"),
    [({}, True), ({"CLEAVE_SHARED_MEMORY": 0}, False), ({"CLEAVE_ENCRYPT": 1}, False)],
)
def test_one_host_uses_shared_memory_unless_told_not_to(tmp_path, variables, shares):
    with ProcessJob(tmp_path, trainers=1, pservers=1, **variables) as job:
        trainer = job.trainer(0, train_for_ever)
        pserver = job.pserver(
            0, listen="0.0.0.0:" + job.addresses[0].partition(":")[2] if shares else None
        )
        wait_until(lambda: trainer.stdout.count("stepped") > 50)
        assert 0 < segments_of(trainer) <= 12 if shares else segments_of(trainer) == 0
        assert (segments_of(pserver) > 0) == shares


def read_in_a_fork():
    with cleave.KVStore("dist_async") as store:
        store.init("a", np.ones(100_000, np.float32))
        store.init("b", np.zeros(100_000, np.float32))
        pending = store.pull_async("a")
        store.pull("a")
        if (child := os.fork()) == 0:
            del pending
            os.kill(os.getpid(), signal.SIGKILL)
        os.waitpid(child, 0)
        for _ in range(5):
            store.pull("b")
        return pending.wait().min()


def test_a_result_that_is_still_in_shared_memory_outlives_later_messages_and_a_fork(tmp_path):
    with ProcessJob(tmp_path, trainers=1, pservers=1) as job:
        job.pserver(0)
        assert job.trainer(0, read_in_a_fork).succeeds() == 1
