"""What columns are taken for, and how they reach a program."""

import numpy as np
import pandas as pd
import pytest

import cleave
from support.feeds import inferred, joined

RANDOM = np.random.default_rng(0)
LOG = pd.DataFrame(
    {
        "request": [f"r{i}" for i in range(200)],
        "clicked": RANDOM.integers(2, size=200),
        "age": RANDOM.integers(18, 70, size=200),
        "spent": RANDOM.normal(50, 9, size=200),
        "city": RANDOM.choice(["Oslo", "New York"], 200),
        "item_id": RANDOM.integers(30, size=200),
        "history": [" ".join(map(str, RANDOM.integers(30, size=i % 4))) for i in range(200)],
        "tags": RANDOM.choice(["a|b", "b", ""], 200),
    }
)


@pytest.fixture
def log(save):
    return save("log.csv", LOG.to_csv(index=False))


def test_roles_are_inferred_and_described(log):
    assert str(cleave.Schema.infer(log)).splitlines() == [
        "label: clicked (binary, 1 against 0)",
        "categorical (2): city, item_id",
        "ignored, no value repeats (1): request",
        "list (2): history, tags",
        "numeric, standardised (2): age, spent",
    ]


def test_roles_can_be_given(log):
    schema = cleave.Schema.infer(
        log, label="Spent", weight=3, categorical="clicked", numeric="item id", ignore=["tags"]
    )
    assert (schema.label, schema.task, schema.weight) == ("spent", "regression", "age")
    assert (schema.categorical, schema.numeric) == (("clicked", "city"), ("item_id",))
    assert joined(schema.dataset(log))["weight"] == LOG[["age"]].to_numpy().tolist()


@pytest.mark.parametrize(
    ("name", "cell", "role"),
    [
        ("os_version", "10.{}.13", "categorical"),
        ("user_id", "171456480{}", "categorical"),
        ("campaign", "500{}", "categorical"),
        ("hour", "1{}", "numeric"),
        ("dwell_time", "4541{}", "numeric"),
    ],
)
def test_what_is_no_moment_is_used(save, name, cell, role):
    rows = "".join(f"{i % 2},{cell.format(i % 3)}\n" for i in range(6))
    assert getattr(cleave.Schema.infer(save("a.csv", f"label,{name}\n{rows}")), role) == (name,)


def test_a_hash_in_a_numbered_slot_is_no_moment(save):
    path = save("a.txt", f"label:1 7:{10**18 + 1}\nlabel:0 7:{10**18 + 2}\n")
    assert cleave.Schema.infer(path).categorical == ("7",)


def test_a_schema_keeps_the_size_of_a_numeric_label_and_feeds_it_as_it_is(log):
    schema = cleave.Schema.from_json(cleave.Schema.infer(log, label="spent").to_json())
    expected = (LOG.spent.mean(), LOG.spent.std(ddof=0))
    assert (schema.label_mean, schema.label_deviation) == pytest.approx(expected)
    np.testing.assert_allclose(joined(schema.dataset(log))["label"], LOG[["spent"]], rtol=1e-6)
    unscaled = cleave.Schema.infer(log, label="spent", scaling="none")
    assert (unscaled.label_mean, unscaled.label_deviation) == (0, 1)


def test_only_counts_of_many_sizes_are_logged():
    random = np.random.default_rng(0)
    columns = {
        "label": random.integers(2, size=2000),
        "views": random.lognormal(4, 2, 2000).round(),
        "bonus": np.r_[random.integers(2000, 9000, 20), np.zeros(1980)],
    }
    assert str(cleave.Schema.infer(columns)).splitlines()[1:] == [
        "numeric, log, standardised (1): views",
        "numeric, standardised (1): bonus",
    ]


def test_a_label_can_be_optional(log, save):
    pairs = save("pairs.csv", "user,item\n1,2\n1,3\n")
    assert list(inferred(pairs, needs_label=False)) == ["ids"]
    assert cleave.Schema.infer(log, needs_label=False).label == "clicked"


def test_columns_have_their_own_ids_unless_they_share_them(save):
    path = save("a.csv", "label,item,history\n1,5,5 6\n0,6,\n")
    apart = inferred(path)
    shared = inferred(path, shared=[["item", "history"]])
    assert apart["ids"][0][0] not in apart["history"][0]
    assert shared["history"] == [[row[0] for row in shared["ids"]], []]
    assert cleave.Schema.infer(path, shared=[["item", "history"]]).targets == {"history": 0}


def test_ids_beyond_int64_keep_their_bits(save):
    path = save("a.csv", f"label,u\n1,{2**64 - 1}\n0,{2**63 + 1}\n0,{-(2**63)}\n1,260.0\n")
    assert inferred(path, ids="u")["ids"] == [[-1], [1 - 2**63], [-(2**63)], [260]]


