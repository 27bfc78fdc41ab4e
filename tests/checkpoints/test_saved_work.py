"""With a checkpoint_dir and no other option, however a job ends, its steps are kept."""

import itertools
import os
import signal
import sys
import time

import pytest

import cleave
from support.clicks import batches, click_model, state_of
from support.command import Command, wait_until
from support.exactness import assert_identical
from support.jobs import ProcessJob, ThreadJob
from support.saving import counting_model, numbered_samples, saves_in, uses_in

ONE = {"sample": [0]}


def saved_step(folder):
    return cleave.Checkpoint(folder).step if (folder / "manifest.json").exists() else 0


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("driver", ["train", "step"])
def test_a_job_saves_by_time_with_no_option(tmp_path, mode, driver):
    def work(cluster):
        feeds = itertools.takewhile(lambda _: not saved_step(tmp_path), itertools.repeat(ONE))
        with cleave.Trainer(counting_model(), mode, cluster=cluster, checkpoint_dir=tmp_path) as t:
            t.train(feeds) if driver == "train" else [t.step(feed) for feed in feeds]

    ThreadJob().run(work)
    checkpoint = cleave.Checkpoint(tmp_path)
    assert uses_in(checkpoint, 1) == checkpoint.samples > 0


def test_checkpoint_seconds_bounds_the_time_between_saves(tmp_path):
    with cleave.Trainer(
        counting_model(), checkpoint_dir=tmp_path, checkpoint_seconds=0.01, keep=9
    ) as trainer:
        for _ in range(4):
            trainer.step(ONE)
            time.sleep(0.02)
    assert [cleave.Checkpoint(save).step for save in saves_in(tmp_path)] == [2, 3, 4]
    for wrong in ({"checkpoint_dir": tmp_path, "checkpoint_seconds": 0}, {"checkpoint_seconds": 1}):
        with pytest.raises(cleave.Error, match="checkpoint_seconds"):
            cleave.Trainer(counting_model(), **wrong)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_the_last_trainer_to_close_saves_and_the_first_does_not_wait(tmp_path, mode):
    closed = []

    def work(cluster):
        with cleave.Trainer(counting_model(), mode, cluster=cluster, checkpoint_dir=tmp_path) as t:
            t.step(ONE)
            if cluster.rank == 1:
                wait_until(lambda: closed)
                t.step(ONE)
        closed.append(True)

    ThreadJob().run(work)
    assert uses_in(cleave.Checkpoint(tmp_path), 1) == 3


def test_an_idle_async_trainer_holds_up_no_save(tmp_path):
    def work(cluster):
        options = {"cluster": cluster, "checkpoint_dir": tmp_path}
        with cleave.Trainer(counting_model(), "async", **options) as trainer:
            trainer.step(ONE)
            while not saved_step(tmp_path):
                trainer.step(ONE) if cluster.rank else time.sleep(0.01)
            checkpoint = cleave.Checkpoint(tmp_path)
            assert uses_in(checkpoint, 1) == checkpoint.samples

    ThreadJob().run(work)


def step_and_end(folder, mode, ending):
    trainer = cleave.Trainer(counting_model(), mode, checkpoint_dir=folder)
    for _ in range(20):
        trainer.step(ONE)
    trainer.evaluate([])
    if trainer.rank == 0:
        time.sleep(1)
        while ending == "exit":
            trainer.step(ONE)
    elif ending == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    else:
        if ending == "close and exit":
            trainer.close()
        sys.exit(1)


@pytest.mark.parametrize(
    ("mode", "ending"), [("sync", "exit"), ("sync", "close and exit"), ("async", "killed")]
)
def test_the_last_steps_are_saved_however_the_other_trainer_ends(tmp_path, mode, ending):
    with ProcessJob(tmp_path, CLEAVE_DEAD_SECONDS=4) as job:
        pservers = job.all_pservers()
        trainers = [job.trainer(r, step_and_end, tmp_path / "run", mode, ending) for r in (0, 1)]
        statuses = [process.popen.wait(30) for process in trainers + pservers]
    assert statuses[2:] == [int(ending != "killed")] * 2
    assert uses_in(cleave.Checkpoint(tmp_path / "run"), 1) == 40


