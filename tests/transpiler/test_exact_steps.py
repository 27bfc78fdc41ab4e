"""Mistakes of parameter servers that give a wrong result, and no error. A whole plan runs here."""

import numpy as np
import pytest

import cleave
from cleave import init, nn, optim
from support.exactness import assert_equals_local, assert_identical

OPTIMIZERS = {
    "sgd": lambda: optim.SGD(0.5),
    "momentum": lambda: optim.Momentum(0.1),
    "adagrad": lambda: optim.Adagrad(0.2, initial_accumulator_value=0.1),
    "adam": lambda: optim.Adam(0.02, eps=1e-3),
}


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-7)


def test_origin_5_every_async_push_reaches_its_rows():
    with cleave.Program() as program:
        table = cleave.table("emb", 8, num_rows=1000, init=0)
        optim.SGD(1).minimize(nn.sum(nn.lookup(table, cleave.input("ids", [None], "int64"))))
    with cleave.Trainer(program, mode="async", replicas=2, pservers=2) as trainer:
        trainer.train([{"ids": np.tile(np.arange(10), 2)}] * 50)
        assert trainer.read("emb", ids=range(11)).tolist() == [[-100] * 8] * 10 + [[0] * 8]


@pytest.mark.parametrize("trainers", [1, 2, 3])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_wrong_1_a_split_weight_equals_local_with_the_same_bits_on_any_pservers(
    optimizer, trainers
):
    with cleave.Program(seed=1) as program:
        x, y = cleave.input("x", [None, 4001]), cleave.input("y", [None, 7])
        out = x @ cleave.parameter("w", [4001, 7]) + cleave.parameter("b", [1])
        OPTIMIZERS[optimizer]().minimize(nn.mean(nn.squared_error(nn.tanh(out), y)))
    random = np.random.default_rng(0)
    x = random.normal(0, 0.005, (20, 5, 4001))
    x[:, :, ::800] *= 100
    feeds = [{"x": batch, "y": random.normal(0.5, 1, (5, 7))} for batch in x]
    for steps in (1, 20):
        states = [
            assert_equals_local(program, feeds[:steps], replicas=trainers, pservers=pservers)
            for pservers in (1, 2, 3)
        ]
        assert_identical(states[0], states[1])
        assert_identical(states[0], states[2])


@pytest.mark.parametrize("form", ["dense", "table"])
def test_wrong_3_a_mean_is_over_all_samples_however_they_are_divided(form):
    with cleave.Program() as program:
        x, ids = cleave.input("x", [None, None]), cleave.input("ids", [None, None], "int64")
        if form == "dense":
            terms = x * cleave.parameter("w", [], init=0)
        else:
            terms = nn.sum(nn.lookup(cleave.table("w", 1, init=0), ids), axis=2) * x
        optim.SGD(0.1).minimize(nn.mean(terms))
    # Replicas get equal numbers of lists, so the lists are what is uneven.
    feed = {"x": cleave.Ragged([1, 1, 1, 5], [0, 3, 4]), "ids": cleave.Ragged([9] * 4, [0, 3, 4])}
    with cleave.Trainer(program, replicas=2, pservers=2) as trainer:
        trainer.step(feed)
        assert_close(trainer.read("w", ids=[9] if form == "table" else None), -0.2)


def test_wrong_3_with_uneven_batches():
    with cleave.Program() as program:
        optim.SGD(0.1).minimize(nn.mean(cleave.input("x", [None]) * cleave.parameter("w", [])))
    with cleave.Trainer(program, replicas=2, pservers=2) as trainer:
        trainer.step({"x": [1, 1, 7]})
        assert_close(trainer.read("w"), -0.3)


SHAPES = {"split": [3, 8192], "vector": [5], "scalar": []}


def with_gradient_one(optimizer, shapes=SHAPES):
    with cleave.Program() as program:
        terms = [nn.sum(cleave.parameter(name, shape, init=0)) for name, shape in shapes.items()]
        optimizer.minimize(nn.mean(cleave.input("x", [None]) + sum(terms[1:], terms[0])))
    return program


def halved_every_five_steps():
    return optim.SGD(0.1, schedule=optim.exponential(0.5, 5, staircase=True))


@pytest.mark.parametrize(("trainers", "pservers"), [(1, 1), (2, 2), (3, 3)])
def test_wrong_4_a_schedule_advances_once_a_step(trainers, pservers):
    program = with_gradient_one(halved_every_five_steps())
    with cleave.Trainer(program, replicas=trainers, pservers=pservers) as trainer:
        trainer.train([{"x": np.zeros(4)}] * 10)
        for name in SHAPES:
            assert_close(trainer.read(name), -0.75)


def test_wrong_5_an_async_schedule_advances_once_a_push_on_every_pserver():
    program = with_gradient_one(halved_every_five_steps())
    with cleave.Trainer(program, mode="async", replicas=2, pservers=2) as trainer:
        trainer.train([{"x": np.zeros(4)}] * 5)
        assert trainer.read("@STEP") == 10
        for name in SHAPES:
            assert_close(trainer.read(name), -0.75)


