import shutil

import numpy as np
import pytest

import cleave
from cleave import nn, optim
from support.clicks import SLICED, assert_equals_local, batches, click_model, joined, state_of
from support.exactness import assert_identical
from support.jobs import ThreadJob
from support.saving import adam_model, saved_state, saves_in, state, train_and_save


@pytest.fixture(scope="module")
def saved_on_three(tmp_path_factory):
    """The folder and the state after the first 8 batches of two trainers."""
    folder = tmp_path_factory.mktemp("three")

    def work(cluster):
        program = adam_model()
        with cleave.Trainer(program, cluster=cluster, **SLICED) as trainer:
            trainer.train(batches(cluster.rank, 8))
            trainer.save(folder)
            return state(trainer, program)

    return folder, ThreadJob(pservers=3).run(work)[0]


@pytest.mark.parametrize(
    ("pservers", "placement"), [(1, "balanced"), (2, "hash"), (5, "round_robin")]
)
def test_ckpt_2_a_save_loads_on_any_number_of_pservers(saved_on_three, pservers, placement):
    folder, saved = saved_on_three

    def work(cluster):
        program = adam_model()
        with cleave.Trainer(program, cluster=cluster, placement=placement, **SLICED) as trainer:
            trainer.load(folder)
            assert (trainer.steps, trainer.samples) == (8, 96)
            assert_identical(state(trainer, program), saved)
            trainer.train(batches(cluster.rank, 16)[8:])
            return state_of(program, trainer.read)

    for final in ThreadJob(pservers=pservers).run(work):
        assert_equals_local(final, adam_model(), joined(batches(0, 16), batches(1, 16)))


@pytest.mark.parametrize("options", [{}, {"replicas": 3}, {"mode": "async"}], ids=str)
def test_ckpt_2_a_save_loads_in_a_single_process(saved_on_three, options):
    folder, saved = saved_on_three
    program, feeds = adam_model(), joined(batches(0, 16), batches(1, 16))
    with cleave.Trainer(program, **options) as trainer:
        trainer.load(folder)
        assert_identical(state(trainer, program), saved)
        trainer.train(feeds[8:])
        assert_equals_local(state_of(program, trainer.read), program, feeds)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: optim.Momentum(0.1, clip_norm=0.1),
        lambda: optim.RowWiseAdagrad(0.1),
        lambda: optim.RMSProp(0.01),
        lambda: optim.AdamW(0.01, schedule=optim.warmup(6)),
        lambda: optim.FTRL(0.1, l1=0.01),
    ],
    ids=["Momentum", "RowWiseAdagrad", "RMSProp", "AdamW", "FTRL"],
)
def test_moving_between_pserver_counts_changes_no_bit(tmp_path, optimizer):
    program, feeds = click_model(optimizer()), batches(0, 12)
    for first, pservers in [(0, 1), (3, 7), (6, 2), (9, 3)]:
        with cleave.Trainer(program, pservers=pservers, checkpoint_dir=tmp_path, **SLICED) as part:
            part.train(feeds[first : first + 3])
    with cleave.Trainer(program) as straight:
        straight.train(feeds)
        assert_identical(saved_state(tmp_path), state(straight, program))


def test_loading_takes_a_trained_job_back(tmp_path):
    program, feeds = adam_model(), batches(0, 10)
    with cleave.Trainer(program, pservers=2, **SLICED) as trainer:
        trainer.step(feeds[0])
        trainer.write("learning_rate", 0.02)
        trainer.save(tmp_path)
        early = state(trainer, program)
        trainer.train(feeds[1:])
        late = state(trainer, program)
        assert late["rows"] > early["rows"]
        trainer.write("learning_rate", 0.5)

        trainer.load(tmp_path)
        assert trainer.steps == 1
        assert_identical(state(trainer, program), early)
        trainer.train(feeds[1:])
        assert_identical(state(trainer, program), late)


def test_dropout_goes_on_as_if_nothing_had_happened(tmp_path):
    with cleave.Program(seed=1) as program:
        x = nn.dropout(cleave.input("x", [None, 50]), 0.5)
        optim.SGD(0.1).minimize(nn.mean(nn.linear(x, 1, name="out")))
    feeds = [{"x": np.ones((2, 50))}] * 3
    for _ in range(2):
        with cleave.Trainer(program, checkpoint_dir=tmp_path) as part:
            part.train(feeds)
    with cleave.Trainer(program) as straight:
        straight.train(feeds * 2)
        resumed = cleave.Checkpoint(tmp_path).read("out.weight")
        np.testing.assert_array_equal(resumed, straight.read("out.weight"))


def test_frozen_and_unused_values_are_saved_and_replaced(tmp_path):
    with cleave.Program() as program:
        ids = cleave.input("ids", [None], "int64")
        frozen = cleave.parameter("frozen", [1], init=1.0, trainable=False)
        cleave.parameter("unused", [2])
        rows = nn.lookup(cleave.table("fixed", dim=1, trainable=False), ids)
        out = nn.identity(rows * frozen + cleave.parameter("bias", [1]), name="out")
        optim.SGD(0.1).minimize(nn.mean(out))
    with cleave.Trainer(program, pservers=3) as trainer:
        trainer.write("frozen", [3.0])
        trainer.write("unused", [4.0, 5.0])
        trainer.write("fixed", [[2.0]], ids=[9])
        trainer.save(tmp_path)
    with cleave.Trainer(program, pservers=2) as trainer:
        trainer.step({"ids": [9]})  # after which the trainer keeps a copy of what is frozen
        trainer.load(tmp_path)
        assert trainer.step({"ids": [9]}, ["out"])["out"].tolist() == [[6.0]]
        assert trainer.read("unused").tolist() == [4.0, 5.0]


