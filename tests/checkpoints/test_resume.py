import signal
import time

import numpy as np
import pytest

import cleave
from cleave import nn, optim
from support.clicks import SLICED, batches
from support.command import wait_until
from support.exactness import assert_identical
from support.jobs import ProcessJob, ThreadJob
from support.saving import (
    adam_model,
    counting_model,
    numbered_samples,
    saves_in,
    state,
    uses_in,
)

MODES = [{"mode": "sync"}, {"mode": "async"}, {"mode": "async", "overlap": True}]
each_mode = pytest.mark.parametrize("options", MODES, ids=["sync", "async", "overlap"])


def train_clicks(folder, max_steps):
    """Seven steps a pass, of which trainer 1 sits out the last."""
    program = adam_model()
    data = cleave.dataset(batches(0, 1, size=75)[0], batch_size=6, shuffle=True)
    with cleave.Trainer(program, checkpoint_dir=folder, **SLICED) as trainer:
        result = trainer.train(data, epochs=100, max_steps=max_steps)
        return (
            result.steps,
            (trainer.steps, trainer.samples, trainer.epoch),
            state(trainer, program),
        )


def run_processes(logs, *arguments):
    with ProcessJob(logs) as job:
        pservers = job.all_pservers()
        trainers = [job.trainer(rank, train_clicks, *arguments) for rank in range(2)]
        results = [process.succeeds() for process in trainers + pservers]
    return results[0]


def test_ckpt_1_a_restarted_job_ends_with_the_same_bits(tmp_path):
    _, counts, straight = run_processes(tmp_path, None, 20)
    run_processes(tmp_path, tmp_path / "run", 10)
    steps, resumed_counts, resumed = run_processes(tmp_path, tmp_path / "run", 20)
    assert steps == 10
    assert resumed_counts == counts == (20, 75 + 75 + 72, 2)
    assert_identical(resumed, straight)


def test_ckpt_7_a_finished_job_runs_no_step(tmp_path):
    steps, counts, finished = run_processes(tmp_path, tmp_path / "run", 100)
    saves = saves_in(tmp_path / "run")
    more_steps, same_counts, again = run_processes(tmp_path, tmp_path / "run", 100)
    assert (steps, more_steps, same_counts) == (100, 0, counts)
    assert_identical(again, finished)
    assert saves_in(tmp_path / "run") == saves


@each_mode
@pytest.mark.parametrize(("trainers", "every"), [(1, 4), (3, 1), (3, 5)])
def test_from_every_periodic_save_each_sample_is_used_once_a_pass(
    tmp_path, options, trainers, every
):
    """Ten batches, the last one short, do not divide among three trainers."""
    samples, epochs = 38, 2

    def first_run(cluster):
        saving = {"checkpoint_dir": tmp_path, "checkpoint_every": every, "keep": 100}
        with cleave.Trainer(counting_model(), cluster=cluster, **saving, **options) as trainer:
            trainer.train(numbered_samples(samples), epochs)

    def resume_from_each(cluster):
        with cleave.Trainer(counting_model(), cluster=cluster, **options) as trainer:
            for save in saves_in(tmp_path):
                trainer.load(save)
                trainer.train(numbered_samples(samples), epochs - trainer.epoch)
                assert uses_in(trainer, samples).tolist() == [epochs] * samples, save.name
                assert trainer.samples == epochs * samples

    ThreadJob(trainers, pservers=2).run(first_run)
    checkpoints = [cleave.Checkpoint(save) for save in saves_in(tmp_path)]
    assert len(checkpoints) >= 2
    for checkpoint in checkpoints:
        assert uses_in(checkpoint, samples).sum() == checkpoint.samples
    assert checkpoints[-1].epoch == epochs
    ThreadJob(trainers, pservers=3).run(resume_from_each)


