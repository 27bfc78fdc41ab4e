"""Real processes that end, die, stall or never come."""

import itertools
import os
import signal
import socket
import sys
import time

import numpy as np
import pytest

import cleave
from support.clicks import (
    SLICED,
    TEN_IDS,
    assert_equals_local,
    batches,
    click_model,
    counting_model,
    joined,
    state_of,
)
from support.command import wait_until
from support.jobs import ProcessJob
from support.relay import Relay

pytestmark = pytest.mark.usefixtures("each_transport")

QUICK = {"CLEAVE_DEAD_SECONDS": 3}


def train(count, ending="with"):
    program = click_model()
    trainer = cleave.Trainer(program, **SLICED)
    for feed in batches(trainer.rank, count):
        trainer.step(feed)
    state = state_of(program, trainer.read)
    if ending == "with":
        trainer.close()
    else:
        sys.trainer_left_open = trainer
    return state


def train_until(step, action):
    """Trains for ever, but says when it has come to that step, and does something there."""
    with cleave.Trainer(click_model()) as trainer:
        for number, feed in enumerate(itertools.cycle(batches(trainer.rank, 10)), start=1):
            if number == step:
                print("there", flush=True)
                if action == "raise":
                    raise ValueError("the disk is on fire")
                if action == "sleep":
                    time.sleep(100)
            trainer.step(feed)


def is_there(process):
    return lambda: "there" in process.stdout


def test_hang_2_a_trainer_that_exits_releases_the_step(tmp_path):
    with ProcessJob(tmp_path) as job:
        pservers = job.all_pservers()
        long, short = job.trainer(0, train, 10), job.trainer(1, train, 3, "exit")
        assert_equals_local(long.succeeds(), click_model(), joined(batches(0, 10), batches(1, 3)))
        for process in [short, *pservers]:
            process.succeeds()


@pytest.mark.parametrize("ending", ["with", "exit"])
def test_hang_10_a_job_ends_and_frees_its_ports(tmp_path, ending):
    with ProcessJob(tmp_path) as job:
        pservers = job.all_pservers()
        trainers = [job.trainer(rank, train, 5, ending) for rank in range(2)]
        state = trainers[0].succeeds()
        for process in [*trainers, *pservers]:
            process.succeeds(5)
            assert process.stderr == ""
        assert_equals_local(state, click_model(), joined(batches(0, 5), batches(1, 5)))
        again = job.all_pservers()
        wait_until(lambda: [pserver.stdout.strip() for pserver in again] == job.addresses)


def test_origin_3_a_silent_trainer_is_reported_and_then_given_up(tmp_path):
    with ProcessJob(
        tmp_path, trainers=3, CLEAVE_STALL_SECONDS=2, CLEAVE_TIMEOUT_SECONDS=10, **QUICK
    ) as job:
        pservers = job.all_pservers()
        trainers = [job.trainer(rank, train_until, 5, "sleep" * (rank == 2)) for rank in range(3)]
        wait_until(is_there(trainers[2]))
        report = wait_until(
            lambda: "awaits" in trainers[0].stderr.partition("in step 5")[2] and trainers[0].stderr,
            4,
        )
        assert "emb@GRAD.trainer_2.pserver_1 from trainer 2, which is alive but slow" in report
        status = cleave.status(job.addresses[0])
        assert "step 5 awaits" in status
        assert "trainer 2 has taken 4 steps and is at work" in status
        assert "table 'emb' has" in status
        for process in [*trainers[:2], *pservers]:
            cause = process.fails(15).rpartition("gave up")[2]
            assert "after 10 s without progress" in cause
            assert "trainer 2" in cause


def pause_before_step_5(folder):
    """An event comes after the pull for the next step, so the next request is its push."""

    def on_event(event):
        if event.step == 4:
            print("there", flush=True)
            wait_until((folder.parent / "go").exists)

    with cleave.Trainer(click_model(), checkpoint_dir=folder, checkpoint_every=3) as trainer:
        try:
            trainer.train(batches(trainer.rank, 10), on_event=on_event, report_seconds=0)
        finally:
            trainer.save(folder)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_hang_4_a_half_delivered_step_reaches_no_checkpoint(tmp_path, fault):
    folder = tmp_path / "saved"
    with ProcessJob(tmp_path, CLEAVE_DEAD_SECONDS=5) as job, Relay(job.addresses[1]) as relay:
        pservers = job.all_pservers()
        survivor = job.trainer(0, pause_before_step_5, folder)
        job.environment["CLEAVE_PSERVERS"] = f"{job.addresses[0]},{relay.address}"
        victim = job.trainer(1, pause_before_step_5, folder)
        wait_until(is_there(victim))
        relay.swallows = {"requests"}
        (tmp_path / "go").touch()
        wait_until(lambda: "is at step 5" in cleave.status(job.addresses[0]))
        victim.signal(fault)
        assert "is at step 4" in cleave.status(job.addresses[1])
        for process in [survivor, *pservers]:
            assert "trainer 1 is dead" in process.fails(10)
    saved = state_of(click_model(), cleave.Checkpoint(folder).read)
    assert_equals_local(saved, click_model(), joined(batches(0, 3), batches(1, 3)))