def delete(path):
    path.unlink()


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-9])


def flip_a_late_byte(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [delete, cut_short, flip_a_late_byte])
def test_ckpt_5_a_damaged_file_is_named_and_the_live_state_stays(saved_on_three, tmp_path, damage):
    folder, _ = saved_on_three
    copies = {}
    for number, file in enumerate(path for path in folder.rglob("*") if path.is_file()):
        copy = shutil.copytree(folder, tmp_path / str(number))
        copies[copy] = copy / file.relative_to(folder)
        damage(copies[copy])
    assert len(copies) == 7  # the pointer, manifest, program, passes and three shards

    def work(cluster):
        program = adam_model()
        with cleave.Trainer(program, cluster=cluster, **SLICED) as trainer:
            trainer.train(batches(cluster.rank, 3))
            before = state(trainer, program)
            for copy, file in copies.items():
                with pytest.raises(cleave.Error) as error:
                    trainer.load(copy)
                assert str(file.parent) in str(error.value)
                assert file.name in str(error.value)
                assert_identical(state(trainer, program), before)
            trainer.train(batches(cluster.rank, 6)[3:])
            return state_of(program, trainer.read)

    assert_equals_local(
        ThreadJob().run(work)[0], adam_model(), joined(batches(0, 6), batches(1, 6))
    )


def test_ckpt_5_a_damaged_checkpoint_is_never_a_fresh_start(tmp_path):
    train_and_save(adam_model(), tmp_path)
    flip_a_late_byte(saves_in(tmp_path)[0] / "shard-1-of-2.safetensors")
    with pytest.raises(cleave.Error, match=r"shard-1-of-2\.safetensors is damaged"):
        cleave.Trainer(adam_model(), checkpoint_dir=tmp_path)


def test_saves_that_lost_their_list_are_never_a_fresh_start(tmp_path):
    saved = train_and_save(adam_model(), tmp_path)
    (save,) = saves_in(tmp_path)
    (tmp_path / "manifest.json").unlink()
    with pytest.raises(cleave.Error, match=f"json is missing, though .*{save.name}"):
        cleave.Trainer(adam_model(), checkpoint_dir=tmp_path)
    assert_identical(saved_state(save), saved)


def test_ckpt_6_a_table_of_another_width_is_refused(tmp_path):
    train_and_save(adam_model(dim=8), tmp_path)
    complaint = r"'emb' is table float32\[\?, 8\] in the checkpoint .* but .*\[\?, 16\]"

    def work(cluster):
        with pytest.raises(cleave.Error, match=complaint):
            cleave.Trainer(adam_model(dim=16), cluster=cluster, checkpoint_dir=tmp_path)
        with cleave.Trainer(adam_model(dim=16), cluster=cluster) as trainer:
            with pytest.raises(cleave.Error, match=complaint):
                trainer.load(tmp_path)
            return trainer.row_count("emb")

    assert ThreadJob().run(work) == [0, 0]


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("mistyped", "there is no such folder"), ("empty", "it has no manifest"), ("file", "file")],
)
def test_ckpt_6_a_folder_with_no_checkpoint_is_refused(tmp_path, name, complaint):
    (tmp_path / "empty").mkdir()
    (tmp_path / "file").touch()
    with cleave.Trainer(adam_model()) as trainer:
        for load in (trainer.load, trainer.warm_start, cleave.Checkpoint):
            with pytest.raises(cleave.Error, match=f"no checkpoint at .*{name}: .*{complaint}"):
                load(tmp_path / name)
    assert not (tmp_path / "mistyped").exists()


def test_another_optimizer_is_refused(tmp_path):
    train_and_save(adam_model(), tmp_path)
    with (
        cleave.Trainer(click_model(optim.SGD(0.1))) as trainer,
        pytest.raises(cleave.Error, match="which the program lacks; warm_start"),
    ):
        trainer.load(tmp_path)


@pytest.mark.parametrize("name", ["a/b/c", "naïve run", "trailing/", "not\udcffutf8"], ids=ascii)
def test_a_relative_folder_of_any_name(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    program = adam_model()
    saved = train_and_save(program, name)
    with cleave.Trainer(program) as trainer:
        trainer.load(name)
        assert_identical(state(trainer, program), saved)
    assert_identical(saved_state(tmp_path / name), saved)


def test_a_checkpoint_dir_that_cannot_be_a_folder_is_refused_before_training(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(cleave.Error, match=r"cannot write to .*run: Not a directory"):
        cleave.Trainer(adam_model(), checkpoint_dir=tmp_path / "file" / "run")


@pytest.mark.large
@pytest.mark.timeout(900)
def test_limit_2_a_parameter_of_600_million_floats(tmp_path):
    size = 600_000_000
    with cleave.Program() as program:
        w = cleave.parameter("w", [size], init=0.0)
        optim.SGD(1.0).minimize(nn.sum(w * cleave.input("gradient", [size])))
    # Its period is prime, so a piece that is lost or out of place shows.
    gradient = np.resize(np.arange(1, 1_000_004, dtype="float32"), size)
    gradient[-1] = -7

    def train(cluster):
        with cleave.Trainer(program, cluster=cluster) as trainer:
            trainer.step({"gradient": gradient})
            trainer.save(tmp_path)

    def load(cluster):
        with cleave.Trainer(program, cluster=cluster) as trainer:
            trainer.load(tmp_path)
            return trainer.read("w")

    def run(work):
        job = ThreadJob(trainers=1, pservers=1, timeout_seconds=600)
        result = job.start(work, 0).result(600)
        job.wait()
        return result

    run(train)
    loaded = run(load)
    shutil.rmtree(tmp_path)
    assert loaded[-1] == 7
    assert np.array_equal(loaded, np.negative(gradient, out=gradient))
