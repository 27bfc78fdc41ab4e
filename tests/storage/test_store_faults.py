"""A store that fails, through a proxy."""

import itertools
import json
import signal
import sys
import time

import numpy as np
import pytest

import cleave
from support.clicks import batches
from support.command import Command
from support.exactness import assert_identical
from support.jobs import in_thread
from support.saving import adam_model, counting_model, saved_state, state, train_and_save

COMMIT = "^PUT .*/run/manifest.json"
ROWS, DIM = 36_000, 128  # three parts


@pytest.fixture
def large():
    """A trainer, and the rows of its table."""
    rows = np.random.default_rng(0).random((ROWS, DIM), "float32")
    with cleave.Trainer(counting_model(dim=DIM)) as trainer:
        trainer.write("uses", rows, ids=np.arange(ROWS))
        yield trainer, rows


def rows_in(folder):
    return cleave.Checkpoint(folder).read("uses", np.arange(ROWS))


@pytest.mark.parametrize("fault", ["busy", "broken", "reset", "lost_reply", "cut"])
def test_a_job_outlasts_a_fault_in_every_third_request(store, faults, fault):
    faults.add(fault, every=3)
    saved = train_and_save(adam_model(), f"{store.url}/run", pservers=1)
    assert_identical(saved_state(f"{store.url}/run"), saved)
    assert len(faults.requests(fault)) > 10


@pytest.mark.parametrize("fault", ["lost_reply", "conflict", "silent", "flipped"])
def test_a_commit_is_repeated_and_counts_once(store, faults, fault, monkeypatch):
    monkeypatch.setenv("CLEAVE_STORE_SECONDS", "6")
    program, run = adam_model(), f"{store.url}/run"
    with cleave.Trainer(program, keep=5) as trainer:
        trainer.save(run)
        trainer.train(batches(0, 2))
        faults.add(fault, COMMIT, times=1)
        trainer.save(run)
        assert_identical(saved_state(run), state(trainer, program))
    assert len(faults.requests(fault)) == 1
    assert len(json.loads(store.get("run/manifest.json"))["saves"]) == 2


def test_a_large_file_goes_in_parts_and_each_is_repeated_alone(store, faults, large, tmp_path):
    trainer, rows = large
    faults.add("broken", "partNumber=2", times=1)
    faults.add("flipped", "partNumber=1", times=1)
    faults.add("late_error", "^POST .*uploadId", times=1)
    faults.add("lost_reply", "^POST .*uploadId", skip=1, times=1)
    faults.add("cut", "^GET .*safetensors", skip=3, every=4)
    trainer.save(f"{store.url}/run")
    assert len([line for line in faults.requests() if "partNumber" in line]) == 5
    np.testing.assert_array_equal(rows_in(f"{store.url}/run"), rows)
    np.testing.assert_array_equal(rows_in(store.download("run", tmp_path / "copy")), rows)
    assert all(map(faults.requests, ["broken", "flipped", "late_error", "lost_reply", "cut"]))
    assert store.unfinished_uploads() == []


def test_the_parts_of_a_failed_upload_are_dropped(store, faults, large):
    trainer, _ = large
    run = f"{store.url}/run"
    faults.add("refused", "partNumber=3")
    with pytest.raises(cleave.Error, match=r"could not write s3://.*safetensors.*InvalidRequest"):
        trainer.save(run)
    assert (store.unfinished_uploads(), store.sizes()) == ([], {})

    faults.add("refused", "^DELETE")  # as if the pserver had died
    with pytest.raises(cleave.Error, match="InvalidRequest"):
        trainer.save(run)
    assert len(store.unfinished_uploads()) == 1
    faults.clear()
    cleave.Trainer(counting_model(), checkpoint_dir=run).close()
    assert store.unfinished_uploads() == []


def test_of_two_commits_at_once_only_one_takes_effect(store, faults):
    program, run = adam_model(), f"{store.url}/run"
    with cleave.Trainer(program) as slow, cleave.Trainer(program) as quick:
        quick.save(run)
        faults.add("held", COMMIT, times=1)
        late = in_thread(slow.save, run)
        while not faults.requests("held"):
            assert not late.done()
        store.end_leases()
        quick.train(batches(0, 2))
        quick.save(run)
        faults.clear()
        with pytest.raises(cleave.Error, match="another job has just saved there"):
            late.result(30)
        assert_identical(saved_state(run), state(quick, program))


