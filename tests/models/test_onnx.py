"""onnxruntime gives, from an exported model, what Cleave gives."""

import subprocess
import sys

import nn_cases
import numpy as np
import onnx
import onnxruntime
import pyarrow.parquet as pq
import pytest
from model_cases import CASES, IDS, draw_batch, spread_rows

import cleave
from cleave import models, nn, optim

SEEN_AND_UNSEEN = [*IDS, *range(-5, 5), -(2**63), 2**63 - 1]


def serve(path, feed):
    """Runs a model on those of the feed's arrays that it asks for."""
    arrays = {}
    for name, value in feed.items():
        if isinstance(value, cleave.Ragged):
            arrays |= {f"{name}.values": value.values, f"{name}.offsets": value.offsets}
        else:
            arrays[name] = np.asarray(value)
    onnx.checker.check_model(path)
    assert onnx.load(path).SerializeToString() == path.read_bytes()
    session = onnxruntime.InferenceSession(path)
    results = session.run(None, {x.name: arrays[x.name] for x in session.get_inputs()})
    return {x.name: result for x, result in zip(session.get_outputs(), results, strict=True)}


def train_and_predict(case, folder):
    """Saves a checkpoint, and returns a feed with unseen ids and Cleave's prediction for it."""
    model, features, options = CASES[case]
    program = models.build(model, features, **options)
    rng = np.random.default_rng(2)
    feed = draw_batch(features, rng, 50, SEEN_AND_UNSEEN)
    with cleave.Trainer(program, pservers=2) as trainer:
        spread_rows(trainer, program, rng)
        trainer.train([draw_batch(features, rng, 16) for _ in range(5)])
        trainer.save(folder)
        return feed, trainer.predict(feed, fetch=["prediction"])["prediction"]


def save(program, folder):
    with cleave.Trainer(program) as trainer:
        trainer.save(folder)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_a_model_predicts_the_same_on_seen_and_unseen_ids(case, tmp_path):
    feed, expected = train_and_predict(case, tmp_path / "saved")

    files = cleave.export_onnx(tmp_path / "saved", tmp_path / "model.onnx")

    assert files == [tmp_path / "model.onnx"]
    assert np.std(expected) > 0.01
    np.testing.assert_allclose(serve(files[0], feed)["prediction"], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("case", "room", "outside"),
    [("deepfm of lists", 0, ["emb", "first"]), ("deepfm", 1000, ["emb"]), ("din", 0, ["emb"])],
)
def test_tables_that_do_not_fit_are_written_beside_the_model(case, room, outside, tmp_path):
    feed, expected = train_and_predict(case, tmp_path / "saved")

    model, finder, *tables = cleave.export_onnx(
        tmp_path / "saved", tmp_path / "m.onnx", max_table_bytes=room
    )

    assert [path.name for path in tables] == [f"m.{table}.parquet" for table in outside]
    for name, ids in serve(finder, feed).items():
        table, number, _ = name.split(".")
        stored = pq.read_table(tmp_path / f"m.{table}.parquet").to_pydict()
        rows = np.array([*stored["row"], np.zeros_like(stored["row"][0])], np.float32)
        places = {key: place for place, key in enumerate(stored["id"])}
        feed[f"{table}.{number}.rows"] = rows[np.vectorize(places.get)(ids, -1)]
    np.testing.assert_allclose(serve(model, feed)["prediction"], expected, rtol=0, atol=1e-5)


@pytest.fixture(scope="module")
def all_functions(tmp_path_factory):
    program, names = nn_cases.program_of_all_cases()
    return cleave.Checkpoint(save(program, tmp_path_factory.mktemp("functions"))), names


@pytest.mark.parametrize("case", nn_cases.CASES)
def test_a_function_gives_what_numpy_gives(case, all_functions, tmp_path):
    checkpoint, names = all_functions
    feed = nn_cases.draw(11)

    [path] = cleave.export_onnx(checkpoint, tmp_path / "model.onnx", names[case])

    nn_cases.assert_matches_numpy(case, serve(path, feed)[names[case]], feed)


