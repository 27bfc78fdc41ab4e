"""Checkpoints in an object store."""

import json
import os
import time
from pathlib import Path

import numpy as np
import pytest

import cleave
from support.clicks import SLICED, batches
from support.command import wait_until
from support.exactness import assert_identical
from support.jobs import ThreadJob
from support.saving import (
    adam_model,
    counting_model,
    saved_state,
    state,
    train_and_save,
    uses_in,
    values_by_safetensors,
)


def listed_saves(store, folder="run"):
    return json.loads(store.get(f"{folder}/manifest.json"))["saves"]


def top_names(store, folder="run"):
    return {name.split("/")[1] for name in store.sizes(f"{folder}/")}


def test_a_save_is_the_same_checkpoint_for_another_client(store, tmp_path):
    saved = train_and_save(adam_model(), f"{store.url}/run")
    assert_identical(saved_state(f"{store.url}/run"), saved)
    (name,) = listed_saves(store)
    assert top_names(store) == {"manifest.json", name}
    assert str(cleave.Checkpoint(f"{store.url}/run").path) == f"{store.url}/run/{name}"

    copy = store.download("run", tmp_path / "copy")
    assert_identical(saved_state(copy), saved)
    values, _ = values_by_safetensors(copy / name)
    np.testing.assert_array_equal(values["fc1.weight"], saved["fc1.weight"])


@pytest.mark.parametrize("spell", [str, Path, lambda url: f"{url}/x/..//"])
def test_a_checkpoint_that_another_client_uploaded_loads(store, tmp_path, spell):
    program = adam_model()
    saved = train_and_save(program, tmp_path / "local")
    url = store.upload(tmp_path / "local", "day=1/a b+é&%41")
    with cleave.Trainer(program, pservers=3, **SLICED) as trainer:
        trainer.load(spell(url))
        assert_identical(state(trainer, program), saved)


def test_a_resumed_job_has_the_weights_of_one_that_never_stopped(store):
    program, feeds = adam_model(), batches(0, 8)
    with cleave.Trainer(program) as whole:
        whole.train(feeds)
        expected = state(whole, program)
    options = {"checkpoint_dir": f"{store.url}/run", "checkpoint_every": 2, "keep": 2}
    with cleave.Trainer(program, **options) as trainer:
        trainer.train(feeds, max_steps=5)
    with cleave.Trainer(program, **options) as trainer:
        assert trainer.steps == 5
        trainer.train(feeds, until_epoch=1)
    assert_identical(saved_state(f"{store.url}/run"), expected)
    assert len(listed_saves(store)) == 2
    assert top_names(store) == {"manifest.json", *listed_saves(store)}


def test_deltas_are_small_folded_and_followed(store):
    rows, dim, run = 20_000, 64, f"{store.url}/run"
    ids = np.arange(rows)
    with cleave.Program() as program:
        table = cleave.table("uses", dim=dim, init=0.0)
        found = cleave.nn.lookup(table, cleave.input("sample", [None], "int64"), name="found")
        cleave.optim.SGD(1.0).minimize(cleave.nn.sum(found * -1.0))
    expected = np.zeros(rows)
    with cleave.Trainer(program) as trainer:
        trainer.write("uses", np.zeros((rows, dim), "float32"), ids=ids)
        trainer.save(run)
        predictor = cleave.Predictor(run, "found")
        for step in range(12):
            changed = ids[step :: 100 if step == 0 else 3]
            trainer.step({"sample": changed})
            expected[changed] += 1
            trainer.save(run)
            if step == 0:
                assert sum(store.sizes(f"run/{listed_saves(store)[-1]}").values()) < rows * dim / 10
            assert predictor.refresh() == step + 1
            np.testing.assert_array_equal(
                predictor.predict({"sample": ids})["found"][:, 0], expected
            )

        def is_folded():
            trainer.save(run)
            return sum(store.sizes().values()) < 4 * rows * dim * 4  # unfolded, it is 4.7 times

        wait_until(is_folded)
    sizes = store.sizes()
    assert any(".fold-" in name for name in sizes)
    alone = cleave.Checkpoint(run).fold(f"{store.url}/alone")
    for name in sizes:
        store.remove(name)
    np.testing.assert_array_equal(uses_in(cleave.Checkpoint(alone), rows), expected)


