"""Several trainers over gRPC, with nothing going wrong but their data being uneven."""

import re
import time

import numpy as np
import pytest

import cleave
from cleave import nn, optim
from support.clicks import (
    SLICED,
    TEN_IDS,
    assert_equals_local,
    batches,
    click_model,
    counting_model,
    joined,
    state_of,
    train_and_read,
)
from support.command import wait_until
from support.jobs import ThreadJob, free_addresses, in_thread
from support.relay import Relay


def test_hang_1_trainers_with_10_7_and_0_batches():
    program, data = click_model(), [batches(0, 10), batches(1, 7), []]

    def work(cluster):
        events = []
        with cleave.Trainer(program, cluster=cluster, **SLICED) as trainer:
            trainer.train(data[cluster.rank], epochs=2, on_event=events.append)
            ends = [event for event in events if event.kind == "epoch_end"]
            assert [(end.step, end.samples) for end in ends] == [(10, 102), (20, 204)]
            return state_of(program, trainer.read), ends[1].metrics

    results = ThreadJob(trainers=3).run(work)
    assert results[0][1] == results[1][1] == results[2][1]
    for state, _ in results:
        assert_equals_local(state, program, joined(*data) * 2)


def test_hang_3_batches_of_no_rows(device):
    program = click_model(optim.Adam(0.02, eps=1e-3, weight_decay=0.1))
    data, empty = [batches(rank, 6) for rank in range(2)], batches(0, 1, size=0)[0]
    data[1][1] = data[0][3] = data[1][3] = empty

    def work(cluster):
        states = []
        with cleave.Trainer(program, device=device, cluster=cluster, **SLICED) as trainer:
            for feed in data[cluster.rank]:
                assert np.isfinite(trainer.step(feed, ["loss"])["loss"])
                states.append(state_of(program, trainer.read))
        return states

    states = ThreadJob().run(work)[0]
    np.testing.assert_equal(states[3], states[2])
    assert_equals_local(states[1], program, joined(*data)[:2])
    assert_equals_local(states[5], program, joined(*data))


def test_hang_12_sixty_four_trainers_wait_in_one_step():
    # A pserver always has two threads: one for its connections, and one for its programs.
    program, data = click_model(), [batches(rank, 3, size=2) for rank in range(64)]
    states = ThreadJob(trainers=64, pservers=1).run(train_and_read(program, data))
    assert_equals_local(states[63], program, joined(*data))


def test_wrong_2_delays_change_no_bit():
    program, data = click_model(), [batches(rank, 50) for rank in range(3)]
    work = train_and_read(program, data)

    def delayed_run(seed):
        job = ThreadJob(trainers=3)
        with Relay(job.addresses[0], 0.02, seed) as a, Relay(job.addresses[1], 0.02, -seed) as b:
            job.addresses = [a.address, b.address]
            return job.run(work)[0]

    runs = [in_thread(delayed_run, seed) for seed in range(5)]
    undelayed = ThreadJob(trainers=3, pservers=1).run(work)[0]
    assert undelayed["@STEP"] == 50
    for run in runs:
        np.testing.assert_equal(run.result(100), undelayed)


def test_processes_with_replicas_and_a_global_norm_equal_local():
    program = click_model(optim.Momentum(0.3, clip_norm=0.2))
    data = [batches(0, 8, size=5), batches(1, 5, size=1)]
    states = ThreadJob(pservers=3).run(train_and_read(program, data, replicas=2))
    assert_equals_local(states[0], program, joined(*data))


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_colocated_trainers_need_only_a_rendezvous(mode):
    program = click_model() if mode == "sync" else counting_model()
    data = [batches(rank, 8 - rank) if mode == "sync" else [TEN_IDS] * 5 for rank in range(3)]
    place = {"rendezvous": free_addresses(1)[0], "trainers": 3, "colocate": True}

    def work(rank):
        cluster = cleave.Cluster(rank=rank, **place)
        state = train_and_read(program, data, mode=mode)(cluster)
        cleave.disconnect(cluster)
        return state

    states = [each.result(60) for each in [in_thread(work, rank) for rank in (2, 1, 0)]]
    if mode == "sync":
        np.testing.assert_equal(states[0], ThreadJob(3, 1).run(train_and_read(program, data))[0])
    else:
        assert (states[0]["emb"][:10] == -15).all()


def test_pservers_serve_one_trainer_after_another():
    first, second = click_model(), click_model(optim.SGD(0.5))
    data = [batches(rank, 5) for rank in range(2)]
    states = ThreadJob().run(
        lambda cluster: [train_and_read(program, data)(cluster) for program in (first, second)]
    )[0]
    assert_equals_local(states[0], first, joined(*data))
    assert_equals_local(states[1], second, joined(*data))


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_write_takes_trainer_0s_value_and_everyones_rows(mode):
    def work(cluster):
        rank = cluster.rank
        with cleave.Trainer(click_model(), mode, cluster=cluster, **SLICED) as trainer:
            trainer.write("fc1.weight", np.arange(112).reshape(14, 8) + rank)
            trainer.write("emb", [[rank] * 4, [7] * 4], ids=[rank, -7])
            with pytest.raises(cleave.Error, match=r"id 9 .* conflicts"):
                trainer.write("emb", [[rank] * 4], ids=[9])
            assert (trainer.read("fc1.weight") == np.arange(112).reshape(14, 8)).all()
            assert trainer.read("emb", ids=[[1, 0], [-7, 1]])[..., 0].tolist() == [[1, 0], [7, 1]]
            return trainer.row_count("emb")

    assert ThreadJob().run(work) == [3, 3]


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_conflicting_calls_are_listed_to_all(mode, tmp_path):
    def work(cluster):
        with cleave.Trainer(click_model(), mode, cluster=cluster) as trainer:
            with pytest.raises(cleave.Error, match=r"trainer 0 is in save.*trainer 1 is in write"):
                trainer.write("fc1.bias", np.ones(8)) if cluster.rank else trainer.save(tmp_path)
            return trainer.train(batches(cluster.rank, 2)).samples

    assert ThreadJob().run(work) == [24, 24]