def train_on_a_nan(folder):
    with cleave.Trainer(click_model(), checkpoint_dir=folder, checkpoint_every=1) as trainer:
        feeds = batches(trainer.rank, 8)
        if trainer.rank == 1:
            feeds[3]["dense"][4, 1] = np.nan
        trainer.train(feeds)


def test_data_4_a_nan_reaches_every_process_and_no_checkpoint(tmp_path):
    with ProcessJob(tmp_path) as job:
        trainers = [job.trainer(rank, train_on_a_nan, tmp_path / "run") for rank in range(2)]
        for process in job.all_pservers() + trainers:
            assert "trainer 1, step 4: input 'dense' holds NaN" in process.fails()
    saved = state_of(click_model(), cleave.Checkpoint(tmp_path / "run").read)
    assert_equals_local(saved, click_model(), joined(batches(0, 3), batches(1, 3)))


def raise_uncaught():
    trainer = cleave.Trainer(click_model())
    trainer.step(batches(0, 1)[0])
    raise ValueError("the disk is on fire")


@pytest.mark.parametrize("call", [(train_until, 5, "raise"), (raise_uncaught,)])
def test_hang_4_an_exception_reaches_every_process(tmp_path, call):
    with ProcessJob(tmp_path) as job:
        others = [*job.all_pservers(), job.trainer(0, train_until, 0, "")]
        job.trainer(1, *call).fails()
        for process in others:
            assert "trainer 1 failed: ValueError: the disk is on fire" in process.fails(5)


def count(steps, dies_at=None, waits_for=None):
    def feeds():
        for number in range(steps):
            if number == dies_at:
                os.kill(os.getpid(), signal.SIGKILL)
            yield TEN_IDS
        if waits_for:
            wait_until(waits_for.exists)

    with cleave.Trainer(counting_model(), "async") as trainer:
        for feed in feeds():
            trainer.step(feed)
        print("there", flush=True)
        trainer.evaluate([])
        return trainer.read("emb", ids=np.arange(10))


def test_hang_5_an_async_job_goes_on_without_a_dead_trainer(tmp_path):
    with ProcessJob(tmp_path, trainers=3, **QUICK) as job:
        pservers = job.all_pservers()
        trainers = [job.trainer(rank, count, 100, 20 if rank == 1 else None) for rank in range(3)]
        for trainer in trainers[::2]:
            assert (trainer.succeeds() == -220).all()
            assert "trainer 1 is dead" in trainer.stderr
        for pserver in pservers:
            pserver.succeeds(10)


@pytest.mark.parametrize("after_its_loss", [False, True])
def test_an_async_job_takes_a_restarted_trainer_back(tmp_path, after_its_loss):
    with ProcessJob(tmp_path, CLEAVE_DEAD_SECONDS=3 if after_its_loss else 60) as job:
        pservers = job.all_pservers()
        steady = job.trainer(0, count, 50, None, tmp_path / "go")
        assert job.trainer(1, count, 50, 20).popen.wait(60) == -signal.SIGKILL
        wait_until(lambda: not after_its_loss or "trainer 1 is dead" in pservers[0].stderr)
        returned = job.trainer(1, count, 30)
        wait_until(is_there(returned))
        (tmp_path / "go").touch()
        assert (steady.succeeds() == -100).all()
        for process in [returned, *pservers]:
            process.succeeds()
        assert "trainer 1 is back" in pservers[0].stderr


@pytest.mark.parametrize(("restarts", "cause"), [(False, "is dead"), (True, "a new process")])
def test_hang_6_and_hang_7_a_pserver_is_killed(tmp_path, restarts, cause):
    with ProcessJob(tmp_path, CLEAVE_DEAD_SECONDS=60 if restarts else 3) as job:
        pservers = job.all_pservers()
        trainers = [job.trainer(rank, train_until, 5, "") for rank in range(2)]
        wait_until(is_there(trainers[0]))
        pservers[1].signal(signal.SIGKILL)
        pservers[1].popen.wait()
        if restarts:
            job.pserver(1)
        for process in [*trainers, pservers[0]]:
            last_line = process.fails(20).splitlines()[-1]
            assert f"pserver 1 ({job.addresses[1]})" in last_line
            assert cause in last_line


def come_and_train():
    print("there", flush=True)
    return train(5), time.time()