@pytest.mark.parametrize("written", [[], [1, 3]])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"padding_id": 2},
        {"num_rows": 4},
        {"num_rows": 4, "padding_id": -1},
        {"trainable": False, "init": 0.5, "padding_id": 0},
    ],
)
def test_each_kind_of_table_reads_as_in_prediction(options, written, tmp_path):
    with cleave.Program() as program:
        lists = cleave.input("lists", [None, None], "int64")
        rows = nn.lookup(cleave.table("t", 2, **options), lists, name="rows")
        optim.SGD(1).minimize(nn.sum(rows) * cleave.parameter("w", [1]))
    feed = {"lists": cleave.Ragged.from_lists([[0, 1], [], [2, 3, options.get("padding_id", 0)]])}
    with cleave.Trainer(program) as trainer:
        if written:
            trainer.write("t", [[1, 2], [3, 4]], ids=written)
        trainer.save(tmp_path / "saved")
        expected = trainer.predict(feed, fetch=["rows"])["rows"]

    [path] = cleave.export_onnx(tmp_path / "saved", tmp_path / "model.onnx", [rows])

    served = serve(path, feed)
    np.testing.assert_array_equal(served["rows.values"], expected.values)
    np.testing.assert_array_equal(served["rows.offsets"], expected.offsets)
    if "num_rows" in options:
        for outside in (4, -2):
            with pytest.raises(Exception, match="out of data bounds"):
                serve(path, {"lists": cleave.Ragged.from_lists([[outside]])})


@pytest.fixture(scope="module")
def large_table(tmp_path_factory):
    """A checkpoint with 130 MB of rows, and their ids and values."""
    rng = np.random.default_rng(4)
    ids = rng.integers(-(2**63), 2**63, 500_000)
    values = rng.random((len(ids), 64), np.float32)
    with cleave.Program() as program:
        table = cleave.table("t", 64)
        rows = nn.lookup(table, cleave.input("ids", [None], "int64"), name="rows")
        optim.SGD(1).minimize(nn.sum(rows))
    folder = tmp_path_factory.mktemp("large")
    with cleave.Trainer(program, pservers=2) as trainer:
        trainer.write("t", values, ids=ids)
        trainer.save(folder)
    return folder, ids, values


def test_a_table_of_many_reads_is_whole_in_the_model_and_beside_it(large_table, tmp_path):
    saved, ids, values = large_table

    [path] = cleave.export_onnx(saved, tmp_path / "in.onnx", "rows")
    *_, beside = cleave.export_onnx(saved, tmp_path / "out.onnx", "rows", max_table_bytes=0)

    assert np.array_equal(serve(path, {"ids": ids})["rows"], values)
    stored, order = pq.read_table(beside), np.argsort(ids)
    assert np.array_equal(stored["id"].to_numpy(), ids[order])
    assert np.array_equal(stored["row"].combine_chunks().values.to_numpy(), values[order].ravel())


def test_an_export_never_holds_a_whole_table(large_table, tmp_path):
    script = """
import pathlib, sys, cleave
cleave.export_onnx(*sys.argv[1:])
print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""
    path = tmp_path / "m.onnx"

    peak = subprocess.check_output([sys.executable, "-c", script, large_table[0], path, "rows"])

    assert int(peak) * 1024 < path.stat().st_size


def test_two_values_of_one_name_are_refused(tmp_path):
    with cleave.Program() as program:
        lists = cleave.input("x", [None, None])
        total = nn.sum(nn.sum(lists) + cleave.input("x.values", [None]), name="total")
        optim.SGD(1).minimize(total * cleave.parameter("w", []))

    with pytest.raises(cleave.Error, match=r"not valid as ONNX.*'x\.values'"):
        cleave.export_onnx(save(program, tmp_path / "saved"), tmp_path / "m.onnx", "total")


def test_the_model_asks_only_for_what_it_needs_and_carries_metadata(tmp_path):
    saved = save(models.two_tower(CASES["two_tower"][1]), tmp_path / "saved")

    [path] = cleave.export_onnx(saved, tmp_path / "item.onnx", "item", metadata={"day": "3"})

    session = onnxruntime.InferenceSession(path)
    assert [(x.name, x.shape) for x in session.get_inputs()] == [("ids", ["batch", 3])]
    assert session.get_modelmeta().custom_metadata_map == {"day": "3"}


@pytest.mark.parametrize(
    ("fetch", "target", "complaint"),
    [
        ("auc", "model.onnx", "ONNX has nothing like auc"),
        ("out.bias@GRAD", "model.onnx", "not a result of the forward block"),
        ("nothing", "model.onnx", "nothing"),
        ([], "model.onnx", "at least one variable"),
        ("frozen", "model.onnx", "the frozen table 't' draws a random row"),
        ("prediction", "absent/model.onnx", "cannot write .*No such file"),
    ],
)
def test_what_cannot_be_exported_is_explained_and_leaves_no_file(
    fetch, target, complaint, tmp_path
):
    with models.mlp(CASES["deepfm"][1]) as program:
        nn.lookup(cleave.table("t", 2, trainable=False), program["ids"], name="frozen")
    saved = save(program, tmp_path / "saved")

    with pytest.raises(cleave.Error, match=complaint):
        cleave.export_onnx(saved, tmp_path / target, fetch)

    assert list(tmp_path.iterdir()) == [saved]