@each_mode
def test_a_trainer_with_little_or_no_data_serves_the_saves_of_the_others(tmp_path, options):
    def work(cluster):
        feeds = [{"sample": [cluster.rank]}] * [0, 20, 3][cluster.rank]
        saving = {"checkpoint_dir": tmp_path, "checkpoint_every": 4, "keep": 100}
        with cleave.Trainer(counting_model(), cluster=cluster, **saving, **options) as trainer:
            trainer.train(feeds)

    ThreadJob(trainers=3).run(work)
    checkpoints = [cleave.Checkpoint(save) for save in saves_in(tmp_path)]
    steps = [checkpoint.step for checkpoint in checkpoints]
    if options["mode"] == "sync":
        assert steps == [4, 8, 12, 16, 20, 20]  # the last save also has the end of the pass
    else:
        # Each of the two may have one push under way and one more computed when a save falls due.
        assert steps[-1] == 23
        assert all(gap <= 4 + 4 for gap in np.diff([0, *steps]))
    for checkpoint in checkpoints:
        assert uses_in(checkpoint, 3).sum() == checkpoint.samples
    assert uses_in(checkpoints[-1], 3).tolist() == [0, 20, 3]


def test_keep_leaves_the_last_saves_across_restarts(tmp_path):
    def steps_kept_after(steps, keep):
        saving = {"checkpoint_dir": tmp_path, "checkpoint_every": 2, "keep": keep}
        with cleave.Trainer(counting_model(), **saving) as trainer:
            for _ in range(steps):
                trainer.step({"sample": [0]})
        checkpoints = [cleave.Checkpoint(save) for save in saves_in(tmp_path)]
        assert all(uses_in(checkpoint, 1) == checkpoint.step for checkpoint in checkpoints)
        return [checkpoint.step for checkpoint in checkpoints]

    assert steps_kept_after(9, keep=3) == [6, 8, 9]
    assert steps_kept_after(2, keep=3) == [9, 10, 11]
    assert steps_kept_after(2, keep=1) == [13]


def test_saving_elsewhere_does_not_put_off_a_periodic_save(tmp_path):
    def keep_best(event):
        trainer.save(tmp_path / "best")

    saving = {"checkpoint_dir": tmp_path / "run", "checkpoint_every": 2, "keep": 9}
    with cleave.Trainer(counting_model(), **saving) as trainer:
        trainer.train(numbered_samples(40), max_steps=5, on_event=keep_best, report_seconds=0)
    assert [cleave.Checkpoint(save).step for save in saves_in(tmp_path / "run")] == [2, 4, 5]


def test_a_pass_that_ends_at_a_periodic_save_is_not_resumed(tmp_path):
    for passes in (1, 2):
        with cleave.Trainer(counting_model(), checkpoint_dir=tmp_path, checkpoint_every=2) as job:
            assert job.train(numbered_samples(8)).samples == 8
        assert cleave.Checkpoint(tmp_path).epoch == passes


def test_loading_from_elsewhere_does_not_stand_in_for_the_last_save(tmp_path):
    with cleave.Trainer(counting_model(), checkpoint_dir=tmp_path / "run") as trainer:
        trainer.train(numbered_samples(8))
        trainer.save(tmp_path / "best")
        trainer.train(numbered_samples(8))
        trainer.load(tmp_path / "best")
        trainer.train(numbered_samples(8), max_steps=2)
    assert cleave.Checkpoint(tmp_path / "run").step == 2


def test_a_position_holds_only_for_the_same_data(tmp_path):
    with cleave.Trainer(counting_model(), checkpoint_dir=tmp_path) as trainer:
        trainer.train(numbered_samples(20), max_steps=3)
    with cleave.Trainer(counting_model(), checkpoint_dir=tmp_path) as trainer:
        assert trainer.train(numbered_samples(24)).samples == 24
        assert cleave.Checkpoint(tmp_path).epoch == trainer.epoch == 1
        assert trainer.train(numbered_samples(20)).samples == 8
        assert uses_in(trainer, 24).tolist() == [2] * 20 + [1] * 4


def test_another_number_of_trainers_goes_on_with_the_pass(tmp_path):
    def work(cluster):
        with cleave.Trainer(counting_model(), cluster=cluster, checkpoint_dir=tmp_path) as trainer:
            trainer.train(numbered_samples(24), epochs=2, max_steps=4)

    ThreadJob().run(work)
    with cleave.Trainer(counting_model(), checkpoint_dir=tmp_path) as trainer:
        assert trainer.epoch == 1
        assert trainer.train(numbered_samples(24)).samples == 16
        assert uses_in(trainer, 24).tolist() == [2] * 24