def fork_and_die(folder):
    sys.left_open = cleave.Trainer(counting_model(), checkpoint_dir=folder)
    if os.fork() == 0:
        wait_until((folder / "go").exists)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_forked_child_does_not_keep_a_dead_jobs_folder(tmp_path):
    with ProcessJob(tmp_path, trainers=1, pservers=0) as job:
        job.trainer(0, fork_and_die, tmp_path / "run").popen.wait(30)
        with cleave.Trainer(counting_model(), checkpoint_dir=tmp_path / "run") as trainer:
            (tmp_path / "run" / "go").touch()
            assert trainer.train([ONE]).steps == 1


def end_alone(folder, ending):
    trainer = cleave.Trainer(counting_model(), checkpoint_dir=folder)
    for _ in range(7):
        trainer.step(ONE)
    if ending != "dropped":
        sys.left_open = trainer
    if ending == "raise":
        raise ValueError
    if ending == "exit":
        sys.exit(3)
    if ending in signal.Signals.__members__:
        os.kill(os.getpid(), signal.Signals[ending])
        time.sleep(100)


@pytest.mark.parametrize(
    ("ending", "status"),
    {
        "open": 0,
        "dropped": 0,
        "raise": 1,
        "exit": 3,
        "SIGTERM": 143,
        "SIGHUP": 129,
        "SIGINT": -2,
    }.items(),
)
def test_steps_by_hand_are_saved_without_a_with_block(tmp_path, ending, status):
    with ProcessJob(tmp_path, trainers=1, pservers=0) as job:
        process = job.trainer(0, end_alone, tmp_path / "run", ending)
        assert process.popen.wait(60) == status, process.stderr
    assert uses_in(cleave.Checkpoint(tmp_path / "run"), 1) == 7


def test_one_trainers_error_saves_a_step_that_resumes_to_the_same_bits(tmp_path):
    program, data = click_model(), [batches(rank, 9) for rank in range(2)]

    def run(folder, breaks):
        def feeds(rank):
            for number, feed in enumerate(data[rank]):
                if breaks and (rank, number) == (1, 5):
                    raise cleave.Error("line 6 is cut short")
                yield feed

        def work(cluster):
            with cleave.Trainer(program, cluster=cluster, checkpoint_dir=folder) as trainer:
                trainer.train(feeds(cluster.rank))

        job = ThreadJob()
        trainers = [job.start(work, rank) for rank in range(2)]
        if breaks:
            assert all("line 6 is cut short" in error for error in job.errors(trainers))
        else:
            job.wait()
        return state_of(program, cleave.Checkpoint(folder).read)

    assert run(tmp_path / "run", breaks=True)["@STEP"] == 5
    assert_identical(run(tmp_path / "run", breaks=False), run(tmp_path / "calm", breaks=False))


def test_one_async_trainers_error_saves_whole_pushes(tmp_path):
    def work(cluster):
        def fail_later(event):
            if cluster.rank == 1 and event.step > 50:
                raise cleave.Error("it broke")

        options = {"cluster": cluster, "checkpoint_dir": tmp_path, "overlap": True}
        with cleave.Trainer(counting_model(), "async", **options) as trainer:
            trainer.train(numbered_samples(4000), 99, on_event=fail_later, report_seconds=0)

    job = ThreadJob()
    assert all("it broke" in error for error in job.errors([job.start(work, r) for r in (0, 1)]))
    checkpoint = cleave.Checkpoint(tmp_path)
    assert uses_in(checkpoint, 4000).sum() == checkpoint.samples > 200


def train_for_ever(folder, driver):
    def wait_for_data():
        yield from [ONE] * 3
        print("there", flush=True)
        time.sleep(100)

    with cleave.Trainer(counting_model(), checkpoint_dir=folder, checkpoint_every=10**9) as trainer:
        trainer.step(ONE)
        if driver == "idle reader":
            trainer.train(wait_for_data())
        print("there", flush=True)
        if driver == "train":
            trainer.train(itertools.repeat(ONE))
        elif driver == "evaluate":
            trainer.evaluate(itertools.repeat(ONE))
        while driver == "step":
            trainer.step(ONE)


@pytest.mark.parametrize(
    ("victims", "driver"),
    [
        *[("all", driver) for driver in ("train", "step", "evaluate", "idle reader")],
        *[("one", driver) for driver in ("train", "step")],
    ],
)
def test_a_signal_that_keeps_coming_does_not_stop_the_save(tmp_path, driver, victims):
    folder = tmp_path / "run"
    with ProcessJob(tmp_path) as job:
        pservers = job.all_pservers()
        trainers = [job.trainer(rank, train_for_ever, folder, driver) for rank in range(2)]
        wait_until(lambda: all(trainer.stdout for trainer in trainers))
        signalled = trainers + pservers if victims == "all" else trainers[1:]

        def signal_again():
            for process in signalled:
                process.signal(signal.SIGTERM)
            return trainers[1].popen.poll() is not None

        wait_until(signal_again, 20)
        assert trainers[1].popen.returncode == 143, trainers[1].stderr
        assert all(process.popen.wait(20) != 0 for process in trainers + pservers)
    checkpoint = cleave.Checkpoint(folder)
    assert uses_in(checkpoint, 1) == checkpoint.samples == 2 * checkpoint.step > 0