def test_a_trainer_in_a_later_call_sits_out_steps_and_evaluations(tmp_path):
    program, data = click_model(), [batches(0, 6), batches(1, 2)]

    def work(cluster):
        with cleave.Trainer(program, cluster=cluster) as trainer:
            for feed in data[cluster.rank]:
                trainer.step(feed)
            if cluster.rank == 0:
                assert trainer.evaluate(data[0])["loss"] > 0
            trainer.save(tmp_path)

    ThreadJob().run(work)
    assert_equals_local(state_of(program, cleave.Checkpoint(tmp_path).read), program, joined(*data))


def test_a_bad_batch_in_evaluate_is_an_error_on_every_trainer():
    def work(cluster):
        feeds = batches(cluster.rank, 2) + [{"dense": np.zeros((1, 2))}] * cluster.rank
        with cleave.Trainer(click_model(), cluster=cluster) as trainer:
            with pytest.raises(cleave.Error, match="input 'ids'"):
                trainer.evaluate(feeds)
            return trainer.evaluate(feeds[:2])

    first, second = ThreadJob().run(work)
    assert first == second


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_one_trainer_stops_all(mode):
    def work(cluster):
        def feeds():
            for number in range(10**9):
                if cluster.rank == 1 and number == 10:
                    trainer.stop()
                yield TEN_IDS

        with cleave.Trainer(counting_model(), mode, cluster=cluster) as trainer:
            assert trainer.train(feeds()).stopped
            return trainer.steps, trainer.read("w")[0]

    first, second = ThreadJob().run(work)
    assert first == second == (first[0], -first[0])


@pytest.mark.parametrize("overlap", [False, True])
def test_max_lead_holds_a_fast_trainer_back(overlap):
    job, go = ThreadJob(), []

    def work(cluster):
        options = {"max_lead": 3, "overlap": overlap, "cluster": cluster}
        with cleave.Trainer(counting_model(), "async", **options) as trainer:
            wait_until(lambda: cluster.rank == 0 or go)
            trainer.train([TEN_IDS] * (20 - 15 * cluster.rank))
            return trainer.read("w")[0]

    trainers = [job.start(work, rank) for rank in range(2)]
    wait_until(lambda: "max_lead awaits trainer 1" in cleave.status(job.addresses[0]))
    time.sleep(0.2)
    assert re.findall(r"has taken (\d+)", cleave.status(job.addresses[0])) == ["3", "0"]
    go.append(True)
    assert [trainer.result(60) for trainer in trainers] == [-25, -25]
    job.wait()


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_origin_5_executors_drive_both_sides(mode):
    plan = cleave.transpile(counting_model(), trainers=2, pservers=3, mode=mode)
    cluster = cleave.Cluster(pservers=free_addresses(3), trainers=2)
    pservers = [in_thread(cleave.Executor(cluster).run, plan.pserver_program(p)) for p in range(3)]
    done = []

    def work(program):
        with cleave.Executor(cluster) as executor:
            for _ in range(50):
                executor.run(program, TEN_IDS)
            done.append(True)
            wait_until(lambda: len(done) == 2)
            return executor.read(program, "emb", ids=np.arange(11))

    for trainer in [in_thread(work, plan.trainer_program(t)) for t in range(2)]:
        assert trainer.result(60).tolist() == [[-100] * 8] * 10 + [[0] * 8]
    assert [pserver.result(30) for pserver in pservers] == [{}, {}, {}]


@pytest.mark.parametrize("megabytes", [4 - 2**-18, 4 + 2**-18, 64])
def test_limit_1_large_values_travel_exactly(megabytes):
    size = int(megabytes * 2**18)
    with cleave.Program() as program:
        w = cleave.parameter("w", [size], init=0.0)
        optim.SGD(1).minimize(nn.sum(cleave.input("x", [None, size]) * w))
    x = np.random.default_rng(0).random((1, size), "float32")

    def work(cluster):
        with cleave.Trainer(program, cluster=cluster) as trainer:
            trainer.step({"x": x})
            return trainer.read("w")

    assert np.array_equal(ThreadJob(1, 1).run(work)[0], -x[0])


def test_limit_1_two_million_ids_at_once():
    with cleave.Program() as program:
        ids = cleave.input("ids", [None], "int64")
        rows = nn.lookup(cleave.table("emb", dim=2, init=0.0), ids, name="rows")
        optim.SGD(1).minimize(nn.sum(rows * cleave.input("x", [None, 2])))
    feed = {
        "ids": np.arange(2_000_000) * -77,
        "x": np.random.default_rng(0).random((2_000_000, 2), "float32"),
    }

    def work(cluster):
        with cleave.Trainer(program, cluster=cluster) as trainer:
            trainer.step(feed)
            return trainer.predict(feed, "rows")["rows"]

    assert np.array_equal(ThreadJob(1, 2).run(work)[0], -feed["x"])
