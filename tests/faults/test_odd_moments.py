"""Signals and partitions that come when a trainer is not simply in a step."""

import itertools
import os
import signal
import sys
import time

import pytest

import cleave
from support.clicks import TEN_IDS, batches, click_model, counting_model
from support.command import wait_until
from support.jobs import ProcessJob, ThreadJob
from support.relay import Relay


def step_and_sleep():
    with cleave.Trainer(click_model()) as trainer:
        trainer.step(batches(1, 1)[0])
        time.sleep(100)


def read_slowly(signal_number):
    """Batch 4 is read while step 2 is under way."""

    def feeds():
        yield from batches(0, 3)
        print("there", flush=True)
        time.sleep(100)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
    with (
        cleave.Trainer(click_model()) as trainer,
        pytest.raises(KeyboardInterrupt if signal_number == signal.SIGINT else SystemExit),
    ):
        trainer.train(feeds())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_lands_in_the_reader_does_not_wait_for_a_stuck_peer(tmp_path, number):
    with ProcessJob(tmp_path, pservers=1) as job:
        pserver = job.pserver(0)
        job.trainer(1, step_and_sleep)
        reader = job.trainer(0, read_slowly, number)
        wait_until(lambda: "there" in reader.stdout)
        reader.signal(number)
        reader.succeeds(10)
        assert "trainer 0 was interrupted in step 2" in pserver.fails(10)


def test_ctrl_c_in_the_reader_is_not_lost_when_train_ends_before_that_batch():
    def feeds():
        yield from [TEN_IDS] * 2
        trainer.stop()
        raise KeyboardInterrupt

    with cleave.Trainer(counting_model()) as trainer:
        with pytest.raises(KeyboardInterrupt):
            trainer.train(feeds())
        assert trainer.train([TEN_IDS]).steps == 1


def swallow_ctrl_c_in_a_callback(folder):
    def on_event(event):
        with pytest.raises(KeyboardInterrupt):
            trainer.save(folder)
        time.sleep(0.1)

    with cleave.Trainer(click_model()) as trainer, pytest.raises(KeyboardInterrupt):
        trainer.train(batches(0, 3), on_event=on_event, report_seconds=0)


def test_ctrl_c_in_a_callbacks_wait_ends_train_even_if_it_is_caught(tmp_path):
    with ProcessJob(tmp_path, pservers=1) as job:
        pserver = job.pserver(0)
        job.trainer(1, step_and_sleep)
        waiting = job.trainer(0, swallow_ctrl_c_in_a_callback, tmp_path / "saved")
        wait_until(lambda: pserver.stdout and "waits in save" in cleave.status(job.addresses[0]))
        waiting.signal(signal.SIGINT)
        waiting.succeeds(10)


def use_the_trainer_in_a_handler(folder):
    def handler(*_):
        for call in (lambda: trainer.save(folder), lambda: trainer.step(TEN_IDS), trainer.close):
            with pytest.raises(cleave.Error, match=r"call stop"):
                call()
        print("there", trainer.steps, trainer.stats().steps, flush=True)

    signal.signal(signal.SIGUSR1, handler)
    with cleave.Trainer(counting_model()) as trainer:
        trainer.step(TEN_IDS)
        return trainer.read("w")


def step_when(file):
    with cleave.Trainer(counting_model()) as trainer:
        wait_until(file.exists)
        trainer.step(TEN_IDS)


def test_a_signal_handler_cannot_break_into_a_wait(tmp_path):
    with ProcessJob(tmp_path, pservers=1) as job:
        pserver = job.pserver(0)
        job.trainer(1, step_when, tmp_path / "go")
        waiting = job.trainer(0, use_the_trainer_in_a_handler, tmp_path / "saved")
        wait_until(lambda: pserver.stdout and "waits in a step" in cleave.status(job.addresses[0]))
        waiting.signal(signal.SIGUSR1)
        wait_until(lambda: waiting.stdout or waiting.popen.poll())
        (tmp_path / "go").touch()
        assert waiting.succeeds() == -1
        assert waiting.stdout == "there 0 0\n"


def test_a_reader_cannot_close_its_trainer():
    def feeds():
        yield TEN_IDS
        trainer.close()

    with cleave.Trainer(counting_model()) as trainer:
        for call in (trainer.evaluate, trainer.train):
            with pytest.raises(cleave.Error, match="cannot be closed from inside"):
                call(feeds())
        assert trainer.read("w") == -1


def step_until_ctrl_c():
    with cleave.Trainer(counting_model()) as trainer, pytest.raises(KeyboardInterrupt):
        trainer.step(TEN_IDS)


def test_ctrl_c_in_the_reduce_phase_is_a_keyboard_interrupt(tmp_path):
    with ProcessJob(tmp_path, pservers=1) as job:
        pserver = job.pserver(0)
        waiting = job.trainer(0, step_until_ctrl_c)
        wait_until(lambda: pserver.stdout and "awaits reduce" in cleave.status(job.addresses[0]))
        waiting.signal(signal.SIGINT)
        waiting.succeeds(10)


def train_unevenly(folder, mode):
    with cleave.Trainer(counting_model(), mode, checkpoint_dir=folder) as trainer:
        trainer.train([TEN_IDS] * 2 if trainer.rank else itertools.repeat(TEN_IDS))


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_sigterm_to_a_trainer_that_has_finished_its_pass_stops_the_others(tmp_path, mode):
    with ProcessJob(tmp_path) as job:
        pserver, _ = job.all_pservers()
        busy, idle = (job.trainer(rank, train_unevenly, tmp_path / "run", mode) for rank in (0, 1))
        wait_until(lambda: pserver.stdout and "waits in train" in cleave.status(job.addresses[0]))
        idle.signal(signal.SIGTERM)
        assert idle.popen.wait(10) == 128 + signal.SIGTERM
        assert "trainer 1 was told to stop" in busy.fails()
        checkpoint = cleave.Checkpoint(tmp_path / "run")
        assert checkpoint.read("w") == -checkpoint.step <= -2


def test_a_partition_as_a_trainer_leaves_does_not_make_it_look_dead():
    job = ThreadJob(trainers=1, pservers=1, dead_seconds=12)

    def work(cluster):
        with cleave.Trainer(counting_model(), cluster=cluster) as trainer:
            trainer.step(TEN_IDS)
            relay.swallows = {"requests", "replies"}

    with Relay(job.addresses[0]) as relay:
        job.start(work, 0, pservers=[relay.address])
        wait_until(lambda: relay.swallowed)
        time.sleep(2.5)
        relay.reset()
        job.wait()


def evaluate_while_the_other_dies():
    with cleave.Program() as program:
        w = cleave.parameter("w", [1], init=1.0)
        loss = cleave.nn.mean(w * cleave.input("x", [None, 1]), name="loss")
        cleave.optim.SGD(1).minimize(loss)

    def batches(rank):
        yield {"x": [[10.0 * rank + 3]]}
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    with cleave.Trainer(program, "async") as trainer:
        return trainer.evaluate(batches(trainer.rank))


def test_an_async_evaluation_fails_if_a_trainer_dies_with_its_own_batches(tmp_path):
    with ProcessJob(tmp_path, CLEAVE_DEAD_SECONDS=2) as job:
        job.all_pservers()
        survivor, _ = (job.trainer(rank, evaluate_while_the_other_dies) for rank in range(2))
        assert "trainer 1 died or gave up in the middle of evaluate" in survivor.fails()
        assert "trainer 1 is dead" in survivor.stderr
