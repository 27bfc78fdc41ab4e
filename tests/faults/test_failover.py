"""With copies, a job outlives its pservers, and ends with the bits of an undisturbed run."""

import signal

import numpy as np
import pytest

import cleave
from cleave import nn, optim
from support import failover
from support.command import wait_until
from support.failover import Gates, await_view, train, train_with
from support.jobs import ProcessJob, ThreadJob, free_addresses

TABLES = {
    "plain": {},
    "bounded": {"admit_after": 2, "expire_after": 60, "max_rows": 700},
    "bfloat16": {"dtype": "bfloat16"},
}


def undisturbed(**options):
    return ThreadJob(pservers=1).run(lambda cluster: train(cluster=cluster, **options))[0][0]


def job_with_copies(tmp_path, **variables):
    return ProcessJob(tmp_path, CLEAVE_COPIES=2, CLEAVE_VIEWS=tmp_path / "views", **variables)


def kill_each_in_turn(job, pservers, gates, *flags):
    """The second kill leaves only copies that were made behind the steps."""
    for index, pserver in enumerate(pservers):
        gates.reach(1 + 2 * index)
        gates.open(1 + 2 * index)
        pserver.signal(signal.SIGKILL)
        pserver.popen.wait()
        job.pserver(index, *flags)
        await_view(job.addresses[index], 2)
        gates.open(2 + 2 * index)


@pytest.mark.parametrize("kind", [*TABLES, "spilled", "grpc"])
def test_a_sync_job_outlives_both_of_its_pservers(tmp_path, kind):
    gates, table = Gates(tmp_path, 4), TABLES.get(kind)
    flags = ["--spill", tmp_path, "--memory-limit", "1M"] if kind == "spilled" else []
    options = {"checkpoint_dir": tmp_path / "run", "checkpoint_every": 41, "copies": 2}
    with ProcessJob(tmp_path, CLEAVE_SHARED_MEMORY=int(kind != "grpc")) as job:
        pservers = [job.pserver(index, *flags) for index in range(2)]
        arguments = options | {"gates": gates, "table": table}
        trainers = [job.trainer(rank, train_with, arguments) for rank in range(2)]
        kill_each_in_turn(job, pservers, gates, *flags)
        results = [trainer.succeeds() for trainer in trainers]
        wait_until(lambda: not list((tmp_path / "run").glob("views-*")))
    expected = undisturbed(table=table)
    assert [(bits == expected, stats.failovers) for bits, stats in results] == [(True, 2)] * 2
    saved = failover.bits_of(
        failover.model(**table or {}), cleave.Checkpoint(tmp_path / "run").read
    )
    assert saved | {"samples": 2 * failover.SAMPLES} == expected


def test_a_frozen_pserver_that_comes_back_changes_nothing(tmp_path):
    gates = Gates(tmp_path, 3)
    with job_with_copies(tmp_path, CLEAVE_DEAD_SECONDS=4) as job:
        frozen, other = job.all_pservers()
        trainers = [job.trainer(rank, train_with, {"gates": gates}) for rank in range(2)]
        gates.reach(1)
        gates.open(1)
        frozen.signal(signal.SIGSTOP)
        gates.reach(2)
        gates.open(2)
        frozen.signal(signal.SIGCONT)
        wait_until(lambda: "joins the job again" in frozen.stderr)
        await_view(job.addresses[0], 2)
        other.signal(signal.SIGKILL)
        gates.open(3)
        assert [trainer.succeeds()[0] for trainer in trainers] == [undisturbed()] * 2
        frozen.succeeds()


def test_a_job_that_loses_both_copies_says_so(tmp_path):
    gates = Gates(tmp_path, 2)
    with job_with_copies(tmp_path, pservers=3) as job:
        *doomed, last = job.all_pservers()
        trainers = [job.trainer(rank, train_with, {"gates": gates}) for rank in range(2)]
        gates.reach(1)
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pserver in doomed:
                pserver.signal(number)
        gates.open(1)
        for process in (*trainers, last):
            assert "the job has no other copy of its values" in process.fails(20)


def counting_model(width=1):
    with cleave.Program() as program:
        rows = nn.lookup(cleave.table("emb", width, init=0.0), cleave.input("id", [None], "int64"))
        optim.SGD(1.0).minimize(-nn.sum(rows))
    return program


def count_uses(gates):
    with cleave.Trainer(counting_model(), "async", overlap=True) as trainer:
        data = cleave.dataset({"id": np.arange(20000)}, batch_size=50)
        trainer.train(data, max_steps=40)
        for gate in range(1, 5):
            gates.wait_at(gate)
            trainer.train(data, until_epoch=gate)
        return set(trainer.read("emb", np.arange(20000))[:, 0])


def test_an_async_job_applies_each_push_once(tmp_path):
    gates = Gates(tmp_path, 4)
    with job_with_copies(tmp_path) as job:
        pservers = job.all_pservers()
        trainers = [job.trainer(rank, count_uses, gates) for rank in range(2)]
        kill_each_in_turn(job, pservers, gates)
        assert [trainer.succeeds() for trainer in trainers] == [{4}] * 2


