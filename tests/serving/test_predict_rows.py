"""Raw rows score within a program as they do through `cleave predict`."""

import copy
import datetime
import decimal
import shutil
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cleave
from support.serving import output_of, predicted, train, write_lines


@pytest.fixture(scope="module")
def score(run):
    predictor = cleave.Predictor(run, "prediction")
    return lambda *given: predictor.predict_rows(*given)["prediction"].ravel()


def without(row, *names):
    return {name: cell for name, cell in row.items() if name not in names}


def test_the_run_uses_every_kind_of_column(run):
    schema = cleave.Schema.from_json((run / "schema.json").read_text())
    assert {"user", "when.hour", "shop.city"} <= set(schema.categorical)
    assert {"price", "shop.stars"} <= set(schema.numeric)
    assert (schema.lists, schema.weighted_lists) == (("seen", "tags"), ("tags",))


def test_dicts_score_as_a_file_does(score, rows, expected):
    assert_array_equal(score(rows), expected)
    assert_array_equal(score(types.MappingProxyType(row) for row in rows), expected)
    assert_allclose([score([row])[0] for row in rows], expected, rtol=1e-5)
    assert score([]).shape == (0,)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.Table.from_pylist])
def test_a_frame_scores_as_a_file_does(score, rows, expected, frame):
    pairs = [row | {"tags": [f"{k}:{v}" for k, v in row["tags"].items()]} for row in rows]
    assert_array_equal(score(frame(pairs)), expected)


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        ("price", np.float32(3.1)),
        ("price", decimal.Decimal("3.10")),
        ("price", "3.1"),
        ("user", "ü7".encode()),
        ("user", np.str_(" ü7")),
        ("new", np.True_),
        ("when", datetime.datetime(2024, 5, 3, 14, 30)),
        ("when", np.datetime64("2024-05-03T14:30")),
        ("seen", np.array(["i1", "i2"])),
        ("seen", ("i1", "i2")),
        ("tags", [("t1", np.float32(0.1))]),
        ("shop", types.MappingProxyType({"city": "Oslo", "stars": np.int64(4)})),
    ],
)
def test_a_value_means_the_same_in_any_type(score, rows, column, cell):
    row = rows[0] | {"price": 3.1, "user": "ü7", "new": True, "when": "2024-05-03 14:30:00"}
    row |= {"seen": ["i1", "i2"], "tags": {"t1": 0.1}, "shop": {"city": "Oslo", "stars": 4}}
    assert score([row | {column: cell}]) == score([row])
    assert score([row | {column: None}]) != score([row])


def test_a_cell_that_is_left_out_is_missing(score, run, rows):
    gaps = [without(rows[0], "price"), without(rows[1], "user", "seen", "shop"), {}, rows[3]]
    assert_array_equal(score(gaps), np.float32(predicted(run, gaps)))
    for missing in (None, float("nan"), pd.NA):
        assert score([rows[0] | {"price": missing}]) == score(gaps[:1])


def test_names_match_as_in_files_and_other_columns_do_no_harm(score, rows):
    row = without(rows[0], "click", "user", "shop") | {"User": rows[0]["user"], "trace": {"id": 1}}
    row |= {f"shop.{name}": cell for name, cell in rows[0]["shop"].items()}
    assert score([row]) == score(rows[:1])


def test_shared_cells_fill_the_rows_that_lack_them(score, rows):
    user = without(rows[0], "item", "price")
    items = [{"item": row["item"], "price": row["price"]} for row in rows]
    assert_array_equal(score(items, user), score([user | item for item in items]))
    plain = user | {"tags": "t1:0.5"}
    assert_array_equal(score(pd.DataFrame(items), plain), score(items, plain))
    items[1]["user"], items[2]["user"] = "ü1", None
    assert_array_equal(score(items, user), score([user | item for item in items]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"price": "cheap"}, "row 40, column price: expected a number, got 'cheap'"),
        ({"user": ["a", "b"]}, "row 40, column user: expected one value"),
        ({"user": ["a"]}, "row 40, column user: expected one value, got a list$"),
        ({"price": "1,5"}, "row 40, column price: expected a number, got '1,5'; write it without"),
        ({"user": {"a": 1}}, "row 40, column user: expected one value"),
        ({"when": "soon"}, "row 40, column when: 'soon' is not a date"),
        ({"user": "\ud800"}, "row 40, column user: .*surrogates"),
        ({"tags": {(1, 2): 3}}, "row 40, column tags: keys must be"),
    ],
)
def test_an_error_names_the_row_and_the_column(score, rows, change, message):
    bad = copy.deepcopy(rows)
    bad[39] |= change
    with pytest.raises(cleave.Error, match=message):
        score(bad)


def test_an_error_in_a_frame_names_them_too(score, rows):
    frame = pd.DataFrame(rows[:3]).assign(price=["1", "cheap", "2"], tags="t1")
    with pytest.raises(cleave.Error, match=r"row 2, column 4 \(price\): expected a number"):
        score(frame)


