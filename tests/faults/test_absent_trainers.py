"""When a trainer is missing, the others do its part or fail."""

import os
import signal
import sys

import numpy as np
import pytest

import cleave
from cleave import nn, optim
from support.command import Command, wait_until
from support.jobs import ProcessJob, ThreadJob

SAMPLES = 600
QUICK = {"CLEAVE_DEAD_SECONDS": 2}


def model():
    """Row i counts the times that sample i was trained on, and `seen` the samples scored."""
    with cleave.Program() as program:
        rows = nn.lookup(cleave.table("uses", 1, init=0.0), cleave.input("sample", [None], "int64"))
        optim.SGD(1.0).minimize(nn.sum(rows * -1.0))
        nn.metric(nn.sum(nn.ones_like(rows)), name="seen")
    return program


def dataset(samples=SAMPLES):
    return cleave.dataset({"sample": np.arange(samples)}, batch_size=10, shuffle=True)


def uses(trainer):
    return set(trainer.read("uses", np.arange(SAMPLES))[:, 0])


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_one_rank_alone_trains_on_and_scores_all_of_a_dataset(mode):
    def work(cluster):
        with cleave.Trainer(model(), mode, cluster=cluster) as trainer:
            if cluster.rank == 1:
                trainer.train(dataset(), 2)
                assert uses(trainer) == {2}
                assert trainer.evaluate(dataset())["seen"] == SAMPLES
                assert trainer.evaluate(dataset().batches(1, 3))["seen"] == SAMPLES
            trainer.write("learning_rate", 1)

    ThreadJob(trainers=3).run(work)


def test_calls_on_different_datasets_are_not_mixed():
    def work(cluster):
        with cleave.Trainer(model(), cluster=cluster) as trainer:
            sizes = [70, SAMPLES][cluster.rank :]
            return [trainer.evaluate(dataset(size))["seen"] for size in sizes]

    assert ThreadJob().run(work) == [[70, SAMPLES], [SAMPLES]]


@pytest.mark.parametrize("own_batches", [False, True])
def test_a_callback_scores_everything_at_an_uneven_last_step(own_batches):
    def work(cluster):
        def evaluate(event):
            test = list(dataset().batches(cluster.rank, 3)) if own_batches else dataset()
            seen.append((event.step, trainer.evaluate(test)["seen"]))

        seen = []
        with cleave.Trainer(model(), cluster=cluster) as trainer:
            trainer.train(dataset(40), on_event=evaluate, report_seconds=0)
        return seen

    assert ThreadJob(trainers=3).run(work) == [[(1, SAMPLES), (2, SAMPLES), (2, SAMPLES)]] * 3


def train_async(dies_in, own_batches=False):
    def data():
        return list(dataset().batches(trainer.rank, 3)) if own_batches else dataset()

    with cleave.Trainer(model(), "async") as trainer:
        dies = trainer.rank == 0 and dies_in == "train"
        trainer.train(
            data(), 1 if own_batches else 2, on_event=die if dies else None, report_seconds=0
        )
        if trainer.rank == 0:
            die()
        return uses(trainer), trainer.evaluate(data())["seen"]


def test_the_others_train_on_and_score_a_dead_async_trainers_share(tmp_path):
    with ProcessJob(tmp_path, trainers=3, **QUICK) as job:
        job.all_pservers()
        _, *others = [job.trainer(rank, train_async, "train") for rank in range(3)]
        assert [other.succeeds() for other in others] == [({2}, SAMPLES)] * 2


@pytest.mark.parametrize(
    ("dies_in", "cause"), [("train", "were not trained on"), ("evaluate", "cannot be scored")]
)
def test_the_others_fail_if_its_batches_were_its_own(tmp_path, dies_in, cause):
    with ProcessJob(tmp_path, trainers=3, **QUICK) as job:
        job.all_pservers()
        _, *others = [job.trainer(rank, train_async, dies_in, True) for rank in range(3)]
        for other in others:
            assert cause in other.fails().splitlines()[-1]


def start_up_and_train(folder, dies, wait_for=None):
    def hold(event):
        if dies:
            die()
        print("there", flush=True)
        if wait_for:
            wait_until(wait_for.exists)

    with cleave.Trainer(model(), "async") as trainer:
        trainer.write("uses", np.zeros((SAMPLES, 1)), ids=np.arange(SAMPLES))
        trainer.save(folder)
        trainer.load(folder)
        trainer.warm_start(folder)
        trainer.train(dataset(), until_epoch=2, on_event=hold, report_seconds=0)
        trainer.save(folder)
        return uses(trainer)


