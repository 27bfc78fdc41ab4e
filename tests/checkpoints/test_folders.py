"""Where pservers may read and write, and pservers that do not see the same folder."""

import contextlib
import shutil

import pytest

import cleave
from support.clicks import batches
from support.exactness import assert_identical
from support.jobs import ProcessJob
from support.saving import adam_model, saved_state, saves_in, state, train_and_save


@contextlib.contextmanager
def trainer_of(job):
    cluster = cleave.Cluster(job.addresses, timeout_seconds=60)
    try:
        with cleave.Trainer(adam_model(), cluster=cluster) as trainer:
            trainer.train(batches(0, 2))
            yield trainer
    finally:
        cleave.disconnect(cluster)


def test_storage_confines_saves_and_loads(tmp_path):
    storage, outside = tmp_path / "storage", tmp_path / "storage-not"
    storage.mkdir()
    train_and_save(adam_model(), outside)
    (storage / "link").symlink_to(outside)
    untouched = sorted(outside.rglob("*"))
    ways_out = [outside, storage / ".." / outside.name, storage / "link"]
    ways_out.append(storage / "absent" / ".." / "link")
    with ProcessJob(tmp_path, trainers=1) as job:
        for index in range(2):
            job.pserver(index, "--storage", storage)
        with trainer_of(job) as trainer:
            for folder in ways_out:
                for call in (trainer.save, trainer.load, trainer.warm_start):
                    with pytest.raises(cleave.Error, match="outside the pserver's storage"):
                        call(folder)
            assert sorted(outside.rglob("*")) == untouched
            for folder in (storage / "a" / "b", storage):
                trainer.save(folder)
                trainer.load(folder)
                assert_identical(saved_state(folder), state(trainer, adam_model()))


def test_storage_confines_links_inside_a_checkpoint(tmp_path):
    storage = tmp_path / "storage"
    train_and_save(adam_model(), storage / "run")
    (save,) = saves_in(storage / "run")
    with ProcessJob(tmp_path, trainers=1, pservers=1) as job:
        job.pserver(0, "--storage", storage)
        with trainer_of(job) as trainer:
            for entry in [save, *save.iterdir(), storage / "run" / "manifest.json"]:
                entry.symlink_to(entry.rename(tmp_path / "moved"))
                with pytest.raises(cleave.Error, match="outside the pserver's storage"):
                    trainer.load(storage / "run")
                entry.unlink()
                (tmp_path / "moved").rename(entry)
            trainer.load(storage / "run")
            assert trainer.steps == 5


def test_a_save_that_one_pserver_refuses_leaves_nothing(tmp_path):
    (tmp_path / "storage").mkdir()
    with ProcessJob(tmp_path, trainers=1) as job:
        job.pserver(0)
        job.pserver(1, "--storage", tmp_path / "storage")
        with (
            trainer_of(job) as trainer,
            pytest.raises(cleave.Error, match=r"cannot save to .*pserver 1 .* outside"),
        ):
            trainer.save(tmp_path / "run")
    assert list((tmp_path / "run").iterdir()) == []


def test_pservers_that_see_different_folders_say_so(tmp_path, monkeypatch):
    """Each has a working folder of its own, so one path means two places, as on two hosts."""
    folder = "/proc/self/cwd/run"
    hosts = [tmp_path / "host0", tmp_path / "host1"]
    with ProcessJob(tmp_path, trainers=1) as job:
        for index, host in enumerate(hosts):
            host.mkdir()
            monkeypatch.chdir(host)
            job.pserver(index)
        with trainer_of(job) as trainer:
            with pytest.raises(cleave.Error, match=r"pserver 1 wrote .* must see the same folder"):
                trainer.save(folder)
            assert [list((host / "run").iterdir()) for host in hosts] == [[], []]

            saved = train_and_save(adam_model(), hosts[0] / "run")
            with pytest.raises(cleave.Error, match=r"pserver 1 .* must see the same folder"):
                trainer.load(folder)
            assert trainer.steps == 2

            shutil.copytree(hosts[0] / "run", hosts[1] / "run", dirs_exist_ok=True)
            trainer.load(folder)
            assert_identical(state(trainer, adam_model()), saved)
