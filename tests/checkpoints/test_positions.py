"""A resumed job trains on each sample once, whatever has changed around the data."""

import json
import random
import shutil

import numpy as np
import pytest

import cleave
from support.jobs import ThreadJob
from support.saving import counting_model, numbered_samples, uses_in

SAMPLES = 211


def in_files(folder, **options):
    """Five files of different lengths. Their ids are hashed, so it also gives those."""
    folder.mkdir(exist_ok=True)
    for number, part in enumerate(np.split(np.arange(SAMPLES), [3, 60, 61, 150])):
        (folder / f"{number}.csv").write_text("sample\n" + "".join(f"s{i}\n" for i in part))
    return cleave.dataset(folder, inputs={"sample": "sample"}, **options)


def counting_rows():
    with cleave.Program() as program:
        rows = cleave.nn.lookup(
            cleave.table("uses", dim=1, init=0.0), cleave.input("sample", [None, 1], "int64")
        )
        cleave.optim.SGD(1.0).minimize(cleave.nn.sum(rows * -1.0))
    return program


def counts_in(folder):
    checkpoint = cleave.Checkpoint(folder)
    return checkpoint.read("uses", checkpoint.ids("uses"))[:, 0].tolist()


@pytest.mark.parametrize("seed", range(24))
def test_changes_of_batch_size_and_trainers_repeat_and_skip_nothing(tmp_path, seed):
    draw = random.Random(seed)
    kind = ["arrays", "files", "shard_files"][seed % 3]
    order = {"shuffle": draw.choice([False, 16]), "shard_files": kind == "shard_files"}
    folder, steps, stopped = tmp_path / "run", 0, True
    while stopped:
        cut = {"batch_size": draw.choice([3, 7, 20, 64]), "even_end": draw.random() < 0.6}
        mode, trainers = draw.choice(["sync", "async"]), draw.randint(1, 3)
        if kind == "arrays":
            arrays = {"sample": np.arange(SAMPLES)[:, None]}
            data = [cleave.dataset(arrays, **order, **cut) for _ in range(trainers)]
        else:
            data = [in_files(tmp_path / "data", **order, **cut) for _ in range(trainers)]

        def work(cluster, data=data, mode=mode, max_steps=steps + draw.randint(1, 6)):  # noqa: B008
            with cleave.Trainer(counting_rows(), mode, cluster=cluster, checkpoint_dir=folder) as t:
                result = t.train(data[cluster.rank], until_epoch=2, max_steps=max_steps)
                return t.steps, result.stopped

        steps, stopped = ThreadJob(trainers, pservers=1).run(work)[0]
    assert counts_in(folder) == [2] * SAMPLES
    assert cleave.Checkpoint(folder).samples == 2 * SAMPLES


@pytest.mark.parametrize("name", ["day.csv", "day.parquet"])
def test_a_copy_of_a_file_passes_for_it_and_a_changed_one_does_not(tmp_path, name):
    import pyarrow as pa
    import pyarrow.parquet

    def write(path, middle):
        cells = [f"{i:031}x" for i in range(12_000)]
        cells[6000] = middle * 32
        if name.endswith("csv"):
            path.write_text("sample\n" + "\n".join(cells))
        else:
            pyarrow.parquet.write_table(pa.table({"sample": cells}), path, compression="none")

    def samples_trained(path):
        with cleave.Trainer(counting_rows(), checkpoint_dir=tmp_path / "run") as trainer:
            data = cleave.dataset(path, inputs={"sample": "sample"}, batch_size=4000)
            return trainer.train(data, until_epoch=1).samples

    path = tmp_path / name
    write(path, "1")
    size = path.stat().st_size
    assert samples_trained(path) == 12_000
    assert samples_trained(shutil.copy(path, tmp_path / f"copy_{name}")) == 0
    write(path, "2")
    assert path.stat().st_size == size
    assert samples_trained(path) == 12_000


@pytest.mark.parametrize("spelling", ["until_epoch", "N - epoch"])
def test_each_days_data_gets_its_passes_across_restarts(tmp_path, spelling):
    def run(samples, max_steps=None):
        with cleave.Trainer(counting_model(), checkpoint_dir=tmp_path) as trainer:
            passes = {"epochs": 3 - trainer.epoch} if "-" in spelling else {"until_epoch": 3}
            return trainer.train(numbered_samples(samples), max_steps=max_steps, **passes).samples

    assert [run(8, max_steps=3), run(8), run(8)] == [12, 12, 0]
    assert [run(12), run(8), run(12)] == [36, 0, 0]
    assert uses_in(cleave.Checkpoint(tmp_path), 12).tolist() == [6] * 8 + [3] * 4


def test_no_passes_left_of_other_data_is_an_error(tmp_path):
    with cleave.Trainer(counting_model()) as trainer:
        trainer.train(numbered_samples(8))
        with pytest.raises(cleave.Error, match="use until_epoch"):
            trainer.train(numbered_samples(12), epochs=max(0, 1 - trainer.epoch))
        with pytest.raises(cleave.ArgumentError, match="not both"):
            trainer.train(numbered_samples(12), 1, until_epoch=1)