@pytest.mark.parametrize("pause", [2, pytest.param(20, marks=pytest.mark.large)])
@pytest.mark.parametrize("late", ["pservers", "trainers", "trainer 0"])
def test_hang_8_processes_start_in_any_order(tmp_path, late, pause):
    with ProcessJob(tmp_path, CLEAVE_DEAD_SECONDS=3) as job:
        starts = {
            "pservers": job.all_pservers,
            "trainer 0": lambda: [job.trainer(0, come_and_train)],
            "trainers": lambda: [job.trainer(1, come_and_train)],
        }
        last = [name for name in starts if name.startswith(late.removesuffix("s"))]
        started = {name: start() for name, start in starts.items() if name not in last}
        time.sleep(pause)
        started |= {name: starts[name]() for name in last}
        state, trained_at = started["trainer 0"][0].succeeds()
        for process in itertools.chain(*started.values()):
            process.succeeds()
        assert_equals_local(state, click_model(), joined(batches(0, 5), batches(1, 5)))
    if pause == 20:  # long enough for a growing pause between tries to show
        # Each process writes one line, as it comes.
        assert trained_at - max(log.stat().st_mtime for log in tmp_path.glob("*.out")) < 2


@pytest.mark.parametrize("missing", ["pserver 1", "trainer 1"])
def test_hang_9_the_rest_say_whom_they_await(tmp_path, missing):
    with ProcessJob(tmp_path, CLEAVE_STALL_SECONDS=1, CLEAVE_TIMEOUT_SECONDS=5) as job:
        trainers = [job.trainer(rank, train, 5) for rank in range(2 if "p" in missing else 1)]
        pservers = [job.pserver(index) for index in range(1 if "p" in missing else 2)]
        for process in trainers + pservers:
            cause = process.fails(30).rpartition("gave up")[2]
            assert missing in cause
            assert "never came" in cause
        assert "has waited" in trainers[0].stderr


def test_hang_11_sigterm_ends_a_pserver_that_holds_a_waiting_call(tmp_path):
    with ProcessJob(tmp_path) as job:
        pservers = job.all_pservers()
        waiting = job.trainer(0, train_until, 5, "")
        wait_until(is_there(job.trainer(1, train_until, 5, "sleep")))
        pservers[1].signal(signal.SIGTERM)
        pservers[1].popen.wait(5)
        assert f"pserver 1 ({job.addresses[1]}) was told to stop" in waiting.fails(5)
        pservers[0].fails(5)


def wait_for_ctrl_c():
    try:
        train_until(5, "")
    except KeyboardInterrupt:
        return time.time()
    return None


def test_hang_11_ctrl_c_interrupts_a_waiting_trainer(tmp_path):
    with ProcessJob(tmp_path) as job:
        pservers = job.all_pservers()
        waiting = job.trainer(0, wait_for_ctrl_c)
        wait_until(is_there(job.trainer(1, train_until, 5, "sleep")))
        wait_until(
            lambda: "trainer 0 has taken 4 steps and waits" in cleave.status(job.addresses[0])
        )
        sent = time.time()
        waiting.signal(signal.SIGINT)
        assert waiting.succeeds() - sent < 1
        for pserver in pservers:
            assert "trainer 0 was interrupted in step 5" in pserver.fails(5)


def train_with_forks():
    program = click_model()
    with cleave.Trainer(program) as trainer:
        feeds = batches(trainer.rank, 6)
        trainer.train(feeds[:3])
        for calls in (True, False):
            if (child := os.fork()) == 0:
                if calls:
                    with pytest.raises(cleave.Error, match="fork"):
                        trainer.step(feeds[0])
                sys.exit(0)
            assert os.waitpid(child, 0)[1] == 0
        trainer.train(feeds[3:])
        return state_of(program, trainer.read)


def test_env_3_forked_children_leave_the_job_alone(tmp_path):
    with ProcessJob(tmp_path) as job:
        processes = [job.trainer(rank, train_with_forks) for rank in range(2)] + job.all_pservers()
        states = [process.succeeds() for process in processes]
        assert_equals_local(states[0], click_model(), joined(batches(0, 6), batches(1, 6)))


def test_env_1_proxies_are_ignored(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        names = dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy"], url)
        with ProcessJob(tmp_path, 1, 1, no_proxy="", no_grpc_proxy="", **names) as job:
            job.pserver(0)
            assert job.trainer(0, train, 5).succeeds()["@STEP"] == 5
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_env_2_a_port_cannot_be_shared(tmp_path):
    with ProcessJob(tmp_path, 1, 1) as job:
        first = job.pserver(0)
        wait_until(lambda: first.stdout)
        for address in (job.addresses[0], job.addresses[0].replace("127.0.0.1", "localhost")):
            assert f"cannot listen on {address}" in job.pserver(0, listen=address).fails(20)