def test_a_stuck_trainer_does_not_keep_a_signalled_one_from_ending(tmp_path):
    with ProcessJob(tmp_path, CLEAVE_DEAD_SECONDS=2) as job:
        job.all_pservers()
        drivers = ["idle reader", "step"]
        trainers = [job.trainer(r, train_for_ever, tmp_path / "run", drivers[r]) for r in (0, 1)]
        wait_until(lambda: trainers[0].stdout)
        wait_until(lambda: "awaits" in cleave.status(job.addresses[0]))
        trainers[1].signal(signal.SIGTERM)
        assert trainers[1].popen.wait(20) == 143


def test_a_trainer_that_is_alone_goes_on_after_ctrl_c(tmp_path):
    def interrupt(event):
        if event.step == 3:
            os.kill(os.getpid(), signal.SIGINT)

    with cleave.Trainer(counting_model(), checkpoint_dir=tmp_path) as trainer:
        with pytest.raises(KeyboardInterrupt):
            trainer.train(numbered_samples(40), on_event=interrupt, report_seconds=0)
        trainer.train(numbered_samples(40))
        assert uses_in(trainer, 40).tolist() == [1] * 40
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize("mended", [False, True])
def test_a_failed_periodic_save_does_not_end_training_but_tells(tmp_path, capfd, mended):
    folder = tmp_path / "run"
    trainer = cleave.Trainer(counting_model(), checkpoint_dir=folder, checkpoint_every=2)
    folder.rmdir()
    folder.touch()
    for _ in range(7):
        trainer.step(ONE)
    assert capfd.readouterr().err.count("Training goes on") == 1
    if mended:
        folder.unlink()
    with pytest.raises(cleave.Error, match="3 of the job's periodic" if mended else "cannot save"):
        trainer.close()
    assert saved_step(folder) == 7 * mended


def lose_the_folder(folder):
    sys.left_open = cleave.Trainer(counting_model(), checkpoint_dir=folder)
    sys.left_open.step(ONE)
    folder.rmdir()
    folder.touch()


def test_a_last_save_that_fails_at_exit_gives_status_1(tmp_path):
    with ProcessJob(tmp_path, trainers=1, pservers=0) as job:
        assert "cannot save" in job.trainer(0, lose_the_folder, tmp_path / "run").fails()


@pytest.mark.parametrize("processes", [[], ["--trainers", 2, "--pservers", 2]])
def test_cleave_train_keeps_the_steps_before_a_bad_line(tmp_path, processes):
    rows = "".join(f"u{i % 50},{i % 2}\n" for i in range(300_000))
    (tmp_path / "log.csv").write_text(f"user,click\n{rows}u7\n")
    call = ["train", "--data", "log.csv", "--no-shuffle", "--model", "logistic", "--out", "run"]
    with Command(*call, *processes, "--batch-size", 1000, cwd=tmp_path) as command:
        assert "line 300002" in command.finish(1).stderr
    assert cleave.Checkpoint(tmp_path / "run" / "checkpoint").samples > 295_000


@pytest.mark.parametrize("name", ["SIGINT", "SIGHUP", "SIGTERM"])
@pytest.mark.parametrize("processes", [[], ["--trainers", 2, "--pservers", 2]])
def test_cleave_train_saves_on_a_signal_that_comes_twice(tmp_path, name, processes):
    (tmp_path / "log.csv").write_text("user,click\n" + "u1,0\nu2,1\n" * 500)
    call = ["train", "--data", "log.csv", "--epochs", 10**6, "--checkpoint-every", 10**9]
    metrics = tmp_path / "run" / "metrics.jsonl"
    with Command(*call, *processes, "--out", "run", cwd=tmp_path) as command:
        command.running_until(lambda: metrics.exists() and metrics.stat().st_size)
        for pid in [*command.roles().values(), command.process.pid, command.process.pid]:
            os.kill(pid, signal.Signals[name])
        command.finish(1)
    assert saved_step(tmp_path / "run" / "checkpoint") > 0
