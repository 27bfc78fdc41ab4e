"""Finite gradients whose update would overflow. Nothing of that step may be applied, anywhere."""

import numpy as np
import pytest

import cleave
from cleave import nn, optim
from support.exactness import assert_identical
from support.jobs import ThreadJob
from support.saving import saves_in

IDS = np.arange(8)
OPTIMIZERS = {
    "weight": lambda: optim.SGD(10.0),
    "slot": lambda: optim.Adagrad(0.1),
    "row's slot": lambda: optim.RowWiseAdagrad(0.1),
    "second slot": lambda: optim.Adam(0.1),
    "clipped": lambda: optim.Momentum(10.0, clip_norm=1e30),
}


def model(optimizer):
    """A huge x gives `w` alone a huge gradient, and a huge z that sample's row alone."""
    with cleave.Program() as program:
        table = cleave.table("emb", dim=2, init=0.5, admit_after=2)
        rows = nn.lookup(table, cleave.input("ids", [None], "int64"))
        w, v = (cleave.parameter(name, [1], init=1.0) for name in "wv")
        x, z = (cleave.input(name, [None, 1]) for name in "xz")
        optimizer.minimize(nn.sum(x * w + z * rows + v))
    return program


def feed(huge=""):
    batch = {"ids": IDS} | {name: np.full((8, 1), 0.01, "float32") for name in "xz"}
    if huge:
        batch[huge][3] = 1e25
    return batch


def state(program, read):
    kept = [var for var in program.vars if var.role in ("parameter", "state")]
    return {var.name: read(var.name, IDS if var.kind == "table" else None) for var in kept}


def expected(program, steps):
    with cleave.Trainer(program) as trainer:
        trainer.train([feed()] * steps)
        return state(program, trainer.read)


@pytest.mark.parametrize("huge", "xz")
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("pservers", [0, 1, 3])
def test_the_step_raises_and_changes_nothing(kind, huge, pservers, device):
    program = model(OPTIMIZERS[kind]())
    if pservers:
        runner = cleave.Trainer(program, pservers=pservers, device=device)
        step, read = runner.step, runner.read
    else:
        runner = cleave.Executor(device=device)
        step, read = (
            (lambda batch: runner.run(program, batch)),
            (lambda *a: runner.read(program, *a)),
        )
    with runner:
        step(feed())
        step(feed())
        before = state(program, read)
        name = "w" if huge == "x" else "emb"
        with pytest.raises(cleave.NotFinite, match=f"step 3: the update overflows '{name}'") as bad:
            step(feed(huge))
        assert bad.value.batch[huge].max() > 1e24
        assert_identical(state(program, read), before)
        step(feed())
        for name, value in expected(program, 3).items():
            np.testing.assert_allclose(state(program, read)[name], value, 1e-5, err_msg=name)


@pytest.mark.parametrize("options", [{}, {"mode": "async"}, {"mode": "async", "overlap": True}])
def test_train_skips_such_a_batch_or_stops_before_it(options):
    program, feeds = model(optim.Adagrad(0.1)), [feed(), feed(), feed("z"), feed(), feed()]
    with cleave.Trainer(program, pservers=2, **options) as trainer:
        with pytest.raises(cleave.NotFinite, match=r"batch 3 of the pass.* overflows 'emb'"):
            trainer.train(feeds)
        assert_identical(state(program, trainer.read), expected(program, 2))
    with cleave.Trainer(program, pservers=2, skip_non_finite=True, **options) as trainer:
        assert trainer.train(feeds).samples == 32
        assert trainer.stats().skipped_batches == 1
        assert_identical(state(program, trainer.read), expected(program, 4))


def test_all_sync_trainers_hear_of_one_trainers_overflow():
    program = model(optim.Adagrad(0.1))

    def work(cluster):
        with cleave.Trainer(program, cluster=cluster) as trainer:
            trainer.step(feed())
            before = state(program, trainer.read)
            with pytest.raises(cleave.NotFinite, match="overflows 'w'"):
                trainer.step(feed("x" * cluster.rank))
            assert_identical(state(program, trainer.read), before)
            trainer.step(feed())
            return trainer.steps

    assert ThreadJob(pservers=3).run(work) == [2, 2]