def test_wrong_6_each_slice_corrects_adam_by_its_own_step():
    shapes = SHAPES | {"other_split": [8192, 2], "matrix": [2, 2]}
    program = with_gradient_one(optim.Adam(0.1, eps=1e-3), shapes)
    feeds = [{"x": np.zeros(4)}] * 3
    with cleave.Trainer(program, replicas=2, pservers=2) as trainer:
        for step, feed in enumerate(feeds, 1):
            trainer.step(feed)
            for name in shapes:
                # Only the right powers of the betas turn both averages of a constant 1 into 1.
                assert_close(trainer.read(name), -0.1 * step / (1 + 1e-3))
                assert trainer.read(f"{name}.step") == step
    assert_equals_local(program, feeds, replicas=2, pservers=2)


def test_wrong_7_the_global_norm_is_of_the_merged_gradient():
    with cleave.Program() as program:
        a, b = cleave.parameter("a", []), cleave.parameter("b", [])
        loss = nn.sum(cleave.input("x", [None]) * a + cleave.input("y", [None]) * b)
        optim.SGD(1, clip_norm=1).minimize(loss)
    plan = cleave.transpile(program, trainers=2, pservers=2)
    assert "a" in plan.pserver_program(0) and "b" in plan.pserver_program(1)
    with cleave.Trainer(program, replicas=2, pservers=2) as trainer:
        trainer.step({"x": [6, 0], "y": [0, 8]})
        assert_close([trainer.read("a"), trainer.read("b")], [-0.6, -0.8])


@pytest.mark.parametrize("reduce", [nn.mean, nn.sum])
@pytest.mark.parametrize("decay", ["option", "penalty"])
def test_wrong_8_decay_applies_once_and_slices_keep_their_settings(decay, reduce):
    with cleave.Program() as program:
        a = cleave.parameter("a", [2, 8192], init=1)
        b = cleave.parameter("b", [2, 8192], init=1, rate_multiplier=2)
        loss = reduce(cleave.input("x", [None]) * nn.sum(a + b))
        if decay == "penalty":
            loss = loss + 0.05 * nn.sum(nn.square(a) + nn.square(b))
        optim.SGD(0.1, weight_decay=0.1 * (decay == "option")).minimize(loss)
    with cleave.Trainer(program, replicas=3, pservers=2) as trainer:
        trainer.step({"x": np.zeros(4)})
        assert_close(trainer.read("a"), 0.99)
        assert_close(trainer.read("b"), 0.98)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_wrong_9_frozen_and_unused_values_keep_their_bits(mode, tmp_path):
    with cleave.Program() as program:
        table = cleave.table("emb", 4, trainable=False)
        rows = nn.lookup(table, cleave.input("ids", [None], "int64"))
        cleave.parameter("unused", [3], init=7)
        hidden = nn.tanh(nn.linear(rows, 4096, trainable=False, name="fixed"))
        optim.Adam(0.1, weight_decay=0.1).minimize(nn.mean(nn.linear(hidden, 1, name="out")))
    blocks = cleave.transpile(program, 2, 2, mode).trainer_program(0).blocks
    sent = {name for block in blocks for op in block.ops for name in op.attrs.get("names", [])}
    assert {name.partition("@")[0] for name in sent} == {"", "out.weight", "out.bias"}

    random, ids = np.random.default_rng(0), np.arange(6)
    weight, rows = (random.normal(size=size).astype(np.float32) for size in [(4, 4096), (6, 4)])
    with cleave.Trainer(program, mode=mode, replicas=2, pservers=2) as trainer:
        trainer.write("fixed.weight", weight)
        trainer.write("emb", rows, ids=ids)
        trainer.train([{"ids": np.arange(8)}] * 10)
        trainer.save(tmp_path / "saved")
        assert trainer.read("out.bias") < -0.5
        assert trainer.row_count("emb") == 6
        for place in (trainer, cleave.Checkpoint(tmp_path / "saved")):
            assert place.read("fixed.weight").tobytes() == weight.tobytes()
            assert place.read("emb", ids=ids).tobytes() == rows.tobytes()
            assert place.read("unused").tolist() == [7, 7, 7]


