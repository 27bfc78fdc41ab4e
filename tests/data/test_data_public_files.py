"""Public files load with the counts that their sources give."""

import numpy as np
import pandas as pd
import pytest

import cleave
from support.feeds import joined

DIN = {"label": "last", "lists": [1, 2], "shared": [[3, 1], [4, 2]]}

# The options; then the task, the rows, and the numeric, categorical and list columns. A time
# gives two categories, and integers that may be either count as both.
FILES = {
    "criteo/train.tsv.gz": ({}, "binary", 17_946, 13, 26, 0),
    "criteo/test.tsv.gz": ({"format": "criteo"}, "binary", 4487, 13, 26, 0),
    "criteo/train.tiny.csv": ({"format": "criteo"}, "binary", 1999, 13, 26, 0),
    "criteo/criteo_sample.txt": ({"format": "criteo"}, "binary", 200, 13, 26, 0),
    "criteo/dev.csv": ({"format": "criteo"}, "binary", 409, 13, 26, 0),
    "criteo-1tb/criteoTab.gz": ({}, "binary", 1000, 13, 26, 0),
    "avazu/train.csv": ({}, "binary", 8087, 1, 20, 0),
    "avazu/tr.rx.csv": ({}, "binary", 2994, 1, 21, 0),
    "ml-latest-small/ratings.csv": ({}, "regression", 100_836, 0, 4, 0),
    "adult/adult.data": ({"label": "last"}, "binary", 32_561, 6, 10, 0),
    "adult/adult.test": ({"label": "last"}, "binary", 16_281, 6, 10, 0),
    "housing/housing.data": ({"label": "last"}, "regression", 506, 13, 1, 0),
    "libffm/bigdata.tr.txt": ({}, "binary", 200, 0, 0, 1),
    "libffm/bigdata.te.txt": ({}, "binary", 200, 0, 0, 1),
    "paddlerec-slot/sample_train.txt": ({}, "binary", 80, 13, 26, 0),
    "tiny-parquet/train.parquet": ({}, "binary", 100, 4, 11, 0),
    "tiny-parquet/valid.parquet": ({}, "binary", 100, 4, 11, 0),
    "tiny-parquet/test.parquet": ({}, "binary", 100, 4, 11, 0),
    "sequences/din_sample_data.txt": (DIN, "binary", 100, 0, 2, 2),
    "sequences/bst_paddle_train.txt": ({}, "binary", 99, 0, 4, 3),
    "mnist/mnist_5k.csv.gz": ({"label": "last"}, "multiclass", 5000, 784, 0, 0),
}


def count(data):
    return sum(len(next(iter(feed.values()))) for feed in data)


@pytest.mark.parametrize("name", FILES)
def test_labelled_files(shared_data, name):
    options, *expected = FILES[name]
    schema = cleave.Schema.infer(shared_data(name), **options)
    widths = map(len, [schema.numeric, schema.categorical, schema.lists])
    assert [schema.task, count(schema.dataset(shared_data(name))), *widths] == expected


@pytest.mark.parametrize(
    ("name", "column", "rows"),
    [
        ("avazu/SmallTestSample.csv", "site_id", 8086),
        ("avazu/X_test_xsmall.csv", "hour", 15_000),
        ("avazu/y_test_xsmall.csv", "click", 15_000),
        ("ml-latest-small/movies.csv", "genres", 9742),
        ("sequences/mind_demo.txt", 2, 20_000),
        ("paddlerec-slot/demo_10", 1, 10),
    ],
)
def test_other_files(shared_data, name, column, rows):
    with pytest.raises(cleave.Error, match=r"--label|--separator"):
        cleave.Schema.infer(shared_data(name))
    assert count(cleave.dataset(shared_data(name), inputs={"x": column})) == rows


def test_a_description_of_other_files_is_refused(shared_data):
    with pytest.raises(cleave.Error, match="is JSON, but not one object on each line"):
        cleave.Schema.infer(shared_data("tiny-parquet/feature_map.json"))


@pytest.mark.parametrize(
    ("first", "later", "label", "rows", "positives"),
    [
        ("criteo/train.tiny.csv", "criteo/test.tsv.gz", None, 4487, 1063),
        ("adult/adult.data", "adult/adult.test", "last", 16_281, 3846),
    ],
)
def test_a_schema_reads_other_spellings(shared_data, first, later, label, rows, positives):
    schema = cleave.Schema.infer(shared_data(first), label=label)
    labels = joined(schema.dataset(shared_data(later)))["label"]
    assert (len(labels), np.sum(labels)) == (rows, positives)


@pytest.mark.parametrize(("name", "rows"), [("dev.csv", 480), ("test.csv", 432)])
def test_avazu_without_a_header_takes_the_names_of_the_first_file(shared_data, name, rows):
    schema = cleave.Schema.infer(shared_data("avazu/train.csv"))
    samples = joined(schema.dataset(shared_data(f"avazu/{name}")))
    frame = pd.read_csv(shared_data(f"avazu/{name}"), header=None, dtype=str)
    sites = np.array(samples["ids"])[:, schema.categorical.index("site_id")]
    assert len(sites) == rows
    np.testing.assert_array_equal(sites, cleave.hash(list(frame[5]), "site_id"))


def test_criteo_has_the_values_that_pandas_reads(shared_data):
    path = shared_data("criteo/test.tsv.gz")
    (feed,) = cleave.Schema.infer(path).dataset(path, batch_size=5000)
    frame = pd.read_csv(path, sep="\t", header=None, dtype=str, keep_default_na=False)
    counts = frame.iloc[:, 1:14].replace("", "0").astype(float)
    np.testing.assert_allclose(feed["dense"], np.sign(counts) * np.log1p(counts.abs()), rtol=1e-6)
    for i in range(26):
        assert feed["ids"][:, i].tolist() == cleave.hash(list(frame[14 + i]), f"C{i + 1}").tolist()
