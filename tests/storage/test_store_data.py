"""Data files in an object store."""

import gzip
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

import cleave
from support import streams


def column(paths, name="x"):
    """The cells as they were read, in order."""
    data = cleave.Schema.infer(paths, label="y", categorical=["x"]).dataset(
        paths, batch_size=4096, keep=[name]
    )
    return [cell for batch in data.batches() for cell in batch["keep"][0]]


def lines(numbers):
    return ("x,y\n" + "".join(f"{number},{number % 2}\n" for number in numbers)).encode()


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.parquet", "a.arrow"])
def test_a_file_of_several_blocks_reads_as_it_was_written(store, faults, tmp_path, name):
    numbers = np.random.default_rng(0).integers(1 << 62, size=280_000)
    table = pa.table({"x": numbers, "y": numbers % 2})
    if name.endswith("parquet"):
        pyarrow.parquet.write_table(table, name, row_group_size=100_000)
    elif name.endswith("arrow"):
        pyarrow.feather.write_feather(table, name)
    else:
        text = lines(numbers)
        (tmp_path / name).write_bytes(gzip.compress(text, 1) if name.endswith("gz") else text)
    url = store.put(name, (tmp_path / name).read_bytes())
    assert store.sizes()[name] > 2_300_000
    faults.add("cut", every=5)
    assert column(url) == list(map(str, numbers))


def test_folders_and_patterns_find_what_they_find_on_a_disk(store, tmp_path):
    names = ["day=1/a b.csv", "day=1/é+&<.csv", "day=1.5/c.csv", "day=2/deep/d.csv", "day=2/e.txt"]
    for number, name in enumerate([*names, "_SUCCESS", "day=1/.hidden.csv", "_tmp/f.csv"]):
        path = tmp_path / "logs" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(lines([2 * number, 2 * number + 1]))
    url = store.upload(tmp_path / "logs", "logs")
    store.put("logs2/g.csv", lines([100, 101]))
    counts = {"": 5, "/": 5, "/day=*/*.csv": 3, "/d*/deep": 1, "/day=[2]": 2, "/*/e.txt": 1}
    for pattern, count in counts.items():
        for name in ("x", "day"):
            cells = column(url + pattern, name)
            assert cells == column(f"logs{pattern}", name) and len(cells) == 2 * count
    for missing in ("/day", "/*.tsv", "/*/none"):
        with pytest.raises(cleave.Error, match=r"cannot read s3://.*no such file or folder"):
            column(url + missing)


def test_a_listing_of_several_pages_is_whole(store, faults):
    store.put("logs/A.csv", lines([0, 1]))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: store.put(f"logs/_{number}", b""), range(1005)))
    store.put("logs/z.csv", lines([2, 3]))
    faults.add("busy", "continuation-token", times=1)
    assert column(f"{store.url}/logs") == ["0", "1", "2", "3"]
    assert len(faults.requests("busy")) == 1


def test_an_empty_object_reads_as_an_empty_file(store):
    store.put("logs/a.csv", b"")
    store.put("logs/b.csv", lines([0, 1]))
    assert column(f"{store.url}/logs") == ["0", "1"]


def test_data_is_known_by_its_content(store):
    schema = cleave.Schema.infer(store.put("a.csv", lines([0, 1])), label="y")

    def identity(name, numbers):
        return schema.dataset(store.put(name, lines(numbers)), batch_size=1).identity

    assert identity("a.csv", [0, 1]) == identity("b.csv", [0, 1]) != identity("a.csv", [2, 1])


def test_a_followed_folder_is_trained_on_once_across_a_restart(store, tmp_path):
    logs, run = f"{store.url}/logs", tmp_path / "run"
    store.put("logs/b.csv", streams.as_csv(range(100)).rstrip().encode())
    with streams.following(streams.numbered(logs), run) as saves:
        saves(100)
        store.put("logs/a.csv.gz", gzip.compress(streams.as_csv(range(100, 150)).encode()))
        store.put("logs/c.csv", streams.as_csv(range(150, 160)).encode())
        saves(160)
    store.remove("logs/b.csv")
    with streams.following(streams.numbered(logs), run) as saves:
        store.put("logs/d.csv", streams.as_csv(range(160, 170)).encode())
        saves(170)
        store.put("logs/d.csv", streams.as_csv(range(160, 200)).encode())
        saves(200)
    streams.assert_each_once(run, range(200))