def test_wrong_10_initial_values_depend_on_neither_placement_nor_order():
    with cleave.Program(seed=7) as program:
        w = cleave.parameter("w", [1000, 64], init=init.xavier_uniform())
        rows = nn.lookup(cleave.table("emb", 64), cleave.input("ids", [None], "int64"))
        optim.SGD(0).minimize(nn.mean(rows) + nn.mean(w))
    states = []
    for pservers in (1, 2, 3):
        shuffled = np.random.default_rng(pservers).permutation(100).reshape(10, 10)
        with cleave.Trainer(program, replicas=2, pservers=pservers) as trainer:
            trainer.train([{"ids": ids} for ids in shuffled])
            assert trainer.row_count("emb") == 100
            states.append({"w": trainer.read("w"), "emb": trainer.read("emb", ids=range(100))})
    assert_identical(states[0], states[1])
    assert_identical(states[0], states[2])
    for values in states[2].values():
        assert len(np.unique(values, axis=0)) == len(values)
    assert abs(states[2]["w"]).max() == pytest.approx(np.sqrt(6 / 1064), rel=0.01)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_rate_written_in_mid_run_reaches_every_pserver(mode):
    optimizer = optim.SGD(0.1)
    program = with_gradient_one(optimizer)
    pushes = 2 if mode == "async" else 1
    with cleave.Trainer(program, mode=mode, replicas=2, pservers=3) as trainer:
        trainer.train([{"x": np.zeros(4)}] * 3)
        trainer.write(optimizer.rate_name, 0.01)
        with pytest.raises(cleave.Error, match="a rate must be 0 or more, got -1"):
            trainer.write(optimizer.rate_name, -1)
        trainer.train([{"x": np.zeros(4)}] * 2)
        for name in SHAPES:
            assert_close(trainer.read(name), -0.32 * pushes)


def weighted(loss_of):
    with cleave.Program() as program:
        y = cleave.input("x", [None]) * cleave.parameter("w", [])
        optim.SGD(1).minimize(loss_of(y, cleave.input("weight", [None])))
    return program


CANCELLING = {"x": [3, 1, 4], "weight": [1, -1, 2]}


def test_weights_that_could_cancel_on_one_trainer_are_refused_in_a_mean():
    program = weighted(lambda y, weight: nn.mean(y, weight=weight))
    with pytest.raises(cleave.Error, match=r"'weight' holds -1.*cannot be negative"):
        cleave.Executor().run(program, CANCELLING, fetch=[])
    with cleave.Trainer(program, replicas=2, pservers=2) as trainer:
        with pytest.raises(cleave.Error, match="cannot be negative"):
            trainer.step(CANCELLING)
        assert trainer.read("w") == 0


def test_a_quotient_of_sums_takes_any_weights():
    program = weighted(lambda y, weight: nn.sum(y * weight) / nn.sum(weight))
    assert assert_equals_local(program, [CANCELLING], replicas=2, pservers=2)["w"] == -5


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("kind", ["trained", "frozen", "sliced", "input"])
def test_evaluate_has_a_value_that_only_the_last_ops_of_the_loss_read(kind, mode):
    with cleave.Program() as program:
        factor = {
            "trained": lambda: cleave.parameter("factor", [], init=3),
            "frozen": lambda: cleave.parameter("factor", [], init=3, trainable=False),
            "sliced": lambda: cleave.parameter("factor", [2, 8192], init=3),
            "input": lambda: cleave.input("factor", []),
        }[kind]()
        mean = nn.mean(cleave.input("x", [None]) * cleave.parameter("w", [], init=1))
        optim.SGD(0.1).minimize(nn.mean(mean * factor, name="loss"))
    extra = {"factor": 3} if kind == "input" else {}
    with cleave.Trainer(program, mode, replicas=2, pservers=2) as trainer:
        assert trainer.evaluate([{"x": [1, 2, 3]} | extra, {"x": [10]} | extra]) == {"loss": 12}
        if kind == "input":
            with pytest.raises(cleave.Error, match=r"input 'factor'.*the feed lacks it"):
                trainer.evaluate([{"x": [1]}])


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_parameter_can_be_a_loss_as_it_is(mode):
    with cleave.Program() as program:
        optim.SGD(0.25).minimize(cleave.parameter("w", [], init=1))
    with cleave.Trainer(program, mode, pservers=2) as trainer:
        trainer.train([{}] * 2)
        assert trainer.evaluate([{}]) == {"w": 0.5}


def with_ids_from_the_whole_batch(**options):
    with cleave.Program(**options) as program:
        most_common = nn.argmax(nn.sum(cleave.input("x", [None, 2]), axis=0, keepdims=True))
        rows = nn.lookup(cleave.table("emb", 1, init=0), most_common)
        optim.SGD(1).minimize(nn.sum(rows, name="loss"))
    return program


def test_ids_from_the_whole_batch_mix_its_samples():
    feed, program = {"x": [[1, 0], [1, 0], [0, 5]]}, with_ids_from_the_whole_batch()
    with pytest.raises(cleave.Error, match=r"= lookup\(emb, .*mixes the samples"):
        cleave.transpile(program, trainers=2)
    with cleave.Trainer(program, "async") as trainer:
        trainer.train([feed])
        assert trainer.read("emb", ids=[0, 1]).tolist() == [[0], [-1]]
        assert trainer.evaluate([feed]) == {"loss": -1}
    with cleave.Trainer(
        with_ids_from_the_whole_batch(batch_scope="trainer"), replicas=2
    ) as trainer:
        trainer.train([feed])
        assert_close(trainer.read("emb", ids=[0, 1]), [[-2 / 3], [-1 / 3]])
