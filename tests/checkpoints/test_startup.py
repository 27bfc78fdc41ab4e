"""A restarted job runs its script from the start, which must undo none of its steps."""

import numpy as np
import pytest

import cleave
from cleave import nn, optim


def sliding(rate=1.0):
    """Each step lowers `w`, and the row of id 5, by the rate."""
    with cleave.Program() as program:
        row = nn.lookup(cleave.table("emb", dim=1, init=0.0), cleave.input("ids", [None], "int64"))
        optim.SGD(rate).minimize(nn.sum(row) + nn.sum(cleave.parameter("w", [1], init=0.0)))
    return program


def ten_steps():
    return cleave.dataset({"ids": np.full(10, 5)}, batch_size=1)


def values(reader):
    return reader.read("w").item(), reader.read("emb", [5]).item()


@pytest.fixture
def yesterday(tmp_path):
    with cleave.Trainer(sliding(), checkpoint_dir=tmp_path / "yesterday") as trainer:
        trainer.train([{"ids": [5]}] * 100)
    return tmp_path / "yesterday"


@pytest.mark.parametrize("way", ["init_from", "warm_start", "load", "write"])
def test_a_restart_keeps_the_steps_since_the_start(tmp_path, yesterday, way):
    def run(steps):
        options = {"init_from": yesterday} if way == "init_from" else {}
        with cleave.Trainer(sliding(), checkpoint_dir=tmp_path / "today", **options) as trainer:
            if way == "write":
                trainer.write("w", [-100])
                trainer.write("emb", [[-100]], ids=[5])
            elif way != "init_from":
                getattr(trainer, way)(yesterday)
            trainer.train(ten_steps(), until_epoch=1, max_steps=trainer.steps + steps)
        return values(cleave.Checkpoint(tmp_path / "today"))

    assert [run(steps) for steps in (3, 4, 50, 50)] == [(-n, -n) for n in (103, 107, 110, 110)]


def test_a_new_warm_start_cannot_replace_resumed_steps(tmp_path, yesterday):
    with cleave.Trainer(sliding(), checkpoint_dir=tmp_path / "today") as trainer:
        trainer.train(ten_steps(), max_steps=3)
    with cleave.Trainer(sliding(), checkpoint_dir=tmp_path / "today") as trainer:
        for _ in range(2):
            with pytest.raises(cleave.Error, match=r"throw away the 3 steps .*init_from"):
                trainer.warm_start(yesterday)
        assert values(trainer) == (-3, -3)


def test_of_edited_writes_only_those_of_untrained_values_take_effect(tmp_path):
    for rate, expected in ((1, 9), (2, 7), (1, 6)):
        with cleave.Trainer(sliding(), checkpoint_dir=tmp_path) as trainer:
            trainer.write("w", [10 * rate])
            trainer.write("learning_rate", rate)
            trainer.step({"ids": [5]})
        assert cleave.Checkpoint(tmp_path).read("w") == expected


@pytest.mark.parametrize("passes", [{"until_epoch": 2}, {"epochs": 2}])
@pytest.mark.parametrize("kind", [cleave.dataset, list])
@pytest.mark.parametrize("breaks_at", [3, 8, 11, 20, 21, 29])
def test_a_script_of_several_stages_ends_as_if_undisturbed(tmp_path, passes, kind, breaks_at):
    def day(steps):
        data = cleave.dataset({"ids": np.r_[100 + steps, np.full(steps - 1, 5)]}, batch_size=1)
        return list(data) if kind is list else data

    def script(folder, breaks_at=None):
        def on_event(event):
            if event.step == breaks_at:
                raise OSError

        with cleave.Trainer(sliding(), checkpoint_dir=folder / "run") as trainer:
            for steps in (4, 6, 5):
                trainer.write("w", [0])
                trainer.train(day(steps), **passes, on_event=on_event, report_seconds=0)
                trainer.save(folder / str(steps))
                trainer.write("learning_rate", trainer.read("learning_rate") / 2)
        return [values(cleave.Checkpoint(folder / name)) for name in ("4", "6", "5", "run")]

    with pytest.raises(OSError):
        script(tmp_path, breaks_at)
    assert script(tmp_path) == [(-8, -6), (-6, -11), (-2.5, -13), (-2.5, -13)]
    if "until_epoch" in passes:
        assert script(tmp_path) == [(-8, -6), (-6, -11), (-2.5, -13), (-2.5, -13)]


def test_a_loop_that_starts_at_the_saved_epoch_loses_none(tmp_path):
    def run(breaks_at=None):
        with cleave.Trainer(sliding(), checkpoint_dir=tmp_path) as trainer:
            for epoch in range(trainer.epoch, 5):
                if epoch == breaks_at:
                    raise OSError
                trainer.train(ten_steps())
            return trainer.steps

    with pytest.raises(OSError):
        run(breaks_at=2)
    assert run() == 50


def test_epochs_count_anew_after_a_run_that_closed(tmp_path):
    def run(breaks_at=None):
        with cleave.Trainer(sliding(), checkpoint_dir=tmp_path) as trainer:
            for number in range(3):
                if number == breaks_at:
                    raise OSError
                trainer.train(ten_steps())
            return trainer.steps

    assert run() == 30
    with pytest.raises(OSError):
        run(breaks_at=2)
    assert [run(), run()] == [60, 90]


@pytest.mark.parametrize("pservers", [1, 2])
def test_an_edited_rate_takes_effect_and_a_written_one_survives(tmp_path, pservers):
    def step_size(rate, then_write=None):
        with cleave.Trainer(sliding(rate), pservers=pservers, checkpoint_dir=tmp_path) as trainer:
            before = np.array(values(trainer))
            trainer.step({"ids": [5]})
            if then_write:
                trainer.write("learning_rate", then_write)
            return (before - values(trainer)).tolist()

    assert step_size(1) == [1, 1]
    assert step_size(0.5, then_write=4) == [0.5, 0.5]
    assert step_size(0.5) == [4, 4]
    assert step_size(2) == [2, 2]


@pytest.mark.parametrize(("rate", "expected"), [(1.0, -4), (0.5, -0.5)])
def test_the_same_holds_for_a_store(tmp_path, rate, expected):
    def store(rate):
        kv = cleave.KVStore("local")
        kv.init("w", np.zeros(1, "float32"))
        kv.set_optimizer(optim.SGD(rate))
        return kv

    with store(1.0) as kv:
        kv.set_rate("w", 4)
        kv.save(tmp_path)
    with store(rate) as kv:
        kv.load(tmp_path)
        assert kv.pushpull("w", np.ones(1, "float32")) == expected
