"""A value is the same number and the same id, whatever file or type it came in."""

import datetime
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xxhash

import cleave
from support.feeds import inferred, joined
from support.random_tables import WRITERS, random_columns, table_of


def roles_of(columns):
    return {
        role: [name for name, each in columns.items() if each.role == role]
        for role in ("categorical", "numeric")
    }


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("writer", WRITERS)
def test_random_tables_give_equal_batches_from_every_format(tmp_path, writer, seed):
    ending, lacks, write = WRITERS[writer]
    columns = random_columns(np.random.default_rng(seed))
    columns = {name: each for name, each in columns.items() if each.tags not in lacks.split()}
    table, roles = table_of(columns), roles_of(columns)
    path = tmp_path / f"table.{ending}"
    in_memory = write(table, path)
    data = path if ending else in_memory

    schema = cleave.Schema.infer(table, **roles)
    expected = joined(schema.dataset(table, shuffle=True))
    assert joined(schema.dataset(data, shuffle=True)) == expected
    assert joined(cleave.Schema.infer(data, **roles).dataset(table, shuffle=True)) == expected


@pytest.mark.parametrize("seed", range(5))
def test_random_tables_give_the_ids_of_hash_and_their_own_numbers(seed):
    columns = random_columns(np.random.default_rng(seed))
    table = table_of(columns)
    schema = cleave.Schema.infer(table, scaling="none", **roles_of(columns))
    samples = joined(schema.dataset(table))
    ids = dict(zip(schema.categorical, np.transpose(samples["ids"]).tolist(), strict=True))
    dense = dict(zip(schema.numeric, np.transpose(samples["dense"]), strict=True))

    def each(name, change, missing=None):
        return [missing if value is None else change(value) for value in columns[name].values]

    for name in roles_of(columns)["categorical"]:
        assert ids[name] == [cleave.hash(value, name) for value in columns[name].values], name
    for name, values in {
        "when.hour": each("when", lambda when: when.hour),
        "when.weekday": each("when", lambda when: when.weekday()),
        "user.town": each("user", lambda user: user["town"]),
    }.items():
        assert ids[name] == cleave.hash(values, name).tolist(), name
    for name, values in {
        "amount": each("amount", float, 0),
        "price": each("price", float, 0),
        "stay": each("stay", lambda stay: stay.total_seconds(), 0),
        "vector[2]": each("vector", lambda vector: vector[2], 0),
        "user.age": each("user", lambda user: user["age"], 0),
    }.items():
        np.testing.assert_array_equal(dense[name], np.float32(values), name)
    for name in ("seen", "titles"):
        assert samples[name] == each(
            name, lambda entries, name=name: cleave.hash(entries, name).tolist(), []
        )
    assert samples["tags"] == each(
        "tags", lambda tags: cleave.hash(list(dict(tags)), "tags").tolist(), []
    )
    assert samples["tags.weights"] == each("tags", lambda tags: list(dict(tags).values()), [])


@pytest.mark.parametrize(
    ("spelling", "values"),
    [
        (b"", [None, "", "NA", "\\N", "null", "None", "?", np.nan, pd.NA, pd.NaT]),
        (b"0", [0, -0.0, "-0", "0.000", "0E-10", Decimal("0E-10")]),
        (b"1001", [1001, 1001.0, "1001.", "1.001e3", Decimal("1001.00"), b"1001"]),
        (b"0.1", [0.1, np.float32(0.1), ".1", "1e-01", Decimal("0.1000")]),
        (b"-0.00000025", [-2.5e-7, "-2.5E-07"]),
        (b"12345678901234567890123.5", [Decimal("12345678901234567890123.50")]),
        (b"12e34567", ["12e34567"]),
        (b"+4712", ["+4712"]),
        (b"true", [True, np.True_, "TRUE"]),
        (b"\xff\x00", [b"\xff\x00", "b'\\xff\\x00'"]),
        (b"a\nb", ["a\nb", "a\r\nb"]),
        ("é".encode(), ["é", "e\u0301"]),
        (b"00000000-0000-0000-0000-000000000007", [uuid.UUID(int=7), uuid.UUID(int=7).bytes]),
        (b"2024-05-01", [datetime.date(2024, 5, 1), np.datetime64("2024-05-01T00", "ns")]),
        (
            b"2024-05-01 10:00:00.5",
            ["2024-05-01T12:00:00.500+02:00", pd.Timestamp("2024-05-01 10:00:00.5")],
        ),
        (
            b"90",
            [
                datetime.timedelta(seconds=90),
                np.timedelta64(90_000, "ms"),
                pd.Timedelta("90s"),
                "PT1M30S",
            ],
        ),
    ],
)
def test_an_id_is_the_hash_of_the_documented_spelling(spelling, values):
    expected = xxhash.xxh3_64_intdigest(spelling, xxhash.xxh3_64_intdigest(b"c"))
    assert [cleave.hash(value, "c") % 2**64 for value in values] == [expected] * len(values)


@pytest.mark.parametrize(
    ("array", "values"),
    [
        (pa.array([b"ab", b"\xff"]), ["ab", b"\xff"]),
        (pa.array([b"ab", b"\xff\x01"], pa.binary(2)), ["ab", b"\xff\x01"]),
        (
            pa.array(["short", "longer than twelve bytes"], pa.string_view()),
            ["short", "longer than twelve bytes"],
        ),
        (pa.array(np.float16([0.5, -3])), [0.5, -3]),
        (pa.array([Decimal("-1.5"), Decimal(10**40)], pa.decimal256(60, 5)), [-1.5, 10**40]),
        (pa.array([Decimal(1200), Decimal(0)], pa.decimal128(5, -2)), [1200, 0]),
        (pa.array([-1, 86_400_000], pa.timestamp("ms")), ["1969-12-31 23:59:59.999", "1970-01-02"]),
        (pa.array([3_600_500, 0], pa.time32("ms")), ["01:00:00.500", datetime.time()]),
        (pa.array([None, None]), [None, None]),
        (pa.array([5, 6, None, 7])[2:], [None, 7]),
    ],
    ids=lambda each: str(getattr(each, "type", "")),
)
def test_arrow_types(array, values):
    samples = inferred(pa.table({"label": [0, 1], "c": array}), categorical="c")
    assert samples["ids"] == [[cleave.hash(value, "c")] for value in values]


def test_a_type_with_no_meaning_is_reported():
    spans = pa.array([(1, 2, 3), (0, 1, 0)], pa.month_day_nano_interval())
    table = pa.table({"label": [0, 1], "x": [1, 2], "span": spans})
    assert "ignored, of a type that Cleave does not read (1): span" in str(
        cleave.Schema.infer(table)
    )
    with pytest.raises(cleave.Error, match=r"row 1, column 3 \(span\): its type cannot be read"):
        inferred(table, categorical="span")


def test_the_identity_of_a_table_follows_its_cells_and_not_its_chunks():
    def identity(table):
        return cleave.dataset(table, inputs={"x": "x"}).identity

    table = pa.table({"x": [1, 2, 3], "seen": [["a"], [], ["b"]]})
    assert identity(table) == identity(pa.concat_tables([table[:1], table[1:]]))
    assert identity(table) != identity(table.set_column(1, "seen", [[["a"], ["b"], []]]))


@pytest.mark.parametrize(
    "make", [pa.array, pl.Series, lambda values: pd.Series(values, dtype="Int64")]
)
def test_hash_keeps_large_integers_beside_a_gap(make):
    values = [1, None, 2**60 + 1]
    assert cleave.hash(make(values)).tolist() == [cleave.hash(each) for each in values]