SAMPLES = 4002


def count_slowly(folder, options):
    def announce(event):
        print("training", flush=True)
        time.sleep(0.02)

    with cleave.Trainer(counting_model(), checkpoint_dir=folder, **options) as trainer:
        trainer.train(numbered_samples(SAMPLES), on_event=announce, report_seconds=0)


@pytest.mark.parametrize(
    ("victim", "options"),
    [
        *[("trainer 1", MODES[0]), ("pserver 0", MODES[0]), ("all", MODES[0])],
        *[("trainer 1", MODES[2]), ("pserver 1", MODES[2]), ("all", MODES[1])],
    ],
    ids=str,
)
def test_sigterm_leaves_a_last_checkpoint(tmp_path, options, victim):
    folder = tmp_path / "run"
    with ProcessJob(tmp_path) as job:
        processes = {f"pserver {index}": job.pserver(index) for index in range(2)}
        for rank in range(2):
            processes[f"trainer {rank}"] = job.trainer(rank, count_slowly, folder, options)
        wait_until(lambda: processes["trainer 0"].stdout and processes["trainer 1"].stdout)
        # Held still, so that none has ended by the time that it is told to.
        for number in (signal.SIGSTOP, signal.SIGTERM, signal.SIGCONT):
            for name, process in processes.items():
                if victim in (name, "all"):
                    process.signal(number)
        statuses = {name: process.popen.wait(20) for name, process in processes.items()}
        assert all(status >= 0 for status in statuses.values()), statuses
        if victim == "trainer 1":
            assert statuses == dict.fromkeys(processes, 1) | {victim: 128 + signal.SIGTERM}
        elif victim != "all":
            assert f"{victim} (" in processes["trainer 0"].fails()
            assert "was told to stop" in processes["trainer 1"].fails()

    checkpoint = cleave.Checkpoint(folder)
    assert 0 < uses_in(checkpoint, SAMPLES).sum() == checkpoint.samples < SAMPLES

    def resume(cluster):
        with cleave.Trainer(counting_model(), cluster=cluster, checkpoint_dir=folder) as trainer:
            trainer.train(numbered_samples(SAMPLES))
            return uses_in(trainer, SAMPLES)

    assert ThreadJob(pservers=1).run(resume)[0].tolist() == [1] * SAMPLES


@pytest.mark.parametrize("overflows", ["w", "rows", "w.sum"])
def test_values_that_have_overflowed_do_not_replace_a_good_checkpoint(tmp_path, overflows):
    """The gradients are finite, and only the last element of the dense value has one."""
    with cleave.Program() as program:
        x = cleave.input("x", [None, 1])
        w = cleave.parameter("w", [1, 300_001], init=0.0)
        rows = nn.lookup(cleave.table("rows", dim=3), cleave.input("ids", [None], "int64"))
        last = cleave.parameter("last", [1, 300_001], init=0.0, trainable=False)
        optimizer = optim.Adagrad(1) if overflows == "w.sum" else optim.SGD(1e30)
        optimizer.minimize(nn.sum(x * (rows if overflows == "rows" else w * last)))
    variable = overflows.removesuffix(".sum")
    with cleave.Trainer(program, checkpoint_dir=tmp_path, checkpoint_every=1) as trainer:
        trainer.write("last", np.eye(1, 300_001, 300_000, "float32"))
        trainer.step({"x": [[0.0]], "ids": [5]})
        with pytest.raises(cleave.Error, match=f"overflows '{variable}'"):
            trainer.step({"x": [[1e20]], "ids": [5]})
        assert [cleave.Checkpoint(save).step for save in saves_in(tmp_path)] == [1]
        trainer.load(tmp_path)
        trainer.step({"x": [[0.0]], "ids": [5]})
    assert cleave.Checkpoint(tmp_path).step == 2
