"""Connections that break, peers that do not belong, and what long runs leave behind."""

import re
import signal
import time
from pathlib import Path

import numpy as np
import pytest

import cleave
from cleave import nn, optim
from support.clicks import TEN_IDS, batches, click_model, counting_model, train_and_read
from support.command import wait_until
from support.jobs import ProcessJob, ThreadJob, free_addresses, in_thread
from support.relay import Relay


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_wrong_11_a_push_whose_reply_is_lost_is_applied_once(mode):
    job = ThreadJob(trainers=1, pservers=1)

    def on_event(event):
        if event.step == 2:
            relay.swallows = {"replies"}

    def work(cluster):
        with cleave.Trainer(counting_model(), mode, cluster=cluster) as trainer:
            trainer.train([TEN_IDS] * 5, on_event=on_event, report_seconds=0)
            return trainer.read("emb", ids=np.arange(10))

    with Relay(job.addresses[0]) as relay:
        trainer = job.start(work, 0, pservers=[relay.address])
        wait_until(lambda: "at step 3" in cleave.status(job.addresses[0]) and relay.swallowed)
        relay.reset()
        assert (trainer.result(60) == -5).all()
        assert relay.connections == 2
        job.wait()


@pytest.mark.parametrize("encrypt", [None, True])
@pytest.mark.parametrize("fault", ["reset", "partition"])
def test_a_sync_run_keeps_its_bits_through_broken_connections(fault, encrypt):
    work = train_and_read(click_model(), [batches(rank, 150) for rank in range(2)])
    job = ThreadJob(dead_seconds=6, encrypt=encrypt)
    with Relay(job.addresses[1], delay=0.004) as relay:
        job.addresses[1] = relay.address
        run = in_thread(job.run, work)
        for _ in range(5 if fault == "reset" else 1):
            time.sleep(0.2)
            if fault == "partition":
                relay.swallows = {"requests", "replies"}
                wait_until(lambda: relay.connections > 2)
            relay.reset()
        state = run.result(100)[0]
        assert relay.connections > 2
    np.testing.assert_equal(state, ThreadJob().run(work)[0])


@pytest.mark.parametrize("pause", [4, pytest.param(15, marks=pytest.mark.large)])
def test_env_5_slow_is_not_dead(pause):
    job = ThreadJob(pservers=1, dead_seconds=pause * 2 / 3)

    def work(cluster):
        with cleave.Trainer(counting_model(), cluster=cluster) as trainer:
            time.sleep(pause * cluster.rank)
            trainer.step(TEN_IDS)
            return trainer.steps

    with Relay(job.addresses[0]) as relay:
        job.addresses = [relay.address]
        assert job.run(work) == [1, 1]
        assert relay.connections == 2


def test_bfloat16_gives_the_same_bits_wherever_the_pservers_run():
    def train(cluster=None, **options):
        with cleave.Trainer(click_model(), cluster=cluster, **options) as trainer:
            trainer.train(batches(0, 5))
            return trainer.read("emb", ids=np.unique([each["ids"] for each in batches(0, 5)]))

    in_process = train(bfloat16_wire=True)
    job = ThreadJob(trainers=1)
    np.testing.assert_equal(job.run(lambda it: train(it, bfloat16_wire=True))[0], in_process)
    colocated = cleave.Cluster(rendezvous=free_addresses(1)[0], colocate=True)
    np.testing.assert_equal(train(colocated, bfloat16_wire=True), in_process)
    cleave.disconnect(colocated)
    assert (train() != in_process).any()


