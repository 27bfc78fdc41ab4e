"""Each format gives the values that it holds."""

import gzip
import io
import json
import math
import os
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash
from sklearn.datasets import dump_svmlight_file
from sklearn.metrics import roc_auc_score

import cleave
from support.feeds import inferred, joined

FRAME = pd.DataFrame(
    {
        "click": [1, 0, 0, 1],
        "site": ["a.com", 'say "hi", twice', None, "naïve\nsite"],
        "user_id": pd.array([7, None, 7, 260], "Int64"),
        "price": [0.5, -2.25, None, 1e6],
    }
)
SAMPLES = {
    "ids": [
        [cleave.hash(site, "site"), cleave.hash(user, "user_id")]
        for site, user in [("a.com", 7), ('say "hi", twice', ""), ("", 7), ("naïve\nsite", 260)]
    ],
    "dense": [[0.5], [-2.25], [0], [1e6]],
    "label": [[1], [0], [0], [1]],
}
CSV = FRAME.to_csv(index=False).encode()


def signed(number):
    return number - (number >> 63 << 64)


def test_the_hash_is_the_documented_one():
    seed = xxhash.xxh3_64_intdigest(b"userid")
    assert cleave.hash("Zoë", "User_ID") == signed(xxhash.xxh3_64_intdigest("Zoë".encode(), seed))
    assert cleave.hash("x", "a") != cleave.hash("x", "b")
    assert len({cleave.hash(same) for same in [260, 260.0, "260", " 260.00", "2.6e+02"]}) == 1
    assert len({cleave.hash(other) for other in ["1e2", "100", "0100", "a", "A"]}) == 5
    assert cleave.hash([[None, 1]], "c").tolist() == [[cleave.hash("", "c"), cleave.hash("1", "c")]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.tsv", FRAME.to_csv(index=False, sep="\t")),
        ("a.csv.gz", gzip.compress(CSV)),
        ("two-members.gz", gzip.compress(CSV[:30]) + gzip.compress(CSV[30:])),
        ("a.csv.zst", pa.compress(CSV, "zstd", asbytes=True)),
        ("with-index.csv", FRAME.to_csv()),
        ("floats.csv", FRAME.astype({"user_id": float, "click": float}).to_csv(index=False)),
        ("a.parquet", FRAME.to_parquet()),
        ("with-index.parquet", FRAME.set_axis([9, 3, 5, 4]).to_parquet()),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_files(save, name, content):
    assert inferred(save(name, content)) == SAMPLES


@pytest.mark.parametrize(
    "table",
    [
        FRAME,
        FRAME.astype({"site": "category", "user_id": float, "click": bool, "price": "float32"}),
        pa.Table.from_pandas(FRAME),
        {name: FRAME[name].to_numpy(object, na_value=None) for name in FRAME},
    ],
)
def test_tables_in_memory(table):
    assert inferred(table) == SAMPLES


def test_a_matrix_has_numbered_columns():
    matrix = np.random.default_rng(0).normal(size=(5000, 3)).astype(np.float32)
    samples = inferred(matrix, label="last")
    np.testing.assert_array_equal(np.hstack([samples["dense"], samples["label"]]), matrix)


def test_arrow_lists_are_lists_or_vectors(tmp_path):
    columns = {"label": [1, 0, 1], "seen": [["a b", "c"], [], ["c"]], "at": [[0.5, 1]] * 2 + [None]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=2)
    samples = inferred(tmp_path / "a.parquet")
    assert samples["seen"] == [cleave.hash(each, "seen").tolist() for each in columns["seen"]]
    assert samples["dense"] == [[0.5, 1], [0.5, 1], [0, 0]]


def test_libsvm_as_scikit_learn_writes_it(tmp_path):
    path = str(tmp_path / "train.txt")
    dump_svmlight_file(
        np.array([[0, 1.5, 2], [0, 0, 0], [3, 0, 0]]), [1, -1, 1], path, comment="hi"
    )
    assert inferred(path, ids="features") == {
        "label": [[1], [0], [1]],
        "features": [[1, 2], [], [0]],
        "features.weights": [[1.5, 2], [], [3]],
    }


def test_libffm_keeps_fields_apart(save):
    path = save("train.txt", "1 0:5:0.5 1:5:1\n0 1:5:2\n")
    first, second = cleave.hash(["0:5", "1:5"], "features").tolist()
    assert cleave.Schema.infer(path).weighted_lists == ("features",)
    assert inferred(path) == {
        "label": [[1], [0]],
        "features": [[first, second], [second]],
        "features.weights": [[0.5, 1], [2]],
    }


def test_slots_that_repeat_are_lists_or_vectors(save):
    path = save("a.txt", "click:1 x:0.5 x:2 u:9 seen:4 seen:5 \nu:8 click:0 x:1 x:0.25\n")
    assert inferred(path, ids=["u", "seen"]) == {
        "label": [[1], [0]],
        "dense": [[0.5, 2], [1, 0.25]],
        "ids": [[9], [8]],
        "seen": [[4, 5], []],
    }


@pytest.mark.parametrize("end", ["\n", "\t\r\n"])
def test_criteo(save, end):
    cells = ["1", "-3", "", *map(str, range(11)), "", *(f"{i:08x}" for i in range(25))]
    path = save("day_0.gz", gzip.compress(("\t".join(cells) + end).encode()))
    (feed,) = cleave.Schema.infer(path).dataset(path)
    assert feed["label"].tolist() == [[1]]
    np.testing.assert_allclose(feed["dense"], [[-math.log(4), 0, *np.log1p(range(11))]], rtol=1e-6)
    assert feed["ids"].tolist() == [[cleave.hash(c, f"C{i}") for i, c in enumerate(cells[14:], 1)]]


def test_folders_and_globs_are_read_in_the_order_of_their_names(save, tmp_path):
    for name, number in [("b.csv", 3), ("a/2.csv", 2), ("a/1.csv", 1), ("_done", 8), (".x", 9)]:
        save(f"logs/{name}", f"x,y\n{number},0\n")

    def read(paths):
        return joined(cleave.dataset(paths, inputs={"x": "x"}))["x"]

    assert read(tmp_path / "logs") == [[1], [2], [3]]
    assert read([tmp_path / "logs/b.csv", tmp_path / "logs/*/*.csv"]) == [[3], [1], [2]]
    with pytest.raises(cleave.Error, match=r"\*\.tsv: no such file"):
        read(tmp_path / "logs/*.tsv")


def test_a_name_that_is_not_utf_8_is_explained(save):
    path = save("logs/caf\udce9.csv", CSV)
    for paths in (path, path.parent):
        with pytest.raises(cleave.Error, match=r"caf\\xe9\.csv is not UTF-8; rename it"):
            inferred(paths)


def test_click_logs_hold_a_signal_that_carries_over_to_another_seed(tmp_path):
    cleave.write_click_logs(tmp_path / "train.tsv.gz", 20_000, seed=1)
    best = cleave.write_click_logs(tmp_path / "test.tsv", 5000, seed=2)
    train, test = (
        pd.read_csv(tmp_path / name, sep="\t", header=None) for name in ["train.tsv.gz", "test.tsv"]
    )
    assert train.shape == (20_000, 40)
    rate = train[0].mean()
    score = 0
    for column in range(14, 40):
        clicks = train.groupby(column)[0]
        lift = (clicks.sum() - rate * clicks.size()) / (clicks.size() + 100)
        score += test[column].map(lift).fillna(0)
    assert 0.7 < roc_auc_score(test[0], score) < best < 0.9


def test_vowpal_wabbit(save):
    lines = [
        "1 2.5 'first|user u7 age:0.5 |item:2 a b:0.25",
        "-1 |item c | plain:3",
        "-1 second|user u8",
    ]
    samples = inferred(save("train.txt", "\n".join(lines)))

    def ids(column, *lists):
        return [cleave.hash(each, column).tolist() for each in lists]

    assert samples == {
        "label": [[1], [0], [0]],
        "weight": [[2.5], [1], [1]],
        "list.user": ids("user", ["u7", "age"], [], ["u8"]),
        "list.user.weights": [[1, 0.5], [], [1]],
        "list.item": ids("item", ["a", "b"], ["c"], []),
        "list.item.weights": [[2, 0.5], [1], []],
        "features": ids("features", [], ["plain"], []),
        "features.weights": [[], [3], []],
    }


def test_json_lines_as_python_writes_them(save):
    rows = [
        {"click": i % 2, "price": [math.nan, 1.5][i % 2], "tags": {f"t{i}": 0.5}} for i in range(6)
    ]
    samples = inferred(save("a.json", "".join(json.dumps(row) + "\n" for row in rows)))
    assert samples["dense"] == [[0], [1.5]] * 3
    assert samples["tags"] == [[cleave.hash(f"t{i}", "tags")] for i in range(6)]
    assert samples["tags.weights"] == [[0.5]] * 6


def test_a_line_that_is_not_json_is_placed(save):
    with pytest.raises(cleave.Error, match=r"a\.jsonl, line 3: this is not valid JSON"):
        inferred(save("a.jsonl", '{"click": 1, "x": 2}\n{"click": 0, "x": 3}\n{"click": 1, "x"\n'))


@pytest.mark.parametrize(
    "content", [CSV, gzip.compress(CSV), FRAME.to_parquet()], ids=["plain", "gzip", "parquet"]
)
def test_a_pipe_gives_a_schema_and_one_pass(tmp_path, content):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_bytes, args=[content], daemon=True)
    writer.start()
    data = cleave.Schema.infer(pipe, scaling="none").dataset(pipe)
    assert joined(data) == SAMPLES
    writer.join()
    if not content.startswith(b"PAR1"):
        with pytest.raises(cleave.Error, match="can be read only once"):
            joined(data)
    with pytest.raises(cleave.Error, match="cannot be shared among 2 trainers"):
        joined(data.batches(0, 2))


