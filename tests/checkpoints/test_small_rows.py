"""Tables in 16 bits, and tables with max_rows."""

import itertools

import numpy as np
import pytest

import cleave
from cleave import nn, optim
from support.jobs import ThreadJob
from support.saving import counting_model, uses_in

SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11}


def nearest(values, dtype):
    if dtype == "float16":
        return values.astype(np.float16).astype(np.float32)
    fraction, exponent = np.frexp(values.astype(np.float64))
    return np.ldexp(np.rint(fraction * 2**8), exponent - 8).astype(np.float32)


def drifting_model(dtype, dim, rate, optimizer=optim.SGD, seed=0):
    """Each step adds `rate` to the rows that it is given, which start at 1."""
    with cleave.Program(seed=seed) as program:
        rows = nn.lookup(
            cleave.table("t", dim, init=1.0, dtype=dtype), cleave.input("id", [None], "int64")
        )
        optimizer(rate).minimize(nn.sum(rows * -1.0))
    return program


@pytest.mark.parametrize("dtype", SIGNIFICANT_BITS)
def test_written_and_initial_rows_are_the_nearest_that_can_be_stored(tmp_path, dtype):
    def model(dtype):
        with cleave.Program() as program:
            table = cleave.table("t", 7, dtype=dtype)
            rows = nn.lookup(table, cleave.input("id", [None], "int64"))
            optim.SGD(0.0).minimize(nn.sum(rows))
        return program

    random = np.random.default_rng(0)
    values = (random.normal(size=(3000, 7)) * 10 ** random.uniform(-9, 4, (3000, 7))).astype(
        np.float32
    )
    values[0] = [0, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 2**-25, 3 * 2**-25, -65504]  # ties
    ids = np.arange(4000)
    with (
        cleave.Trainer(model("float32")) as wide,
        cleave.Trainer(model(dtype), pservers=2) as narrow,
    ):
        for trainer in (wide, narrow):
            trainer.write("t", values, ids=ids[:3000])
        expected = nearest(wide.read("t", ids), dtype)
        np.testing.assert_array_equal(narrow.read("t", ids), expected)
        narrow.step({"id": ids[:3500]})  # which makes rows, and rounds none that are exact
        np.testing.assert_array_equal(narrow.read("t", ids), expected)
        narrow.save(tmp_path / "narrow")
        wide.save(tmp_path / "wide")
        narrow.load(tmp_path / "wide")
        np.testing.assert_array_equal(narrow.read("t", ids), expected)
    np.testing.assert_array_equal(cleave.Checkpoint(tmp_path / "narrow").read("t", ids), expected)


