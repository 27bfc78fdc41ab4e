"""What `cleave train` shows and keeps when its processes die."""

import os
import signal

import pytest

from cleave.cli import _chorus
from support.command import Command, cleave_command
from support.runs import SMALL, assert_same_bits, records, wait_for_training

EPOCHS = 20


def epochs_of(folder, kind):
    return [record["epoch"] for record in records(folder) if record["kind"] == kind]


@pytest.mark.parametrize("stopping", [[], ["--patience", EPOCHS - 5]], ids=str)
def test_the_records_and_the_result_outlive_trainer_0(clicks, tmp_path, stopping):
    call = ["train", *SMALL, "--data", clicks.train, "--test", clicks.test, *stopping, "--json"]
    call += ["--trainers", 2, "--epochs", EPOCHS, "--batch-size", 16]
    whole, disturbed = tmp_path / "whole", tmp_path / "disturbed"
    expected = cleave_command(*call, "--pservers", 2, "--out", whole).json
    with Command(*call, "--copies", 2, "--out", disturbed) as job:
        wait_for_training(job, disturbed)
        roles = job.roles()
        for victim in ("pserver 0", "trainer 0"):
            os.kill(roles[victim], signal.SIGKILL)
        job.finish()
    assert_same_bits(whole, disturbed)
    differing = {name for name in expected if job.json[name] != expected[name]}
    assert differing == {"seconds", "samples_per_second", "failovers", "lost_trainers"}
    assert (job.json["failovers"], job.json["lost_trainers"]) == (2, [0])
    assert epochs_of(disturbed, "test") == epochs_of(whole, "test")
    assert set(epochs_of(disturbed, "train")) == set(epochs_of(whole, "train"))
    steps = [record["step"] for record in records(disturbed) if record["kind"] == "train"]
    assert steps == sorted(steps)
    assert len(list((disturbed / "tensorboard").iterdir())) == 1
    assert "resuming" not in job.stderr


def test_a_trainer_that_was_drained_is_not_called_lost(clicks, tmp_path):
    call = ["train", *SMALL, "--data", clicks.train, "--trainers", 2, "--epochs", 3 * EPOCHS]
    with Command(*call, "--batch-size", 16, "--out", tmp_path / "run", "--json") as job:
        wait_for_training(job, tmp_path / "run")
        os.kill(job.roles()["trainer 1"], signal.SIGTERM)
        job.finish()
    assert "trainer 1 was drained; another process takes its place" in job.stderr
    assert (job.json["failovers"], job.json["lost_trainers"]) == (0, [])


def test_copies_are_no_setting_of_a_run(cli, clicks):
    call = ["train", *SMALL, "--data", clicks.train, "--out", "run", "--json"]
    assert cli(*call, "--max-steps", 3).json["failovers"] == 0
    assert cli(*call, "--copies", 2).json["resumed_at_step"] == 3


def test_another_trainer_goes_on_where_the_first_fell_silent(monkeypatch):
    monkeypatch.setattr(_chorus, "_PATIENCE_SECONDS", 1000)
    story = [
        {"kind": kind, "epoch": epoch, "step": step}
        for kind, epoch, step in [
            *[("start", 0, 0), ("train", 1, 4), ("train", 1, 8), ("test", 1, 8)],
            *[("train", 2, 12), ("train", 2, 16), ("test", 2, 16)],
        ]
    ]
    replacement = [{"kind": "start", "epoch": 1, "step": 12}, *story[5:]]
    said = [(0, story[:3]), (1, story[:4]), (0, replacement), (1, story[4:])]
    chorus = _chorus.Chorus()
    heard = [
        record
        for rank, some in said
        for each in some
        for record in chorus.take(f"trainer {rank}", each)
    ]
    heard += chorus.finish()
    assert heard == story