def return_wrongly(fault):
    if fault == "count":
        os.environ["CLEAVE_TRAINERS"] = "3"
    with cleave.Trainer(model(), "sync" if fault == "plan" else "async"):
        raise ValueError("its start-up broke")


@pytest.mark.parametrize("fault", [None, "count", "plan", "start-up"])
def test_a_trainer_that_returns_resets_nothing_and_fails_nobody(tmp_path, fault):
    folder, go = tmp_path / "saved", tmp_path / "go"
    with ProcessJob(tmp_path, **QUICK) as job:
        pservers = job.all_pservers()
        steady = job.trainer(0, start_up_and_train, folder, False, go)
        job.trainer(1, start_up_and_train, folder, True)
        wait_until(lambda: "trainer 1 is dead" in pservers[0].stderr)
        if fault:
            job.trainer(1, return_wrongly, fault).fails()
        returned = job.trainer(1, start_up_and_train, folder, False)
        wait_until(lambda: returned.stdout or returned.popen.poll())
        go.touch()
        assert [steady.succeeds(), returned.succeeds()] == [{2}, {2}]


def push_to_store(dies, wait_for=None):
    with cleave.KVStore("dist_async") as kv:
        kv.init("w", np.full(1, 100, "float32"))
        assert kv.pull("w") <= 100
        assert kv.pull("w") != 0
        kv.set_optimizer(optim.SGD(1.0))
        kv.init_table("emb", 1, optim.SGD(1.0), init=0.0)
        kv.write_rows("emb", np.full((1, 1), 100, "float32"), [7])
        for _ in range(10):
            kv.pushpull("w", np.ones(1, "float32"))
            kv.push_async("emb", np.ones((1, 1), "float32"), row_ids=[7]).wait()
        if dies:
            die()
        print("there", flush=True)
        if wait_for:
            wait_until(wait_for.exists)
        kv.barrier()
        return kv.pull("w").item(), kv.pull_rows("emb", [7]).item()


def test_a_worker_returns_to_an_async_store_and_resets_nothing(tmp_path):
    with ProcessJob(tmp_path, **QUICK) as job:
        pservers = job.all_pservers()
        steady = job.trainer(1, push_to_store, False, tmp_path / "go")
        job.trainer(0, push_to_store, True)
        wait_until(lambda: "trainer 0 is dead" in pservers[0].stderr)
        returned = job.trainer(0, push_to_store, False)
        wait_until(lambda: returned.stdout or returned.popen.poll())
        (tmp_path / "go").touch()
        assert [steady.succeeds(), returned.succeeds()] == [(70, 70)] * 2


def exit_early(kind, status):
    member = cleave.Trainer(model()) if kind == "trainer" else cleave.KVStore("dist_sync")
    sys.left_open = member
    if member.rank == 1:
        raise SystemExit(status)
    member.train([{"sample": [0]}] * 3) if kind == "trainer" else member.barrier()


@pytest.mark.parametrize("kind", ["trainer", "store"])
@pytest.mark.parametrize("status", [0, 1])
def test_an_exit_outside_a_with_block_fails_the_job_unless_its_status_is_0(tmp_path, kind, status):
    with ProcessJob(tmp_path) as job:
        processes = [job.trainer(rank, exit_early, kind, status) for rank in (0, 1)]
        processes += job.all_pservers()
        assert [process.popen.wait(60) for process in processes] == [status] * 4
        assert not status or "trainer 1 failed: it exited with status 1" in processes[0].stderr


def test_keep_going_does_not_exit_0_without_a_dead_workers_batches():
    script = "import os, cleave; kv = cleave.KVStore('dist_async'); kv.barrier()\n"
    script += "os.kill(os.getpid(), 9) if kv.rank else print('done')"
    with Command(
        "launch", "--trainers", 2, "--keep-going", "--", sys.executable, "-c", script
    ) as job:
        assert "none could take over trainer 1's batches" in job.finish(1).stderr
        assert "done" in job.stdout


@pytest.mark.parametrize("placement", [["--pservers", 1], ["--colocate"]])
@pytest.mark.parametrize("rank", [0, 1])
def test_launch_ends_when_a_trainer_exits_before_it_joins(placement, rank):
    script = f"import os, cleave; os.environ['CLEAVE_RANK'] == '{rank}'"
    script += " or cleave.KVStore('dist_sync').barrier()"
    with Command("launch", "--trainers", 2, *placement, "--", sys.executable, "-c", script) as job:
        last = job.finish(1, seconds=30).stderr.splitlines()[-1]
    assert f"trainer {rank} exited with status 0, before it had joined the job" in last