@pytest.mark.parametrize("dim", [1, 5, 64])
@pytest.mark.parametrize("dtype", SIGNIFICANT_BITS)
def test_updates_far_below_the_last_bit_add_up_without_bias(dtype, dim):
    gap = 2.0 ** (1 - SIGNIFICANT_BITS[dtype])
    ids, steps, chance = np.arange(20_000 // dim), 100, 1 / 16
    with cleave.Trainer(drifting_model(dtype, dim, gap * chance)) as trainer:
        trainer.train([{"id": ids}] * steps)
        moves = (trainer.read("t", ids) - 1) / gap
    np.testing.assert_array_equal(moves, np.rint(moves))
    assert moves.mean() == pytest.approx(steps * chance, abs=0.08)  # four standard errors
    assert moves.var() == pytest.approx(steps * chance * (1 - chance), rel=0.05)
    if dim > 1:
        assert abs(np.corrcoef(moves[:, :-1].ravel(), moves[:, 1:].ravel())[0, 1]) < 0.03


@pytest.mark.parametrize("dtype", SIGNIFICANT_BITS)
def test_rounding_depends_on_the_seed_and_not_on_placement_or_restarts(tmp_path, dtype):
    ids = np.arange(3000)

    def rows_after(runs, folder, seed=0):
        program = drifting_model(dtype, 16, 1e-3, optim.Adagrad, seed)
        for steps, options in runs:
            with cleave.Trainer(program, checkpoint_dir=tmp_path / folder, **options) as trainer:
                for _ in range(steps):
                    trainer.step({"id": ids})
                rows = trainer.read("t", ids), trainer.read("t.sum", ids)
        return np.stack(rows)

    whole = rows_after([(6, {"threads": 1})], "whole")
    parts = [(2, {"threads": 3}), (1, {"pservers": 3}), (3, {"replicas": 2})]
    np.testing.assert_array_equal(rows_after(parts, "parts"), whole)
    assert (whole[1] == 6).all()
    assert (rows_after([(6, {})], "other", seed=1) != whole).any()
    executor, program = cleave.Executor(), drifting_model(dtype, 16, 1e-3, optim.Adagrad)
    for _ in range(6):
        executor.run(program, {"id": ids})
    np.testing.assert_array_equal(executor.read(program, "t", ids), whole[0])


def test_what_float16_cannot_hold_is_neither_written_nor_loaded(tmp_path):
    rows = np.array([[1, 2]] * 9 + [[1, 1e5]])
    with cleave.Trainer(drifting_model("float32", 2, 1.0), pservers=3) as trainer:
        trainer.write("t", rows, ids=range(10))
        trainer.save(tmp_path)
    with cleave.Trainer(drifting_model("float16", 2, 1.0), pservers=2) as trainer:
        with pytest.raises(cleave.Error, match=r"'t' is stored as float16.* beyond 65504"):
            trainer.write("t", rows, ids=range(10))
        with pytest.raises(cleave.Error, match=r"'t' is stored as float16.* beyond 65504"):
            trainer.warm_start(tmp_path)
        assert trainer.row_count("t") == 0


@pytest.mark.parametrize(
    ("init", "rate", "gradient", "steps"),
    [(0, 7e4, 1, 0), (0, 1, 7e4, 0), (0, 32, 32, 63), (-65504, 32, 32, 0)],
)
def test_a_step_beyond_float16_changes_nothing_and_training_goes_on(init, rate, gradient, steps):
    with cleave.Program() as program:
        table = cleave.table("t", 1, init=init, dtype="float16")
        rows = nn.lookup(table, cleave.input("id", [None], "int64"))
        optim.SGD(rate).minimize(nn.sum(rows * cleave.input("gradient", [None, 1])))
    feed = {"id": range(20), "gradient": [[gradient]] + [[2**-10]] * 19}
    with cleave.Trainer(program, pservers=3) as trainer:
        for _ in range(steps):
            trainer.step(feed)
        with pytest.raises(cleave.NotFinite, match="overflows 't', whose float16 ends at 65504"):
            trainer.step(feed)
        expected = init - steps * rate * np.array(feed["gradient"])
        np.testing.assert_array_equal(trainer.read("t", range(20)), expected)
        trainer.step(feed | {"gradient": np.zeros((20, 1))})
        assert trainer.steps == steps + 1


def test_a_store_outlives_a_push_beyond_float16():
    with cleave.KVStore() as store:
        store.init_table("t", 1, optim.SGD(1.0), init=0.0, dtype="float16")
        with pytest.raises(cleave.NotFinite, match="float16"):
            store.push_async("t", np.full((1, 1), 1e5, np.float32), row_ids=[1]).wait()
        store.push("t", np.full((1, 1), 2, np.float32), row_ids=[1])
        assert store.pull_rows("t", [1]) == -2


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"dtype": "int8"}, "dtype must be one of float32, bfloat16, float16, not 'int8'"),
        ({"max_rows": 0}, r"max_rows must be from 1 to 2\^60 rows, not 0"),
    ],
)
def test_wrong_options_are_named(options, complaint):
    with cleave.Program(), pytest.raises(cleave.Error, match=complaint):
        cleave.table("t", 4, **options)


def mixed(id):
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        id = (id ^ id >> shift) * factor % 2**64
    return id ^ id >> 31