def use_a_store(gates):
    with cleave.KVStore("dist_sync") as store:
        store.set_optimizer(optim.SGD(1.0))
        store.init("w", np.zeros(3, "float32"))
        store.init_table("emb", 2, optim.SGD(1.0), init=0.0)
        sums = set()
        for gate in range(1, 5):
            gates.wait_at(gate)
            for _ in range(50):
                store.push_async("w", -np.ones(3, "float32"))
                store.push_async("emb", -np.ones((64, 2), "float32"), row_ids=np.arange(64))
                large = np.full(300_000, store.rank + 1, "float32")
                sums |= set(store.allreduce(large, op="sum", out=large))
        return sums, set(store.pull("w")), set(store.pull_rows("emb", np.arange(64)).ravel())


def test_a_store_keeps_its_pushes_and_sums(tmp_path):
    gates = Gates(tmp_path, 4)
    with job_with_copies(tmp_path) as job:
        pservers = job.all_pservers()
        workers = [job.trainer(rank, use_a_store, gates) for rank in range(2)]
        kill_each_in_turn(job, pservers, gates)
        assert [worker.succeeds() for worker in workers] == [({3}, {400}, {400})] * 2


@pytest.mark.parametrize("copies", [1, 2])
def test_pservers_join_and_drain_while_the_job_runs(tmp_path, copies):
    gates = Gates(tmp_path, 4)
    variables = {"CLEAVE_MAX_PSERVERS": 6, "CLEAVE_COPIES": copies, "CLEAVE_VIEWS": tmp_path}
    with ProcessJob(tmp_path, **variables) as job:
        pservers, first = job.all_pservers(), job.addresses[0]
        trainers = [job.trainer(rank, train_with, {"gates": gates}) for rank in range(2)]
        gates.reach(1)
        before = await_view(first, 2, copies > 1)
        assert "takes in 1 more" in cleave.resize(job.addresses[1], pservers=3)
        (third,) = free_addresses(1)
        joining = ["--spare", "--rendezvous", first, "--drained-status", 75]
        spare = job.pserver(1, *joining, listen=third)
        gates.open(1)
        wait_until(lambda: await_view(first, 3, copies > 1).count(third) == 2)
        after = await_view(first, 3, copies > 1)
        assert sum(old != new for old, new in zip(before, after, strict=True)) == 2
        gates.open(2)
        pservers[1].signal(signal.SIGTERM)
        pservers[1].succeeds()
        with pytest.raises(cleave.Error, match="cut into 6 places"):
            cleave.resize(first, pservers=6 * copies + 1)
        gates.open(3)
        if copies == 1:
            assert "1 of 2 pservers are draining" in cleave.resize(third, pservers=1)
            assert set(await_view(first, 1, False)) == {first}
            assert spare.popen.wait(30) == 75
        gates.open(4)
        results = [trainer.succeeds() for trainer in trainers]
    assert [(bits == undisturbed(), stats.failovers) for bits, stats in results] == [(True, 0)] * 2


@pytest.mark.parametrize("copies", [1, 2])
def test_a_spare_that_comes_first_waits_for_the_job(tmp_path, copies):
    gates = Gates(tmp_path, 1)
    with ProcessJob(tmp_path, CLEAVE_COPIES=copies, CLEAVE_VIEWS=tmp_path) as job:
        job.all_pservers()
        first, (third,) = job.addresses[0], free_addresses(1)
        spare = job.pserver(1, "--spare", "--rendezvous", first, listen=third)
        wait_until(lambda: "awaits its first trainer" in failover.status_of(third))
        trainers = [job.trainer(rank, train_with, {"gates": gates}) for rank in range(2)]
        if copies == 1:
            assert "a spare can join only a job with --copies 2" in spare.fails()
        else:
            await_view(first, 3)
        gates.open(1)
        assert [trainer.succeeds()[0] for trainer in trainers] == [undisturbed()] * 2


def grow_a_table():
    with cleave.Trainer(counting_model(64)) as trainer:
        trainer.train(cleave.dataset({"id": np.arange(1_000_000)}, batch_size=200))
        return trainer.row_count("emb")


def test_a_pserver_that_nears_its_memory_limit_sheds_places(tmp_path):
    def run(folder, **variables):
        folder.mkdir()
        with ProcessJob(folder, trainers=1, CLEAVE_VIEWS=folder, **variables) as job:
            job.pserver(0, "--memory-limit", "100M")
            job.pserver(1)
            trainer = job.trainer(0, grow_a_table)
            return trainer.succeeds() if variables else trainer.fails()

    assert "--spill" in run(tmp_path / "fixed")
    assert run(tmp_path / "moving", CLEAVE_MAX_PSERVERS=8) == 1_000_000


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"copies": 3}, "must be 1 or 2"),
        ({"copies": 2}, "needs a folder that all pservers see"),
        ({"copies": 2, "colocate": True}, "needs two pserver processes"),
        ({"max_pservers": 0}, "must be from 1 to 1024"),
    ],
)
def test_wrong_settings_are_refused(settings, cause):
    with pytest.raises(cleave.Error, match=cause):
        cleave.Trainer(counting_model(), cluster=cleave.Cluster(free_addresses(1), **settings))


def test_copies_need_two_pservers(tmp_path):
    job = ThreadJob(trainers=1, pservers=1)
    with pytest.raises(cleave.Error, match="needs two pservers or more"):
        cleave.Trainer(counting_model(), cluster=job.cluster(0), copies=2, checkpoint_dir=tmp_path)
    job.run(lambda cluster: cleave.Trainer(counting_model(), cluster=cluster).close())