@pytest.mark.large
def test_a_save_stays_while_it_has_a_reader(store, monkeypatch):
    program, run = adam_model(), f"{store.url}/run"
    with cleave.Trainer(program) as trainer:
        trainer.save(run)
        (first,) = listed_saves(store)
        with monkeypatch.context() as patch:
            patch.setenv("CLEAVE_DEAD_SECONDS", "2")
            reader = cleave.Checkpoint(run)
        time.sleep(4)  # which it outlasts only by renewing its lease
        trainer.train(batches(0, 1))
        trainer.save(run)
        assert f"run/{first}/shard-0-of-1.safetensors" in store.sizes()
        del reader
        trainer.save(run)
    assert top_names(store) == {"manifest.json", *listed_saves(store)}


def test_a_folder_has_one_writer_even_if_its_lease_runs_out(store, monkeypatch):
    monkeypatch.setenv("CLEAVE_DEAD_SECONDS", "5")
    program, run = adam_model(), f"{store.url}/run"
    first = cleave.Trainer(program, checkpoint_dir=run)
    with pytest.raises(cleave.Error, match="another job that is running"):
        cleave.Trainer(program, checkpoint_dir=run)
    first.close()

    monkeypatch.setenv("CLEAVE_DEAD_SECONDS", "300")
    with cleave.Trainer(program, checkpoint_dir=run) as stale:
        store.end_leases()
        with cleave.Trainer(program, checkpoint_dir=run) as second:
            second.train(batches(0, 2))
            expected = state(second, program)
        with pytest.raises(cleave.Error, match="has one writer"):
            stale.save(run)
    assert_identical(saved_state(run), expected)


def test_keys_that_cannot_write_can_load(store, monkeypatch):
    saved = train_and_save(adam_model(), f"{store.url}/run")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "reader")
    assert_identical(saved_state(f"{store.url}/run"), saved)
    with pytest.raises(cleave.Error, match=r"could not write s3://.*AccessDenied"):
        cleave.Trainer(adam_model(), checkpoint_dir=f"{store.url}/new")


def test_a_damaged_or_missing_object_is_named(store):
    train_and_save(adam_model(), f"{store.url}/run")
    name = f"run/{listed_saves(store)[0]}/shard-1-of-2.safetensors"
    content = store.get(name)
    for changed, complaint in [
        (content[:-1] + bytes([content[-1] ^ 1]), "is damaged"),
        (content[:-1], "is cut short"),
        (None, "is missing"),
    ]:
        store.put(name, changed) if changed else store.remove(name)
        with (
            cleave.Trainer(adam_model()) as trainer,
            pytest.raises(cleave.Error, match=f"{store.url}/{name} {complaint}"),
        ):
            trainer.load(f"{store.url}/run")
    with pytest.raises(cleave.Error, match="there is no such folder"):
        cleave.Checkpoint(f"{store.url}/nowhere")


def test_an_object_that_is_replaced_is_not_mixed_with_the_old_one(store):
    with cleave.Trainer(counting_model(dim=64)) as trainer:
        trainer.step({"sample": np.arange(2000)})
        trainer.save(f"{store.url}/run")
    reader = cleave.Checkpoint(f"{store.url}/run")
    (name,) = [name for name in store.sizes() if name.endswith(".safetensors")]
    store.put(name, os.urandom(store.sizes()[name]))
    with pytest.raises(cleave.Error, match="removed or replaced while it was being read"):
        uses_in(reader, 2000)


@pytest.mark.parametrize("is_remote", [True, False])
def test_a_pserver_keeps_to_its_storage(store, tmp_path, is_remote):
    storage = f"{store.url}/own" if is_remote else tmp_path
    outside = [f"{store.url}/own2", f"{store.url}/own/../run", tmp_path.parent / "run"]

    def work(cluster):
        with cleave.Trainer(adam_model(), cluster=cluster) as trainer:
            for folder in outside:
                with pytest.raises(cleave.Error, match="outside the pserver's storage"):
                    trainer.save(folder)
            trainer.train(batches(0, 2))
            trainer.save(f"{storage}/run")
            trainer.load(f"{storage}/run")

    ThreadJob(trainers=1, pservers=1, serving={"storage": storage}).run(work)
    assert cleave.Checkpoint(f"{storage}/run").step == 2
    wait_until(lambda: all(name.startswith("own/run/") for name in store.sizes()))