def expected_uses(steps, max_rows):
    """The rows of counting_model after each step, by the documented rule."""
    shards = 2 ** max((max_rows // 1024).bit_length() - 1, 0)
    held = [{} for _ in range(shards)]  # each row's uses and last step
    for now, ids in enumerate(steps):
        for shard, rows in enumerate(held):
            quota = max_rows // shards + (shard < max_rows % shards)
            own = sorted((id for id in ids if mixed(id) * shards >> 64 == shard), key=mixed)
            new = [id for id in own if id not in rows]
            rows |= {id: (rows[id][0] + 1, now) for id in own if id in rows}
            if (excess := len(rows) + len(new) - quota) > 0:
                ranked = sorted((uses / (now - last + 1), id) for id, (uses, last) in rows.items())
                for worth, id in ranked[: excess + quota // 32]:
                    if worth < 1:
                        del rows[id]
            rows |= dict.fromkeys(new[: quota - len(rows)], (1, now))
        yield {id: uses for rows in held for id, (uses, _) in rows.items()}


@pytest.mark.parametrize(("max_rows", "draws"), [(1, 3), (40, 60), (4100, 900)])
def test_max_rows_follows_its_rule_on_any_pservers_and_across_restarts(tmp_path, max_rows, draws):
    random, most = np.random.default_rng(0), 30 * max_rows
    steps = [np.unique((most * random.random(draws) ** 3).astype(int)).tolist() for _ in range(32)]
    history = zip(steps, expected_uses(steps, max_rows), strict=True)
    for options in (
        {"threads": 3},
        {"pservers": 5},
        {"pservers": 2, "replicas": 3},
        {"pservers": 3},
    ):
        with cleave.Trainer(
            counting_model(max_rows=max_rows), checkpoint_dir=tmp_path, **options
        ) as trainer:
            for ids, uses in itertools.islice(history, 8):
                trainer.step({"sample": ids})
                assert trainer.row_count("uses") == len(uses) <= max_rows
            assert uses_in(trainer, most).tolist() == [uses.get(id, 0) for id in range(most)]
    assert 0.95 * max_rows <= len(uses) < len(set().union(*steps))


def test_frequent_rows_outlast_a_flood_of_new_ids_and_go_once_they_are_old():
    with cleave.Trainer(counting_model(max_rows=100)) as trainer:

        def flood(first, steps):
            trainer.train(
                {"sample": ids} for ids in np.arange(first, first + 20 * steps).reshape(-1, 20)
            )

        trainer.train([{"sample": [0]}] * 10)
        flood(1000, 25)
        assert uses_in(trainer, 1) == 10
        flood(10_000, 100)
        assert uses_in(trainer, 1) == 0


def test_a_larger_table_loads_as_the_same_rows_on_any_pservers(tmp_path):
    with cleave.Trainer(counting_model(), pservers=3) as trainer:
        trainer.step({"sample": np.arange(30_000)})
        trainer.save(tmp_path / "all")
    kept = []
    for pservers in (1, 2, 7):
        with cleave.Trainer(counting_model(max_rows=5000), pservers=pservers) as trainer:
            trainer.load(tmp_path / "all")
            trainer.write("uses", np.full((50, 1), 5), ids=range(50))
            kept.append(uses_in(trainer, 30_000))
            trainer.save(tmp_path / "few")
        with cleave.Trainer(counting_model(), pservers=3) as trainer:
            trainer.load(tmp_path / "few")
            np.testing.assert_array_equal(uses_in(trainer, 30_000), kept[0])
    assert np.count_nonzero(kept[0]) == 5000


def test_a_table_that_never_counted_uses_keeps_its_most_trained_rows(tmp_path):
    often = np.arange(0, 20_000, 20)
    with cleave.Trainer(counting_model()) as trainer:
        trainer.train([{"sample": np.arange(20_000)}, {"sample": often}])
        trainer.save(tmp_path)
    with cleave.Trainer(counting_model(max_rows=3000), pservers=2) as trainer:
        trainer.warm_start(tmp_path)
        assert trainer.row_count("uses") == 3000
        assert (uses_in(trainer, 20_000)[often] == 2).all()


def test_a_write_stores_all_its_rows_or_is_refused():
    with cleave.Trainer(counting_model(max_rows=100)) as trainer:
        trainer.train([{"sample": np.arange(100)}] * 5 + [{"sample": np.arange(90)}])
        trainer.write("uses", np.full((10, 1), 0.5), ids=range(100, 110))
        expected = [6] * 90 + [0] * 10 + [0.5] * 10
        assert uses_in(trainer, 110).tolist() == expected
        with pytest.raises(
            cleave.Error, match="cannot write 101 rows to 'uses': with max_rows 100"
        ):
            trainer.write("uses", np.ones((101, 1)), ids=range(101))
        assert uses_in(trainer, 110).tolist() == expected


def test_a_store_has_both_options():
    def work(cluster):
        with cleave.KVStore("dist_sync", cluster=cluster) as store:
            store.init_table("t", 2, optim.SGD(1.0), init=0.0, dtype="bfloat16", max_rows=3)
            store.write_rows("t", np.full((1, 2), 1 + 2**-10, np.float32), [0])
            for id in range(1, 6):
                store.push("t", np.full((2, 2), -1, np.float32), row_ids=[0, id])
            return store.pull_rows("t", range(6))[:, 0].tolist()

    assert ThreadJob(pservers=3).run(work) == [[11, 0, 0, 0, 2, 2]] * 2