def test_python_can_end_while_a_table_is_being_read(tmp_path):
    pq.write_table(pa.table({"x": np.arange(300_000)}), tmp_path / "a.parquet", row_group_size=1000)
    script = """
import sys, cleave
feeds = iter(cleave.dataset(sys.argv[1], inputs={"x": "x"}))
next(feeds)
"""
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "a.parquet"], capture_output=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (0, b"")


def test_gzip_members_can_meet_anywhere_in_a_buffer(save):
    def member(text, level):
        stored = io.BytesIO()
        with gzip.GzipFile("part.csv", "wb", level, stored) as file:
            file.write(text.encode())
        return stored.getvalue()

    # The reader takes 64 KiB at a time, and a member that is only stored has a known size.
    for padding in range(65_536 - 110, 65_536 - 20):
        first = member(f"x,note\n1,{'n' * padding}\n", 0)
        path = save(
            "a.csv.gz", first + member("2,n\n", 9) + bytes(3) + member("3,n\n", 1) + bytes(9)
        )
        assert joined(cleave.dataset(path, inputs={"x": "x"}))["x"] == [[1], [2], [3]]


@pytest.mark.parametrize("place", [30, -6, -2], ids=["data", "checksum", "length"])
def test_damaged_gzip_data_is_refused(save, place):
    stored = bytearray(gzip.compress(CSV, 0))
    stored[place] ^= 1
    with pytest.raises(cleave.Error, match="its gzip data is damaged"):
        inferred(save("a.csv.gz", bytes(stored)))
