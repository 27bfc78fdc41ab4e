"""Serving a checkpoint with no trainer."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cleave
from cleave import nn, optim

FEED = {"ids": np.array([[1, 2], [0, 3], [3, 999]])}  # 0 is the padding, and 999 has no row


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    with cleave.Program(seed=2) as program:
        ids = cleave.input("ids", [None, 2], "int64")
        table = cleave.table("emb", dim=3, padding_id=0, init=cleave.init.normal())
        rows = nn.dropout(nn.flatten(nn.lookup(table, ids), name="rows"), 0.5)
        out = nn.relu(nn.linear(rows, 4, name="fc"), name="out")
        optim.Adam(0.1).minimize(nn.mean(out - cleave.input("label", [None, 1]), name="loss"))
    folder = tmp_path_factory.mktemp("saved")
    with cleave.Trainer(program, pservers=3) as trainer:
        trainer.train([{"ids": np.array([[1, 2], [3, 0]]), "label": np.ones((2, 1))}] * 3)
        trainer.save(folder)
    return folder


def test_predictions_are_those_of_the_saved_weights(saved):
    checkpoint = cleave.Checkpoint(saved)
    known = np.isin(FEED["ids"], checkpoint.ids("emb"))[..., None]
    rows = (checkpoint.read("emb", FEED["ids"]) * known).reshape(3, 6)
    expected = np.maximum(rows @ checkpoint.read("fc.weight") + checkpoint.read("fc.bias"), 0)
    predictor = cleave.Predictor(saved, ["out", "rows", "out"])
    result = predictor.predict(FEED)
    assert predictor.step == 3 and expected.any()
    np.testing.assert_array_equal(result["rows"], rows)
    np.testing.assert_allclose(result["out"], expected, atol=1e-6)
    assert predictor.predict({"ids": FEED["ids"][:0]})["out"].shape == (0, 4)


def test_threads_get_their_own_answers(saved):
    predictor = cleave.Predictor(saved, "out")
    random = np.random.default_rng(0)
    feeds = [{"ids": random.integers(5, size=(size, 2))} for size in range(1000, 1200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(predictor.predict, feeds))
    for feed, result in zip(feeds, results, strict=True):
        np.testing.assert_array_equal(result["out"], predictor.predict(feed)["out"])


@pytest.mark.parametrize(
    ("fetch", "message"),
    [([], "at least one"), ("typo", "typo"), ("emb", "forward pass"), ("fc@GRAD", "forward pass")],
)
def test_only_values_of_the_forward_pass_can_be_fetched(saved, fetch, message):
    with pytest.raises(cleave.Error, match=message):
        cleave.Predictor(saved, fetch)


def test_a_bad_feed_leaves_the_predictor_as_it_was(saved):
    predictor = cleave.Predictor(saved, "loss")
    whole = FEED | {"label": np.ones((3, 1))}
    before = predictor.predict(whole)["loss"]
    with pytest.raises(cleave.Error, match=r"'label'.*lacks it"):
        predictor.predict(FEED)
    assert predictor.predict(whole)["loss"] == before


def test_a_damaged_file_is_refused(saved, tmp_path):
    copy = shutil.copytree(saved, tmp_path / "copy")
    for shard in copy.glob("*/shard-*"):
        data = shard.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        shard.write_bytes(data[:start] + bytes(byte ^ 1 for byte in data[start:]))
    with pytest.raises(cleave.Error, match="shard-"):
        cleave.Predictor(copy, "out")


def test_loading_beside_a_job_that_keeps_replacing_its_save(tmp_path):
    with cleave.Program() as program:
        w = cleave.parameter("w", [1], init=0.0)
        optim.SGD(1.0).minimize(nn.mean(nn.identity(w, name="out")))

    def step_and_save(trainer):
        for _ in range(150):
            trainer.step({})
            trainer.save(tmp_path)

    with cleave.Trainer(program) as trainer, ThreadPoolExecutor(1) as pool:
        trainer.save(tmp_path)
        saving, steps = pool.submit(step_and_save, trainer), set()
        while not saving.done():
            predictor = cleave.Predictor(tmp_path, "out")
            assert predictor.predict({})["out"] == -predictor.step
            steps.add(predictor.step)
        saving.result()
    assert len(steps) > 1
