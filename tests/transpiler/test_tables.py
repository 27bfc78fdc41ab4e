"""Distributed tables, with a whole plan run in this process."""

import numpy as np
import pytest

import cleave
from cleave import init, nn, optim
from support.exactness import assert_equals_local
from support.jobs import ThreadJob

INT64 = np.iinfo(np.int64)
modes = pytest.mark.parametrize("mode", ["sync", "async"])


def summed_rows(optimizer, dim=2, **options):
    """Each id of a batch has the gradient 1, and so has `bias` for each sample."""
    with cleave.Program() as program:
        ids = cleave.input("ids", [None], "int64")
        rows = nn.lookup(cleave.table("emb", dim, **options), ids, name="rows")
        optimizer.minimize(nn.sum(nn.sum(rows, axis=1) + cleave.parameter("bias", [1])))
    return program


def test_table_1_the_uses_of_a_table_add_up_and_tables_stay_apart():
    with cleave.Program() as program:
        one, many = (
            cleave.input("one", [None], "int64"),
            cleave.input("many", [None, None], "int64"),
        )
        wide, narrow = cleave.table("wide", 4, init=0), cleave.table("narrow", 3, init=0)
        loss = nn.sum(nn.lookup(wide, one) + 2 * nn.lookup(wide, many, pool="sum"))
        optim.Adagrad(0.1, initial_accumulator_value=0.1).minimize(
            loss + 5 * nn.sum(nn.lookup(narrow, one))
        )
    feed = {"one": [5, 6], "many": cleave.Ragged([7, 5], [0, 1, 2])}
    state = assert_equals_local(program, [feed], replicas=2, pservers=2)
    # The rows of the ids 0, 5, 6 and 7.
    np.testing.assert_allclose(state["wide.sum"][:, 0], [0.1, 9.1, 1.1, 4.1], rtol=1e-6)
    np.testing.assert_allclose(state["narrow.sum"][:, 0], [0.1, 25.1, 25.1], rtol=1e-6)


@pytest.mark.parametrize(("mode", "trainers"), [("sync", 2), ("async", 1)])
def test_table_2_repeated_ids_are_merged_before_the_optimizer(mode, trainers):
    program = summed_rows(optim.Adagrad(0.1), init=0)
    with cleave.Trainer(program, mode=mode, replicas=trainers, pservers=2) as trainer:
        trainer.step({"ids": [7, 7, 7]})
        assert trainer.read("emb.sum", ids=[7]).tolist() == [[9, 9]]
        np.testing.assert_allclose(trainer.read("emb", ids=[7]), -0.1, rtol=1e-6)
        trainer.write("emb", [[2, 2], [9, 9]], ids=[2, 9])
        expected = [[9, 9], [2, 2], [9, 9]]
        assert trainer.read("emb", ids=[9, 2, 9]).tolist() == expected
        assert trainer.predict({"ids": [9, 2, 9]}, fetch=["rows"])["rows"].tolist() == expected


@modes
@pytest.mark.parametrize("padding_id", [0, None])
def test_table_3_padding_reads_as_zeros_and_has_no_row(padding_id, mode):
    program = summed_rows(optim.Adam(0.1, weight_decay=0.1), init=1, padding_id=padding_id)
    with cleave.Trainer(program, mode=mode, replicas=2, pservers=2) as trainer:
        first = trainer.step({"ids": [0, 3, 0]}, fetch=["rows"])["rows"]
        after_one = trainer.read("emb", ids=[3])
        trainer.step({"ids": [0, 0, 0]})
        zero = trainer.read("emb", ids=[0])
        assert trainer.read("emb", ids=[3]).tolist() == after_one.tolist() != [[1, 1]]
        if padding_id is None:
            assert trainer.row_count("emb") == 2
            assert (zero > 0.5).all() and (zero < 0.85).all()
        else:
            assert trainer.row_count("emb") == 1
            assert first.tolist() == [[0, 0], [1, 1], [0, 0]]
            assert zero.tolist() == [[0, 0]]


def test_table_4_every_int64_is_an_id_and_survives_a_checkpoint(tmp_path):
    ids = np.array([-1, -2, 0, 2**32 + 5, 5, INT64.min, INT64.max])
    program = summed_rows(optim.SGD(1), dim=1, init=0)
    with cleave.Trainer(program, replicas=2, pservers=3) as trainer:
        trainer.step({"ids": np.repeat(ids, np.arange(1, 8))})
        trainer.save(tmp_path / "saved")
    with cleave.Trainer(program, pservers=3) as trainer:
        trainer.load(tmp_path / "saved")
        assert trainer.row_count("emb") == 7
        assert trainer.read("emb", ids=ids).ravel().tolist() == [-1, -2, -3, -4, -5, -6, -7]