def test_a_huge_gradient_whose_update_fits_is_applied():
    with cleave.Trainer(model(optim.SGD(0.5e-25)), pservers=3) as trainer:
        trainer.step(feed("x"))
        assert trainer.read("w") == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("cause", ["rate", "decay"])
def test_ordinary_gradients_can_overflow_too(cause):
    optimizer = optim.SGD(1e30) if cause == "rate" else optim.SGD(1.0, weight_decay=11.0)
    with cleave.Trainer(model(optimizer), pservers=3) as trainer:
        with pytest.raises(cleave.NotFinite, match="overflows"):
            trainer.train([feed()] * 30)
        assert trainer.steps == (0 if cause == "rate" else 18)
        assert abs(trainer.read("w")) < 2.0**64


def test_an_overflow_that_nothing_foretells_fails_the_job_and_is_not_saved(tmp_path):
    """With no eps and no memory of squares, a zero gradient divides by almost nothing."""
    program = model(optim.Adam(100.0, betas=(0.9, 0), eps=0))
    calm = feed() | {"x": np.zeros((8, 1))}
    with (
        pytest.raises(cleave.Error, match="step 2 failed: the update overflows 'w'"),
        cleave.Trainer(program, checkpoint_dir=tmp_path, checkpoint_every=1) as trainer,
    ):
        trainer.train([feed(), calm])
    assert cleave.Checkpoint(tmp_path).step == 1


def test_a_store_refuses_such_a_push():
    with cleave.KVStore("local") as kv:
        kv.init("w", np.ones(3, "float32"))
        kv.set_optimizer(optim.Adagrad(0.5))
        with pytest.raises(cleave.NotFinite, match="overflows 'w'"):
            kv.push_async("w", np.array([1, 1e25, 1], "float32")).wait()
        assert kv.pull("w").tolist() == [1, 1, 1]
        assert kv.pushpull("w", np.ones(3, "float32")).tolist() == [0.5] * 3


def test_a_model_that_has_diverged_replaces_no_good_save(tmp_path):
    with cleave.Program() as program:
        x = cleave.input("x", [None, 1])
        w = cleave.parameter("w", [1], init=0.0)
        optim.SGD(1.0).minimize(nn.sum(nn.exp(x * w) - 1000.0 * cleave.input("y", [None, 1]) * w))
    calm, wild = ({"x": [[1.0]], "y": [[y]]} for y in (0.0, 1.0))
    with (
        pytest.raises(cleave.NotFinite),
        cleave.Trainer(program, checkpoint_dir=tmp_path, checkpoint_every=1) as trainer,
    ):
        trainer.train([calm, wild, calm])
    assert [cleave.Checkpoint(save).step for save in saves_in(tmp_path)] == [1]


def test_nor_does_one_whose_loss_is_still_finite(tmp_path):
    with cleave.Program() as program:
        w = cleave.parameter("w", [1], init=1.0)
        optim.SGD(0.1).minimize(nn.sum(nn.square(cleave.input("x", [None, 1]) * w)))
    with (
        pytest.raises(cleave.NotFinite),
        cleave.Trainer(program, checkpoint_dir=tmp_path) as trainer,
    ):
        trainer.train([{"x": [[1.0]]}])
        trainer.write("learning_rate", 10)
        trainer.train([{"x": [[1.0]]}] * 99)
    assert cleave.Checkpoint(tmp_path).read("w") == pytest.approx(0.8)


def test_a_loss_that_was_never_finite_does_not_stop_saves(tmp_path):
    with cleave.Program() as program:
        x = cleave.input("x", [None, 1])
        optim.SGD(1.0).minimize(nn.sum(nn.log(x) + cleave.parameter("w", [1], init=0.0)))
    with cleave.Trainer(program, checkpoint_dir=tmp_path) as trainer:
        trainer.train([{"x": [[0.0]]}] * 6)
    assert cleave.Checkpoint(tmp_path).read("w") == -6