def feeds(samples, size=2):
    return [{"sample": part} for part in np.reshape(samples, (-1, size))]


@pytest.mark.parametrize("wrap", [list, iter])
def test_an_iterable_that_gives_the_same_batches_goes_on(tmp_path, wrap):
    for max_steps in (3, 7, None, None):
        with cleave.Trainer(counting_model(), checkpoint_dir=tmp_path) as trainer:
            trainer.train(wrap(feeds(range(20))), until_epoch=1, max_steps=max_steps)
    assert uses_in(cleave.Checkpoint(tmp_path), 20).tolist() == [1] * 20
    with cleave.Trainer(counting_model(), checkpoint_dir=tmp_path) as trainer:
        assert trainer.train(wrap(feeds(range(20, 26))), until_epoch=1).samples == 6


@pytest.mark.parametrize(
    "again", [np.arange(20)[::-1], np.r_[0, 1, np.arange(2, 20)[::-1]]], ids=["first", "later"]
)
def test_an_iterable_in_another_order_is_refused(tmp_path, again):
    with cleave.Trainer(counting_model(), checkpoint_dir=tmp_path) as trainer:
        trainer.train(feeds(range(20)), max_steps=4)
    with cleave.Trainer(counting_model(), checkpoint_dir=tmp_path) as trainer:
        batches = feeds(again)
        for _ in range(2):
            with pytest.raises(cleave.Error, match=r"cannot tell which .* restart_pass=True"):
                trainer.train(batches)
        assert trainer.steps == 4
        trainer.train(batches, restart_pass=True)
        assert uses_in(trainer, 20).tolist() == [2] * 8 + [1] * 12


@pytest.mark.parametrize("wrap", [list, iter])
def test_each_of_several_iterables_is_known_again(tmp_path, wrap):
    days = [feeds(range(4)), feeds(range(4, 10)), feeds(range(10, 20))]
    for max_steps in (3, 7, None, None):
        with cleave.Trainer(counting_model(), checkpoint_dir=tmp_path) as trainer:
            for day in days:
                trainer.train(wrap(day), until_epoch=1, max_steps=max_steps)
    assert uses_in(cleave.Checkpoint(tmp_path), 20).tolist() == [1] * 20


def test_until_epoch_takes_no_changed_iterable_for_a_finished_one():
    with cleave.Trainer(counting_model()) as trainer:
        batches = feeds(range(6))
        for max_steps in (1, 2, None):
            trainer.train(batches, until_epoch=1, max_steps=max_steps)
        assert trainer.samples == 6
        batches[1:] = feeds(range(6, 10))
        assert trainer.train(batches, until_epoch=1).samples == 6
        for doubtful in (iter(feeds(range(12))), feeds(range(20, 26))):
            with pytest.raises(cleave.Error, match="cannot tell which"):
                trainer.train(doubtful, until_epoch=1)


def test_a_script_that_skips_its_own_batches_is_told_and_goes_on(tmp_path, capfd):
    for max_steps in (4, None):
        with cleave.Trainer(counting_model(), checkpoint_dir=tmp_path) as trainer:
            trainer.train(feeds(range(20))[trainer.steps :], max_steps=max_steps)
    assert uses_in(cleave.Checkpoint(tmp_path), 20).tolist() == [1] * 20
    assert "This data starts at its beginning" in capfd.readouterr().err


def test_other_trainers_cannot_go_on_with_a_pass_over_iterables(tmp_path):
    def work(cluster):
        with cleave.Trainer(counting_model(), cluster=cluster, checkpoint_dir=tmp_path) as trainer:
            trainer.train(feeds(range(20))[cluster.rank :: 2], max_steps=2)

    ThreadJob().run(work)
    with (
        cleave.Trainer(counting_model(), checkpoint_dir=tmp_path) as trainer,
        pytest.raises(cleave.Error, match="a pass that 2 trainers made"),
    ):
        trainer.train(feeds(range(20)))


def test_finished_datasets_are_remembered_but_not_listed(tmp_path):
    def train_on_all():
        with cleave.Trainer(counting_model(), checkpoint_dir=tmp_path) as trainer:
            days = [cleave.dataset({"sample": np.array([day])}) for day in range(50)]
            return sum(trainer.train(day, until_epoch=1).steps for day in days)

    assert [train_on_all(), train_on_all()] == [50, 0]
    manifest = json.loads((cleave.Checkpoint(tmp_path).path / "manifest.json").read_text())
    assert len(manifest["positions"]) == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"seed": 1}, "train on different datasets"), ({"batch_size": 3}, "the same batch_size")],
)
def test_trainers_whose_shares_do_not_fit_together_fail(options, cause):
    def work(cluster):
        own = {"batch_size": 4, "shuffle": True} | (options if cluster.rank else {})
        with cleave.Trainer(counting_model(), cluster=cluster) as trainer:
            trainer.train(cleave.dataset({"sample": np.arange(40)}, **own))

    job = ThreadJob()
    assert all(cause in error for error in job.errors([job.start(work, r) for r in range(2)]))