def one_step(program, steps_taken, **options):
    def work(cluster):
        with cleave.Trainer(program, cluster=cluster, **options) as trainer:
            trainer.step(batches(0, 1)[0])
            steps_taken.append(trainer.steps)

    return work


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize(
    ("model", "options", "place", "difference"),
    [
        ({"dim": 5}, {}, {}, r"emb.*5\].* where the job has .*emb.*4\]"),
        ({"hidden": "fc9"}, {}, {}, "fc9.* where the job has .*fc1"),
        (
            {"optimizer": lambda: optim.Adagrad(0.3, initial_accumulator_value=0.1)},
            {},
            {},
            r"0\.3.* the job has .*0\.2",
        ),
        ({"optimizer": lambda: optim.Momentum(0.2)}, {}, {}, "momentum.* where the job has .*sum"),
        ({}, {"mode": "other"}, {}, 'mode = "a?sync"` where the job has `mode = '),
        ({}, {"replicas": 2}, {}, "trainers = 4` where the job has `trainers = 2"),
        ({}, {"bfloat16_wire": True}, {}, "bfloat16_wire = true` where .*bfloat16_wire = none"),
        ({}, {}, {"trainers": 3}, "trainer count differs: trainer 1 has 3, but the job has 2"),
        ({}, {}, {"pservers": "reversed"}, "pserver order"),
    ],
)
def test_match_1_a_trainer_that_differs_is_refused(mode, model, options, place, difference):
    job, steps = ThreadJob(), []
    model = {name: value() if callable(value) else value for name, value in model.items()}
    options = {"mode": mode} | options
    if options["mode"] == "other":
        options["mode"] = "async" if mode == "sync" else "sync"
    if "pservers" in place:
        place = {"pservers": job.addresses[::-1]}
    first = job.start(one_step(click_model(), steps, mode=mode), 0)
    for address in job.addresses:
        wait_until(lambda address=address: "waits in a step" in cleave.status(address))
        assert "is at step 0" in cleave.status(address)
    second = job.start(one_step(click_model(**model), steps, **options), 1, **place)
    for error in job.errors([first, second]):
        assert re.search(difference, error), error
    assert steps == []


@pytest.mark.parametrize(
    ("rank", "changes", "reason"),
    [
        (0, {"stall_seconds": 29}, "already has a trainer 0"),
        (2, {"trainers": 3}, "a job of 2 trainers has no trainer 2"),
        (1, {"token": "of another job"}, "refused the token"),
    ],
)
def test_match_3_a_newcomer_is_refused_and_the_job_goes_on(rank, changes, reason):
    job, joined, go = ThreadJob(), [], []

    def work(cluster):
        with cleave.Trainer(counting_model(), cluster=cluster) as trainer:
            joined.append(True)
            wait_until(lambda: go)
            return trainer.train([TEN_IDS] * 3).steps

    run = in_thread(job.run, work)
    wait_until(lambda: len(joined) == 2)
    with pytest.raises(cleave.Error, match=reason):
        job.start(work, rank, **changes).result(60)
    with pytest.raises(cleave.Error, match="token") as refusal:
        cleave.status(job.addresses[0], cleave.Cluster(token="a wrong secret"))
    assert "a wrong secret" not in str(refusal.value) + repr(cleave.Cluster(token="a wrong secret"))
    go.append(True)
    assert run.result(60) == [3, 3]


def count_once():
    with cleave.Trainer(counting_model()) as trainer:
        return trainer.train([TEN_IDS]).steps