def test_a_saved_schema_scales_new_data_as_it_did_the_first(log, save):
    schema = cleave.Schema.from_json(cleave.Schema.infer(log).to_json())
    new = LOG[LOG.columns[::-1]].drop(columns="clicked").head(3).rename(columns=str.upper)
    (feed,) = schema.dataset(save("new.parquet", new.to_parquet()), labelled=False, keep="request")
    numbers = LOG[["age", "spent"]]
    standard = (numbers - numbers.mean()) / numbers.std(ddof=0)
    np.testing.assert_allclose(feed["dense"], standard.head(3), rtol=1e-6)
    assert feed["ids"][:, 0].tolist() == cleave.hash(list(LOG.city[:3]), "city").tolist()
    assert feed["keep"] == [["r0", "r1", "r2"]]
    assert "label" not in feed


@pytest.mark.parametrize(
    ("labels", "task", "values"),
    [
        ("-1 +1 -1", "binary", [0, 1, 0]),
        ("1.0 0.0 1", "binary", [1, 0, 1]),
        ("True FALSE true", "binary", [1, 0, 1]),
        ("yes No YES.", "binary", [1, 0, 1]),
        ("click no_click click", "binary", [1, 0, 1]),
        ("sold unsold sold", "binary", [1, 0, 1]),
        ("clicked skipped skipped", "binary", [1, 0, 0]),
        (">50K <=50K >50K", "binary", [1, 0, 1]),
        ("click view view", "binary", [1, 0, 0]),
        ("click purchase click", "binary", [0, 1, 0]),
        ("0 0 0", "binary", [0, 0, 0]),
        ("2 0 1", "multiclass", [2, 0, 1]),
        ("dog cat eel", "multiclass", [1, 0, 2]),
        ("5 1 3", "regression", [5, 1, 3]),
        ("0.5 1 0", "regression", [0.5, 1, 0]),
    ],
)
def test_labels(save, labels, task, values):
    path = save("a.csv", "x,label\n" + "".join(f"2,{label}\n" for label in labels.split()))
    assert cleave.Schema.infer(path).task == task
    assert inferred(path)["label"] == [[value] for value in values]


def test_where_neither_class_is_clearly_the_positive_one_it_asks(save):
    path = save("a.csv", "x,label\n1,spam\n2,ham\n")
    with pytest.raises(cleave.Error, match=r"which is the positive one.*--classes ham,spam"):
        inferred(path)
    assert inferred(path, classes=["spam", "ham"])["label"] == [[0], [1]]


@pytest.mark.parametrize("name", ["a.svm", "a.txt"])
def test_several_labels_in_a_sample_are_not_classes(save, name):
    with pytest.raises(cleave.Error, match="several values in one sample"):
        inferred(save(name, "1,3 2:0.5\n2 1:1 4:1\n0,2 3:1\n"))


def test_a_program_decides_what_its_inputs_take(log):
    with cleave.Program() as program:
        cleave.input("x", [None, 2], "int64")
        cleave.input("y", [None, 1])
        cleave.input("label", [None])
    inputs = {"x": ["age", "city"], "y": "item_id", "label": "clicked"}
    feed = cleave.dataset(log, inputs=inputs).batch_source(program).next()
    assert feed["x"][:, 0].tolist() == cleave.hash(LOG.age.to_numpy(), "age").tolist()
    assert feed["y"].tolist() == LOG[["item_id"]].to_numpy().tolist()
    assert feed["label"].tolist() == LOG.clicked.tolist()
    with pytest.raises(cleave.Error, match=r"input 'x' is .*2.*, but its columns give .*1"):
        cleave.dataset(log, inputs={"x": "age"}).batch_source(program)
    with pytest.raises(cleave.Error, match=r"no input 'z'\. Its inputs are x, y, label"):
        cleave.dataset(log, inputs={"z": "age"}).batch_source(program)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": {"x": "agee"}}, "no column 'agee'. Its columns are request, clicked"),
        ({"inputs": None}, "say which columns fill each input"),
        ({"inputs": {"x": 1.5}}, "input 'x': expected a column"),
        ({"batchsize": 2}, "did you mean batch_size"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"batch_size": "2"}, "batch_size cannot be '2'"),
        ({"test_fraction": 0.1}, "test_fraction and split"),
        ({"format": "xls"}, "format must be one of"),
        ({"shared": ["a", "b"]}, "list of lists"),
        ({"scaling": "standard"}, "cleave.Schema keeps it"),
        ({"numeric": "age", "ignore": "age"}, "two roles"),
    ],
)
def test_a_wrong_call_is_explained(log, options, message):
    with pytest.raises(cleave.Error, match=message):
        cleave.dataset(log, **{"inputs": {"x": "age"}} | options)


@pytest.mark.parametrize("text", ["", "[]", '{"version": 99}', '{"version": 1, "task": "binary"}'])
def test_a_damaged_schema_is_refused(text):
    with pytest.raises(cleave.Error, match="not a usable schema"):
        cleave.Schema.from_json(text)
