"""Whose saves a job may remove, and who may write to a folder."""

import shutil

import numpy as np
import pytest

import cleave
from support.saving import adam_model, counting_model, saves_in, uses_in

ONE = {"sample": [0]}


def steps_in(folder):
    return [cleave.Checkpoint(save).step for save in saves_in(folder)]


def test_a_checkpoint_dir_has_one_writer_at_a_time(tmp_path):
    with cleave.Trainer(counting_model(), checkpoint_dir=tmp_path) as first:
        first.train([ONE] * 5)
        with pytest.raises(cleave.Error, match="another job that is running"):
            cleave.Trainer(counting_model(), checkpoint_dir=tmp_path)
        with cleave.Trainer(counting_model()) as other:
            with pytest.raises(cleave.Error, match="another job that is running"):
                other.save(tmp_path)
            other.load(tmp_path)
        assert steps_in(tmp_path) == [5]
    with cleave.Trainer(counting_model(), checkpoint_dir=tmp_path) as next_one:
        next_one.step(ONE)
    assert steps_in(tmp_path) == [6]


def test_a_writer_that_the_lock_did_not_stop_is_not_overwritten(tmp_path):
    """As on another host, where a lock on a folder does not hold."""
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    with cleave.Trainer(counting_model(), checkpoint_dir=ours) as trainer:
        trainer.step(ONE)
    with cleave.Trainer(counting_model(), checkpoint_dir=shutil.copytree(ours, theirs)) as trainer:
        trainer.train([ONE] * 99)
    trainer = cleave.Trainer(counting_model(), checkpoint_dir=ours)
    shutil.rmtree(saves_in(ours)[0])
    shutil.copytree(theirs, ours, dirs_exist_ok=True)
    trainer.step(ONE)
    with pytest.raises(cleave.Error, match=r"another job has saved step-100-.* one writer"):
        trainer.close()
    assert steps_in(ours) == [100]


def test_a_save_removes_only_its_own_jobs_saves(tmp_path):
    with cleave.Trainer(counting_model(), keep=2) as trainer:
        for _ in range(3):
            trainer.step(ONE)
            trainer.save(tmp_path)
    for program in (adam_model(), counting_model()):
        with cleave.Trainer(program) as other:
            other.save(tmp_path)
            other.save(tmp_path)
    with cleave.KVStore("local") as kv:
        kv.init("w", np.zeros(1, "float32"))
        kv.save(tmp_path)
    assert steps_in(tmp_path) == [2, 3, 0, 0, 0]
    with cleave.Trainer(counting_model(), keep=2) as continued:
        continued.load(saves_in(tmp_path)[1])
        continued.step(ONE)
        continued.save(tmp_path)
    assert steps_in(tmp_path) == [3, 0, 0, 0, 4]


def test_a_restarted_job_replaces_its_saves_in_other_folders(tmp_path):
    for _ in range(3):
        with cleave.Trainer(counting_model(), checkpoint_dir=tmp_path / "run") as trainer:
            trainer.step(ONE)
            trainer.save(tmp_path / "best")
    assert steps_in(tmp_path / "best") == [3]


def test_the_files_of_an_open_checkpoint_are_not_removed(tmp_path):
    """On NFS they would go stale."""
    with cleave.Trainer(counting_model(), checkpoint_dir=tmp_path, pservers=2) as trainer:
        trainer.train([ONE])
        opened = cleave.Checkpoint(tmp_path)
        files = sorted(opened.path.glob("*.safetensors"))
        trainer.train([ONE])
        trainer.train([ONE])
        assert len(files) == 2
        assert all(file.exists() for file in files)
        assert uses_in(opened, 1) == 1
        del opened
        trainer.train([ONE])
    assert steps_in(tmp_path) == [4]