def test_a_commit_that_takes_effect_after_it_was_given_up_loads(store, faults, monkeypatch):
    program, run = adam_model(), f"{store.url}/run"
    with cleave.Trainer(program) as trainer:
        trainer.save(run)
        trainer.train(batches(0, 2))
        monkeypatch.setenv("CLEAVE_STORE_SECONDS", "1")
        faults.add("held", COMMIT)
        with pytest.raises(cleave.Error, match="no answer for 1 s"):
            trainer.save(run)
        faults.clear()
        assert_identical(saved_state(run), state(trainer, program))


@pytest.mark.parametrize("stride", [3, pytest.param(1, marks=pytest.mark.large)])
def test_a_job_that_is_cut_off_at_any_write_leaves_a_save(store, faults, stride):
    program, outcomes = adam_model(), set()
    for writes in itertools.count(0, stride):
        folder = f"run{writes}"
        run, states = f"{store.url}/{folder}", {}
        with cleave.Trainer(program) as trainer:
            trainer.save(run)
            states[0] = state(trainer, program)
            trainer.train(batches(0, 2))
            states[2] = state(trainer, program)
            before = len(faults.requests("refused"))
            faults.add("refused", "^(PUT|POST|DELETE)", skip=writes)
            try:
                trainer.save(run)
                steps = [2]
            except cleave.Error:
                steps = [0, 2]
            faults.clear()
            store.end_leases()
            step = cleave.Checkpoint(run).step
            assert step in steps
            assert_identical(saved_state(run), states[step])
            outcomes.add(step)
            trainer.save(run)
        (save,) = json.loads(store.get(f"{folder}/manifest.json"))["saves"]
        assert {name.split("/")[1] for name in store.sizes(f"{folder}/")} == {save, "manifest.json"}
        if len(faults.requests("refused")) == before:
            break
    assert outcomes == {0, 2}


@pytest.mark.parametrize(("fault", "cause"), [("silent", "no answer"), ("busy", "503 SlowDown")])
def test_a_store_that_is_down_fails_a_save_in_time(store, faults, monkeypatch, fault, cause):
    monkeypatch.setenv("CLEAVE_STORE_SECONDS", "1")
    program, run = adam_model(), f"{store.url}/run"
    with cleave.Trainer(program) as trainer:
        faults.add(fault)
        start = time.monotonic()
        with pytest.raises(cleave.Error, match=f"cannot save to {run}.*{cause}.*STORE_SECONDS"):
            trainer.save(run)
        assert time.monotonic() - start < 10
        faults.clear()
        trainer.train(batches(0, 1))
        trainer.save(run)
        assert_identical(saved_state(run), state(trainer, program))


def test_training_goes_on_through_an_outage(store, faults, monkeypatch):
    monkeypatch.setenv("CLEAVE_STORE_SECONDS", "1")
    program, run = adam_model(), f"{store.url}/run"
    trainer = cleave.Trainer(program, checkpoint_dir=run, checkpoint_every=3)
    faults.add("reset")
    for feed in batches(0, 4):
        trainer.step(feed)
    faults.clear()
    expected = state(trainer, program)
    with pytest.raises(cleave.Error, match="1 of the job's periodic saves"):
        trainer.close()
    assert_identical(saved_state(run), expected)


def test_a_store_that_is_down_is_not_taken_for_an_empty_one(store, faults, monkeypatch):
    train_and_save(adam_model(), f"{store.url}/run")
    monkeypatch.setenv("CLEAVE_STORE_SECONDS", "0.2")
    faults.add("broken", "manifest.json")
    with pytest.raises(cleave.Error, match="500 InternalError"):
        cleave.Trainer(adam_model(), checkpoint_dir=f"{store.url}/run")


def test_a_store_that_ignores_conditions_is_refused(store, faults):
    faults.add("unconditional")
    with pytest.raises(cleave.Error, match="ignores the conditions of a put"):
        cleave.Trainer(adam_model(), checkpoint_dir=f"{store.url}/run")
    assert store.sizes() == {}


def test_ctrl_c_ends_the_wait_for_a_store(store, faults):
    faults.add("silent")
    script = f"import cleave; cleave.Checkpoint({store.url!r})"
    with Command("-c", script, program=[sys.executable]) as command:
        command.running_until(faults.requests)
        command.process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in command.finish(-signal.SIGINT, seconds=10).stderr
