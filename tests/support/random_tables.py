"""Random tables, and the ways in which pyarrow, pandas and polars write them."""

import datetime
import uuid
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

ROWS = 60
WORDS = ["a", "New York", 'say "hi"', "x,y", "two\nlines", "dos\r\nlines", "Köln", "007", "it's"]
MOMENT = datetime.datetime(2024, 5, 1)


@dataclass
class Column:
    role: str  # the option of Schema.infer, or "" if it is inferred
    values: list
    type: pa.DataType
    tags: str = ""  # what some writers cannot keep


def random_columns(random):
    def pick(*choices):
        return choices[random.integers(len(choices))]

    def some(make, gaps=0.2):
        values = [None if random.random() < gaps else make() for _ in range(ROWS)]
        return [make(), *values[1:]]

    def whole(high=50):
        return int(random.integers(-3, high))

    def several(make):
        return [make() for _ in range(random.integers(2, 30))]

    def number():
        return float(np.round(random.normal(0, 30), 3)) + 0.0005

    def moment():
        return MOMENT + datetime.timedelta(seconds=int(random.integers(10**6)))

    def weights():
        return [(f"t{i}", pick(0.25, 1.5, 0.125)) for i in random.choice(9, 2, replace=False)]

    scale, unit = pick(2, 10, 20), pick("s", "ms", "us", "ns")
    text = pick(pa.string(), pa.large_string(), pa.dictionary(pa.int8(), pa.string()))
    ids = [uuid.UUID(bytes=random.bytes(16)) for _ in range(5)]
    blobs = [b"plain", b"\xff\x00\xfe", b"it's\x80", random.bytes(7) + b"\xff"]
    small = pick(pa.int8(), pa.int32(), pa.int64(), pa.float32(), pa.float64())
    fractions = (0.5, 1e-7, 2.25, 1e20, -0.0, 1200.0, 0.1)
    as_ids = {
        "small": (some(whole), small),
        "huge": (some(lambda: 2**64 - 1 - whole(9) - 3, gaps=0), pa.uint64()),
        "fraction": (some(lambda: pick(*fractions)), pick(pa.float32(), pa.float64())),
        "decimal": (some(lambda: Decimal(whole()) / 4), pa.decimal128(38, scale)),
        "word": (some(lambda: pick(*WORDS)), text),
        "flag": (some(lambda: pick(True, False)), pa.bool_()),
        "blob": (some(lambda: pick(*blobs)), pa.binary(), "bytes"),
        "uuid": (some(lambda: pick(*ids)), pa.uuid(), "uuid"),
        "moment": (some(moment), pa.timestamp(unit, pick(None, "UTC"))),
        "day": (some(lambda: moment().date()), pa.date32()),
    }
    lasting = some(lambda: datetime.timedelta(seconds=int(random.integers(200_000))))
    return {name: Column("categorical", *each) for name, each in as_ids.items()} | {
        "label": Column("", some(lambda: pick(0, 1), gaps=0), pa.int64()),
        "amount": Column("numeric", some(number), pick(pa.float32(), pa.float64())),
        "price": Column("numeric", some(lambda: Decimal(whole()) / 4), pa.decimal128(38, scale)),
        "stay": Column("numeric", lasting, pa.duration(unit), "duration"),
        "when": Column("", some(moment), pa.timestamp(unit)),
        "seen": Column(
            "", some(lambda: several(lambda: whole(9000))), pa.list_(pa.int64()), "list"
        ),
        "titles": Column(
            "", some(lambda: several(lambda: pick(*WORDS))), pa.list_(pa.string()), "list"
        ),
        "vector": Column(
            "", some(lambda: [number() for _ in range(3)]), pa.list_(pa.float64()), "list"
        ),
        "tags": Column("", some(weights), pa.map_(pa.string(), pa.float64()), "list"),
        "user": Column(
            "",
            some(lambda: {"age": number(), "town": pick("Oslo", "Rome")}),
            pa.struct({"age": pa.float64(), "town": pa.string()}),
            "struct",
        ),
    }


def table_of(columns):
    def array(column):
        if column.type == pa.uuid():
            stored = pa.array([each and each.bytes for each in column.values], pa.binary(16))
            return pa.ExtensionArray.from_storage(pa.uuid(), stored)
        return pa.array(column.values, column.type)

    return pa.table({name: array(column) for name, column in columns.items()})


def _arrow_file(table, path, new=pa.ipc.new_file):
    with new(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=25)


def _pandas_json(table, path):
    options = {"date_format": "iso", "double_precision": 15, "default_handler": str}
    frame = table.to_pandas()
    for name in frame.select_dtypes("float32"):
        frame[name] = (
            frame[name].astype(str).astype(float)
        )  # or it would write 0.1 with more digits
    frame.to_json(path, orient="records", lines=True, **options)


# Each has the end of its file's name, or none if it stays in memory; the columns that it cannot
# write; and how it writes.
WRITERS = {
    "pyarrow table": ("", "", lambda table, _: pa.concat_tables([table[:13], table[13:]])),
    "pyarrow Parquet": (
        "parquet",
        "",
        lambda table, path: pq.write_table(table, path, row_group_size=25),
    ),
    "pyarrow file": ("arrow", "", _arrow_file),
    "pyarrow stream": (
        "arrows",
        "",
        lambda table, path: _arrow_file(table, path, pa.ipc.new_stream),
    ),
    "pyarrow CSV": ("csv", "bytes uuid duration list struct", pyarrow.csv.write_csv),
    "pandas frame": ("", "", lambda table, _: table.to_pandas()),
    "pandas Parquet": ("parquet", "list", lambda table, path: table.to_pandas().to_parquet(path)),
    "pandas Feather": ("feather", "list", lambda table, path: table.to_pandas().to_feather(path)),
    "pandas CSV": ("csv", "struct", lambda table, path: table.to_pandas().to_csv(path)),
    "pandas TSV": (
        "tsv.gz",
        "struct",
        lambda table, path: table.to_pandas().to_csv(path, sep="\t", na_rep="\\N"),
    ),
    "pandas JSON": ("jsonl", "bytes uuid", _pandas_json),
    "polars frame": ("", "", lambda table, _: pl.from_arrow(table)),
    "polars lazy frame": ("", "", lambda table, _: pl.from_arrow(table).lazy()),
    "polars Parquet": ("parquet", "", lambda table, path: pl.from_arrow(table).write_parquet(path)),
    "polars file": (
        "arrow",
        "",
        lambda table, path: pl.from_arrow(table).write_ipc(path, compression="zstd"),
    ),
    "polars CSV": (
        "csv",
        "bytes uuid duration list struct",
        lambda table, path: pl.from_arrow(table).write_csv(path),
    ),
    "polars JSON": (
        "ndjson",
        "bytes uuid",
        lambda table, path: pl.from_arrow(table).write_ndjson(path),
    ),
}
