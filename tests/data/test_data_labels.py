"""Several labels, each with its own task, weights and missing values."""

import json

import numpy as np
import pandas as pd
import pytest

import cleave
from cleave import models

LINES = """user,buy,price,click,stars,kind,w
a,no,1.5,0,,cat,
b,,2.5,1,4.5,dog,
a,yes,3.5,1,1.5,,2
c,no,4.5,NA,3,eel,4
"""
LABELS = ["click", "buy", "stars", "kind"]


def written(folder, text=LINES, name="a.csv"):
    (folder / name).write_text(text)
    return folder / name


def columns_of(feed):
    return {name: value[:, 0].tolist() for name, value in feed.items() if name != "ids"}


@pytest.mark.parametrize("form", ["csv", "parquet", "jsonl"])
def test_each_label_has_its_task_and_may_be_missing(tmp_path, form):
    path = written(tmp_path)
    frame = pd.read_csv(path)
    if form == "parquet":
        frame.to_parquet(path := tmp_path / "a.parquet")
    if form == "jsonl":
        lines = [json.dumps(row.dropna().to_dict()) for _, row in frame.iterrows()]
        path = written(tmp_path, "\n".join(lines), "a.jsonl")
    inferred = cleave.Schema.infer(path, label=LABELS, ignore=["w", "price"])
    schema = cleave.Schema.from_json(inferred.to_json())

    (feed,) = schema.dataset(path)

    assert schema.labels == tuple(LABELS)
    tasks = [schema.with_label(name).task for name in LABELS]
    assert tasks == ["binary", "binary", "regression", "multiclass"]
    assert schema.with_label("stars").label_mean == 3
    assert columns_of(feed) == {
        "label.click": [0, 1, 1, 0],
        "label.click.known": [1, 1, 1, 0],
        "label.buy": [0, 0, 1, 0],
        "label.buy.known": [1, 0, 1, 1],
        "label.stars": [0, 4.5, 1.5, 3],
        "label.stars.known": [0, 1, 1, 1],
        "label.kind": [0, 1, 0, 2],
        "label.kind.known": [1, 1, 0, 1],
    }
    assert (feed["ids"].shape, feed["label.kind"].dtype) == ((4, 1), np.int64)


def test_options_name_the_label_that_they_are_for(tmp_path):
    path = written(tmp_path, LINES.replace("0,,cat,", "0,,cat,3"))
    schema = cleave.Schema.infer(
        path,
        label=["click", "buy"],
        task={"click": "regression"},
        classes={"buy": ["yes", "no"]},
        weight={"buy": "w"},
        ignore=["stars", "kind", "price"],
    )

    (feed,) = schema.dataset(path)

    assert columns_of(feed)["label.buy"] == [1, 0, 0, 1]
    assert columns_of(feed)["weight.buy"] == [3, 0, 2, 4]
    assert models.Features.of(schema).labels == [
        models.Label("click", "regression", mean=2 / 3, deviation=schema.label_deviation),
        models.Label("buy", classes=2, weighted=True, weight_mean=3),
    ]
    assert "weight of buy (1): w" in str(schema)


def test_a_known_label_needs_its_weight(tmp_path):
    path = written(tmp_path)
    schema = cleave.Schema.infer(path, label=["click", "buy"], weight={"buy": "w"})
    with pytest.raises(cleave.Error, match=r"line 2, column 7 \(w\): the weight is missing"):
        list(schema.dataset(path))


def test_one_weight_is_for_all_labels_and_one_label_keeps_it():
    data = {"x": [1.5, 2], "a": [0, 1], "b": [1, 0], "w": [2, 3]}
    schema = cleave.Schema.infer(data, label=["a", "b"], weight="w")

    (feed,), (alone,) = schema.dataset(data), schema.with_label("b").dataset(data)

    assert columns_of(feed)["weight.a"] == columns_of(feed)["weight.b"] == [2, 3]
    assert columns_of(alone) == {"dense": [-1, 1], "label": [1, 0], "weight": [2, 3]}


def test_one_label_may_write_its_negatives_as_0_and_another_as_minus_1():
    data = {"x": [1.5, 2], "a": [0, 1], "b": [1, -1]}
    (feed,) = cleave.Schema.infer(data, label=["a", "b"]).dataset(data)
    assert (columns_of(feed)["label.a"], columns_of(feed)["label.b"]) == ([0, 1], [1, 0])


def test_a_file_with_no_header_may_lack_all_labels(tmp_path):
    path = written(tmp_path, "0,a,1,1.5\n1,b,0,2.5\n")
    schema = cleave.Schema.infer(path, label=[3, 1])
    (expected,) = schema.dataset(path, labelled=False)
    (feed,) = schema.dataset(written(tmp_path, "a,1.5\nb,2.5\n", "b.csv"), labelled=False)
    np.testing.assert_equal(feed, expected)


def test_a_grown_schema_keeps_its_labels():
    data = {"x": [1.5, 2], "a": [0, 1], "b": [1.5, None]}
    schema = cleave.Schema.infer(data, label=["b", "a"])
    grown = schema.grown(data | {"y": [0.5, 7]})
    assert (grown.labels, grown.numeric, grown.task) == (("b", "a"), ("x", "y"), "regression")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"task": {"price": "binary"}}, "task names 'price', which is not a label"),
        ({"weight": {"price": "w"}}, "weight names 'price', which is not a label"),
        ({"task": {"buy": "ranking"}}, "task must be binary, multiclass or regression"),
        ({"weight": {"buy": "click"}}, "'click' is given two roles"),
        ({"label": ["click", "sale"]}, "has no column 'sale'"),
    ],
)
def test_a_wrong_option_is_explained(tmp_path, options, complaint):
    with pytest.raises(cleave.Error, match=complaint):
        cleave.Schema.infer(written(tmp_path), **{"label": ["click", "buy"]} | options)
