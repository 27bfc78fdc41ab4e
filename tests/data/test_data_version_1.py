"""Schemas and checkpoints of version 1 keep their ids and their places in a pass.

What is expected here is what that version gave.
"""

import datetime
import json
from decimal import Decimal

import pyarrow as pa
import pytest
import xxhash

import cleave
from support.feeds import joined

READ = dict.fromkeys(["format", "separator", "decimal", "slot_order", "encoding"], "") | {
    "columns": []
}


def schema_of(role, **more):
    columns = [{"name": "c", "role": role, "hashed_as": "c", **more}]
    saved = {"classes": [], "columns": columns, "read": READ, "task": "regression", "version": 1}
    text = json.dumps(saved, indent=1, sort_keys=True)
    schema = cleave.Schema.from_json(text)
    assert json.loads(schema.to_json()) == saved
    return schema


def ids_of(spellings):
    seed = xxhash.xxh3_64_intdigest(b"c")
    return [
        (xxhash.xxh3_64_intdigest(each.encode(), seed) + 2**63) % 2**64 - 2**63
        for each in spellings
    ]


def test_text_keeps_its_ids(save):
    cells = ["NA", "\\N", "2.50", "260.0", "1001.", "TRUE", "e\u0301", "2024-05-01T10:00"]
    path = save("a.csv", "c,other\n" + "".join(f"{cell},1\n" for cell in cells))
    cells[3:6] = "260", "1001.", "true"
    assert joined(schema_of("categorical").dataset(path))["ids"] == [
        [each] for each in ids_of(cells)
    ]


@pytest.mark.parametrize(
    ("array", "spellings"),
    [
        (pa.array([Decimal(0), Decimal("2.5")], pa.decimal128(38, 10)), ["0E-10", "2.5000000000"]),
        (pa.array([b"a", b"\xff"]), ["b'a'", "b'\\xff'"]),
        (pa.array([datetime.datetime(2024, 5, 1), None]), ["2024-05-01 00:00:00.000000", ""]),
        (pa.array([1500, 0], pa.duration("ms")), ["1500", "0"]),
        (pa.array([{"a": 1}, None]), ["{'a': 1}", ""]),
        (pa.array(["x\r\ny", "x\ry"]), ["x\ny", "x\ny"]),
        (pa.array([1e-7, 3.0]), ["1e-7", "3"]),
    ],
    ids=lambda each: str(getattr(each, "type", "")),
)
def test_typed_columns_keep_their_ids(array, spellings):
    samples = joined(schema_of("categorical").dataset(pa.table({"c": array})))
    assert samples["ids"] == [[each] for each in ids_of(spellings)]


def test_lists_keep_their_entries(save):
    path = save("a.csv", "c,other\n\"['x, y', 'NA']\",1\na|NA,1\n")
    schema = schema_of("list", list_separator="|")
    assert joined(schema.dataset(path))["c"] == [ids_of(["'x", "y'", "NA"]), ids_of(["a", "NA"])]
    assert joined(schema.dataset({"c": [[1, None], []]}))["c"] == [ids_of(["1", "nan"]), []]


def test_a_schema_that_grows_keeps_them_too():
    data = {"c": ["NA", "NA"], "new": ["NA", "x"]}
    grown = cleave.Schema.from_json(schema_of("categorical").grown(data).to_json())
    assert joined(grown.dataset(data))["ids"][0] == [*ids_of(["NA"]), cleave.hash(None, "new")]


@pytest.mark.parametrize(
    ("in_memory", "identity"), [(False, "a9c451b6ab618d9a"), (True, "b1261563a4f0387d")]
)
def test_a_pass_has_the_identity_and_the_order_that_checkpoints_know(save, in_memory, identity):
    numbers = list(range(1000))
    path = save("a.csv", "n,seen\n" + "".join(f"{n},3|4\n" for n in numbers))
    source = pa.table({"n": numbers, "seen": [[3, 4]] * 1000}) if in_memory else path
    data = cleave.dataset(
        source, inputs={"n": "n", "seen": "seen"}, batch_size=4, shuffle=300, seed=7
    )
    assert data.batch_source().former_identity() == identity
    order = [int(n) for (n,) in joined(data.batches(epoch=1))["n"]]
    assert order[::111] == [256, 278, 6, 625, 526, 312, 203, 229, 770, 516]


def test_several_files_are_shuffled_in_the_order_that_checkpoints_know(save):
    paths = [
        save(f"{f}.csv", "n,other\n" + "".join(f"{100 * f + i},0\n" for i in range(100)))
        for f in range(5)
    ]
    data = cleave.dataset(paths, inputs={"n": "n"}, batch_size=7, shuffle=30, seed=3, even_end=True)
    order = [int(n) for (n,) in joined(data.batches(1, 2, epoch=2))["n"]]
    assert order[::25] == [432, 469, 464, 151, 33, 54, 315, 386, 232, 253]