@pytest.mark.parametrize("trainers", [1, 2])
@pytest.mark.parametrize("bad", [100, -1])
def test_table_5_an_id_out_of_bounds_refuses_the_whole_step(bad, trainers):
    program = summed_rows(optim.SGD(1), num_rows=100, init=0)
    with cleave.Trainer(program, replicas=trainers, pservers=2) as trainer:
        with pytest.raises(cleave.Error) as refusal:
            trainer.step({"ids": [1, 2, 3, bad]})
        assert all(part in str(refusal.value) for part in ("'emb'", f"id {bad}", "100"))
        assert (trainer.row_count("emb"), trainer.read("bias"), trainer.steps) == (0, 0, 0)
        trainer.step({"ids": [1, 99]})
        assert trainer.read("emb", ids=[1, 2, 99])[:, 0].tolist() == [-1, 0, -1]


@modes
def test_table_6_pservers_may_own_nothing(mode, tmp_path):
    program = summed_rows(optim.SGD(1), num_rows=2, init=0)
    with cleave.Trainer(program, mode=mode, replicas=2, pservers=4) as trainer:
        trainer.train([{"ids": [0, 1, 1]}] * 3)
        trainer.save(tmp_path / "saved")
    saved = cleave.Checkpoint(tmp_path / "saved")
    assert saved.read("emb", ids=[0, 1]).tolist() == [[-3, -3], [-6, -6]]
    assert saved.read("bias") == -9


def every_kind_of_lookup():
    with cleave.Program() as program:
        table = cleave.table("emb", 16, num_rows=10**9, init=init.normal(), padding_id=0)
        one, grid = cleave.input("one", [None], "int64"), cleave.input("grid", [None, 2], "int64")
        lists = cleave.input("lists", [None, None], "int64")
        rows = nn.lookup(table, one)
        terms = [
            nn.sum(nn.lookup(table, grid), axis=1),
            nn.lookup(table, lists, pool="sum", weights=nn.ones_like(lists)),
            nn.lookup(table, lists, pool="mean"),
            nn.sum(nn.lookup(table, nn.pad(lists, 3)[0]), axis=1),
            nn.lookup(table, nn.hash(one, 10**9)),
            nn.lookup(table, nn.argmax(rows)),
        ]
        optim.Adam(0.1).minimize(nn.mean(nn.square(sum(terms, rows))))
    return program


def test_table_7_no_trainer_holds_the_table():
    trainer = cleave.transpile(every_kind_of_lookup(), 2, 2).trainer_program(0)
    assert not [var for var in trainer.vars if var.kind != "sparse" and 10**9 in var.shape]


def test_table_7_traffic_follows_the_ids_and_not_the_table():
    random = np.random.default_rng(0)

    def feed():
        ids = random.integers(1, 10**9, 32)
        lists = cleave.Ragged(ids[12:], [0, 2, 2, 13, 20])
        return {"one": ids[:4], "grid": ids[4:12].reshape(4, 2), "lists": lists}

    feeds = [feed() for _ in range(5)]

    def train(cluster):
        with cleave.Trainer(every_kind_of_lookup(), cluster=cluster) as trainer:
            trainer.train(feeds)
            return trainer.stats()

    for stats in ThreadJob().run(train):
        assert 2 * 32 * 16 * 4 < (stats.bytes_sent + stats.bytes_received) / 5 < 64 * 1024


@modes
def test_a_row_expires_by_the_jobs_steps_on_a_pserver_that_gets_no_ids(mode):
    program = summed_rows(optim.SGD(1), init=0, expire_after=2)
    with cleave.Trainer(program, mode=mode, pservers=3) as trainer:
        trainer.train([{"ids": np.arange(20)}, {"ids": [0]}, {"ids": [0]}])
        assert trainer.row_count("emb") == 20
        trainer.step({"ids": [0]})
        assert trainer.row_count("emb") == 1
        assert trainer.read("emb", ids=[0, 1])[:, 0].tolist() == [-4, 0]


@modes
def test_a_row_is_admitted_by_steps_and_not_by_repeats(mode):
    program = summed_rows(optim.SGD(1), init=0, admit_after=2)
    with cleave.Trainer(program, mode=mode, replicas=1 + (mode == "sync"), pservers=3) as trainer:
        trainer.train([{"ids": [1, 2, 1, 2]}, {"ids": [1, 3]}])
        assert trainer.row_count("emb") == 1
        assert trainer.read("emb", ids=[1, 2, 3])[:, 0].tolist() == [-1, 0, 0]