def test_a_misspelt_column_is_refused(score, rows):
    with pytest.raises(cleave.Error, match=r"row 1 has the unknown column 'usr'.* column 'user'"):
        score([without(rows[0], "user") | {"usr": "ü1"}])


def test_rows_of_another_form_are_refused(score, rows):
    for given, message in [(rows[0], "one row"), ("rows", "got str"), ([[1]], "row 1: .* list")]:
        with pytest.raises(cleave.Error, match=message):
            score(given)


def test_a_bare_checkpoint_needs_a_schema(run, rows, expected):
    with pytest.raises(cleave.Error, match="raw rows need a schema"):
        cleave.Predictor(run / "checkpoint", "prediction").predict_rows(rows)
    schema = cleave.Schema.from_json((run / "schema.json").read_text())
    predictor = cleave.Predictor(run / "checkpoint", "prediction", schema=schema)
    assert_array_equal(predictor.predict_rows(rows)["prediction"].ravel(), expected)


def test_a_run_also_predicts_a_dataset(run, logs):
    data = cleave.Schema.from_json((run / "schema.json").read_text()).dataset(logs)
    assert cleave.Predictor(run, "prediction").predict(data)["prediction"].shape == (640, 1)


@pytest.mark.parametrize("name", ["logistic", "two_tower"])
def test_a_run_of_an_earlier_release_scores_as_it_did(name):
    folder = Path(__file__).parents[1] / "models/earlier_runs"
    frame = pd.read_csv(folder / "events.csv", dtype=str, keep_default_na=False)
    predictor = cleave.Predictor(folder / name, "prediction")
    for given in (frame, frame.to_dict("records")):
        scores = predictor.predict_rows(given)["prediction"].ravel()
        assert_allclose(scores, np.loadtxt(folder / f"{name}.txt"), rtol=1e-5)


def test_rows_score_as_lines_of_criteo_do(tmp_path):
    cleave.write_click_logs(path := tmp_path / "clicks.tsv", rows=200)
    run = train(tmp_path / "run", path)
    names = ["label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]
    rows = pd.read_csv(path, sep="\t", names=names, dtype=dict.fromkeys(names[14:], str))
    scores = cleave.Predictor(run, "prediction").predict_rows(rows.to_dict("records"))
    printed = output_of("predict", run, "--data", path).split()
    assert_array_equal(scores["prediction"].ravel(), np.float32(printed))


def test_a_run_of_events_opens_but_takes_no_rows(tmp_path):
    path = tmp_path / "events.csv"
    path.write_text("u,i,t\n" + "".join(f"{t % 20},{t * 7 % 23},{t}\n" for t in range(160)))
    roles = ("--user", "u", "--item", "i", "--time", "t")
    predictor = cleave.Predictor(
        train(tmp_path / "run", path, "--model", "sasrec", *roles), "query"
    )
    with pytest.raises(cleave.Error, match="takes no single rows"):
        predictor.predict_rows([{"u": 1}])


def test_threads_share_a_predictor(score, rows, expected):
    with ThreadPoolExecutor(4) as pool:
        for scores in pool.map(score, [rows] * 40):
            assert_array_equal(scores, expected)


def test_refresh_moves_to_the_newest_save(run, logs, rows, tmp_path):
    own = shutil.copytree(run, tmp_path / "run")
    predictor = cleave.Predictor(own, "prediction")
    assert predictor.refresh() == 20
    train(own, logs, "--label", "click", "--epochs", 2)
    assert (predictor.step, predictor.refresh(), predictor.step) == (20, 40, 40)
    scores = predictor.predict_rows(rows)["prediction"].ravel()
    assert_array_equal(scores, np.float32(predicted(own, rows)))


def test_refresh_refuses_another_job_in_the_same_folder(run, rows, expected, tmp_path):
    own = shutil.copytree(run, tmp_path / "run")
    predictor = cleave.Predictor(own, "prediction")
    shutil.rmtree(own)
    train(own, write_lines(tmp_path / "other.jsonl", rows * 3), "--label", "click")
    with pytest.raises(cleave.Error, match="now holds another job"):
        predictor.refresh()
    assert_array_equal(predictor.predict_rows(rows)["prediction"].ravel(), expected)


def test_a_run_with_a_decimal_comma_takes_its_own_cells(tmp_path):
    lines = [f"{n % 2};{n % 7},5;{n % 2 * 5 + n % 3},{n % 10}\n" for n in range(200)]
    (tmp_path / "a.csv").write_text("click;size;price\n" + "".join(lines))
    run = train(tmp_path / "run", tmp_path / "a.csv", "--label", "click", "--categorical", "size")
    expected = np.float32(predicted(run, [{"size": 2.5, "price": 3.5}]))
    predictor = cleave.Predictor(run, "prediction")
    for size, price in (("2,5", "3,5"), ("2.5", "3.5"), (2.5, 3.5)):
        scores = predictor.predict_rows([{"size": size}], {"price": price})["prediction"]
        assert_array_equal(scores.ravel(), expected)