def test_without_a_token_one_users_processes_share_a_private_file(tmp_path):
    with ProcessJob(tmp_path, CLEAVE_TOKEN="", XDG_CONFIG_HOME=tmp_path) as job:
        processes = [job.trainer(rank, count_once) for rank in range(2)] + job.all_pservers()
        assert [process.succeeds() for process in processes] == [1, 1, None, None]
    (file,) = (tmp_path / "cleave").iterdir()
    assert file.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"CLEAVE_TRAINERS": "two"}, "CLEAVE_TRAINERS must be a whole number, not 'two'"),
        ({"CLEAVE_TRAINERS": "2", "CLEAVE_RANK": "0"}, "need a rendezvous .CLEAVE_RENDEZVOUS"),
        ({"CLEAVE_TRAINERS": "2", "CLEAVE_PSERVERS": "127.0.0.1:1"}, "CLEAVE_RANK must say"),
        ({"CLEAVE_RANK": "1"}, "CLEAVE_RANK.* from 0 to 0"),
        ({"CLEAVE_PSERVERS": "127.0.0.1"}, "CLEAVE_PSERVERS.*host:port"),
        ({"CLEAVE_PSERVERS": "127.0.0.1:1, 127.0.0.1:1"}, "listed twice"),
        ({"CLEAVE_DEAD_SECONDS": "0"}, "CLEAVE_DEAD_SECONDS"),
        ({"CLEAVE_TLS_CERT": "cert.pem"}, "go together"),
        ({"CLEAVE_ENCRYPT": "no"}, "CLEAVE_ENCRYPT must be 0 or 1, not 'no'"),
        ({"CLEAVE_ENCRYPT": "0", "CLEAVE_TLS_CA": "ca.pem"}, "no use for certificates"),
    ],
)
def test_a_wrong_environment_names_the_variable(monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(cleave.Error, match=message):
        cleave.Trainer(counting_model())


def test_status_says_when_nobody_answers():
    with pytest.raises(cleave.Error, match=r"no pserver answers at .*refused"):
        cleave.status(free_addresses(1)[0], cleave.Cluster(dead_seconds=1))


def usage(pid="self"):
    """Resident pages, threads and descriptors."""
    process = Path(f"/proc/{pid}")
    counts = [len(list((process / name).iterdir())) for name in ("task", "fd")]
    return np.array([int((process / "statm").read_text().split()[1]), *counts])


def run_for_long(pserver_pid, address):
    feeds = batches(0, 100)

    def work(trainer, epochs, connections):
        trainer.train(feeds, epochs)
        for _ in range(connections):
            cleave.status(address)
            cleave.Trainer(counting_model()).close()
        time.sleep(0.5)
        return usage(), usage(pserver_pid)

    with cleave.Trainer(click_model()) as trainer:
        return work(trainer, 20, 20), work(trainer, 200, 200)


@pytest.mark.parametrize("encrypt", [0, 1])
def test_limit_4_long_runs_and_many_connections_leave_nothing_behind(tmp_path, encrypt):
    with ProcessJob(tmp_path, 1, 1, CLEAVE_ENCRYPT=encrypt) as job:
        pserver = job.pserver(0)
        warm, later = job.trainer(0, run_for_long, pserver.popen.pid, job.addresses[0]).succeeds(
            110
        )
    for before, after in zip(warm, later, strict=True):
        assert after[0] < 1.05 * before[0]
        assert (after[1:] <= before[1:]).all()


def push_megabytes(seconds):
    with cleave.Program() as program:
        optim.SGD(1).minimize(nn.sum(cleave.parameter("w", [2**18], init=0.0)))
    pages = []

    def feeds():
        for deadline in time.monotonic() + np.array([seconds / 2, seconds]):
            while time.monotonic() < deadline:
                pushed.append(True)
                yield {}
            pages.append(usage()[0])

    pushed = []
    with cleave.Trainer(program, "async", overlap=True) as trainer:
        trainer.train(feeds())
        return len(pushed), pages, set(trainer.read("w"))


@pytest.mark.large
def test_limit_3_a_slow_pserver_holds_senders_back(tmp_path):
    with ProcessJob(tmp_path, 8, 1) as job:
        pserver = job.pserver(0)
        trainers = [job.trainer(rank, push_megabytes, 20) for rank in range(8)]
        wait_until(
            lambda: pserver.stdout and re.search("at step [1-9]", cleave.status(job.addresses[0]))
        )
        pages = []
        for _ in range(36):
            pserver.signal(signal.SIGSTOP)
            time.sleep(0.495)
            pserver.signal(signal.SIGCONT)
            time.sleep(0.005)
            pages.append(usage(pserver.popen.pid)[0])
        results = [trainer.succeeds() for trainer in trainers]
    assert max(pages[18:]) < 1.2 * max(pages[:18])
    for _, (halfway, end), weights in results:
        assert end < 1.2 * halfway
        assert weights == {-sum(result[0] for result in results)}
