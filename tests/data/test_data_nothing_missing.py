"""No row and no column goes missing."""

import json
import os

import numpy as np
import pandas as pd
import pytest

import cleave
from support.feeds import inferred, joined

LATE = 200_100  # beyond the rows that inference starts with


@pytest.mark.parametrize("first", [0, 3, 500])
@pytest.mark.parametrize("gap", [1, 2, 400, 5000])
@pytest.mark.parametrize("line", ["{}\ts\t{}\n", "{1}\ts\t{0}\n"], ids=["first", "last"])
def test_a_stray_quote_between_tabs_is_a_character(save, line, gap, first):
    queries = [f"q{i % 9}" for i in range(1000)]
    queries[first] = '"new york'
    queries[first + gap : first + gap + 1] = ['tv 55"'] * (first + gap < 1000)
    text = line.format("query", "click") + "".join(
        line.format(q, i % 2) for i, q in enumerate(queries)
    )
    assert [row[0] for row in inferred(save("a.tsv", text), ignore=2)["ids"]] == cleave.hash(
        queries, "query"
    ).tolist()


def test_a_quote_that_seems_to_swallow_rows_between_commas_is_asked_about(save):
    path = save(
        "a.csv",
        "query,site,click\n" + "a,s,1\n" * 300 + '"new,s,0\n' + "b,s,1\n" * 20 + '55",s,0\n',
    )
    with pytest.raises(cleave.Error, match=r"line 302: .* 21 lines later.* --no-quotes"):
        inferred(path)
    assert len(inferred(path, quotes=False)["label"]) == 322
    assert len(inferred(path, quotes=True)["label"]) == 301


@pytest.mark.parametrize("columns", [["item", "price"], ["item"]])
@pytest.mark.parametrize("header", [True, False])
def test_a_row_with_nothing_in_it_is_scored(save, columns, header):
    schema = cleave.Schema.infer(
        pd.DataFrame({"label": [0, 1], "item": ["a", "b"], "price": [1.5, 2]})[["label", *columns]]
    )
    frame = pd.DataFrame(
        {"item": [None, "a", None, "b", None], "price": [None, 1.5, None, 2, None]}
    )[columns]
    path = save("a.csv", frame.to_csv(index=False, header=header))
    assert joined(schema.dataset(path, labelled=False, header=header)) == joined(
        schema.dataset(frame, labelled=False)
    )


def test_a_short_file_with_no_header_is_not_shifted(save):
    schema = cleave.Schema.infer(
        save("a.csv", "1,7,2.5,r1\n0,8,3.5,r2\n"), label=1, ignore=4, scaling="none"
    )
    with pytest.raises(cleave.Error, match=r"column 1 may still be the label.*--columns"):
        schema.dataset(save("b.csv", "1,7,2.5\n0,8,3.5\n"), labelled=False)
    assert joined(schema.dataset(save("c.csv", "7,2.5,r1\n8,3.5,r2\n"), labelled=False))[
        "dense"
    ] == [[7, 2.5], [8, 3.5]]


@pytest.mark.parametrize("ending", ["csv", "parquet"])
def test_partition_folders_are_columns(save, tmp_path, ending):
    frame = pd.DataFrame({"label": [0, 1], "x": [1.5, 2.5]})
    for city in ("Oslo", "New%20York", "__HIVE_DEFAULT_PARTITION__"):
        save(
            f"run=7/city={city}/part.{ending}",
            frame.to_csv(index=False) if ending == "csv" else frame.to_parquet(),
        )
    schema = cleave.Schema.infer(tmp_path)
    assert "ignored, the same folder for all files (1): run" in str(schema)
    cities = ["New York", "New York", "Oslo", "Oslo", None, None]
    assert joined(schema.dataset(tmp_path))["ids"] == [
        [cleave.hash(city, "city")] for city in cities
    ]
    assert sorted(joined(schema.dataset(tmp_path, shuffle=True))["ids"]) == sorted(
        joined(schema.dataset(frame.iloc[[0] * 6].assign(city=cities)))["ids"]
    )
    one, other = (
        schema.dataset(tmp_path / f"run=7/city={city}") for city in ("Oslo", "New%20York")
    )
    assert one.identity != other.identity


@pytest.mark.parametrize("ending", ["csv", "parquet", "jsonl"])
def test_a_column_that_fills_late_is_seen(save, ending):
    late = [1.5, 2.5] * 100
    frame = pd.DataFrame(
        {"label": np.arange(LATE + 200) % 2, "never": None, "late": [None] * LATE + late}
    )
    if ending == "jsonl":
        content = '{"label": 0, "never": null}\n' * LATE + "".join(
            json.dumps({"label": 1, "late": each}) + "\n" for each in late
        )
    else:
        content = frame.to_csv(index=False) if ending == "csv" else frame.to_parquet()
    path = save(f"a.{ending}", content)
    schema = cleave.Schema.infer(path, scaling="none")
    assert "ignored, empty (1): never" in str(schema)
    (feed,) = schema.dataset(path, batch_size=10**6)
    assert feed["dense"][LATE - 1 :, 0].tolist() == [0, *late]


def test_a_column_that_only_one_of_many_files_has_is_seen(save, tmp_path):
    for day in range(40):
        save(
            f"{day:02}.csv",
            "label,x,town\n1,2,Oslo\n0,3,Oslo\n" if day == 37 else "label,x\n1,2\n0,3\n",
        )
    assert [row[0] for row in inferred(tmp_path)["ids"]] == cleave.hash(
        [None] * 74 + ["Oslo"] * 2 + [None] * 4, "town"
    ).tolist()


def test_a_key_that_inference_never_saw_is_told(save):
    lines = '{"label": 1, "x": 2}\n{"label": 0, "x": 3}\n' * 150
    data = cleave.Schema.infer(save("a.jsonl", lines)).dataset(
        save("b.jsonl", lines + '{"label": 1, "x": 2, "y": 1}\n')
    )
    assert len(joined(data)["label"]) == 301
    assert data.unknown_columns == ["y"]


def test_a_key_that_training_always_had_is_not_taken_for_a_null(save):
    schema = cleave.Schema.infer(
        save("a.jsonl", '{"label": 1, "x": 2, "y": 1}\n{"label": 0, "x": 3}\n'), scaling="none"
    )
    assert joined(schema.dataset(save("b.jsonl", '{"x": 5}\n'), labelled=False))["dense"] == [
        [5, 0]
    ]
    with pytest.raises(cleave.Error, match="has no column 'x'"):
        schema.dataset(save("c.jsonl", '{"y": 5}\n'), labelled=False)


def test_the_separator_and_the_decimal_mark_of_training_hold_for_a_short_file(save):
    first = save("a.csv", "label;town;price\n1;Oslo;2,5\n0;Rome;0,75\n")
    schema = cleave.Schema.from_json(cleave.Schema.infer(first, scaling="none").to_json())

    def read(text):
        return joined(schema.dataset(save("b.csv", text), labelled=False))["dense"]

    assert read("Oslo;1,250\n") == [[1.25]]
    assert read("town;price\nOslo;1.5\n") == [[1.5]]
    with pytest.raises(cleave.Error, match=r"got '1\.250'; pass --decimal"):
        read("town;price\nOslo;1.250\n")


def test_the_batches_do_not_depend_on_the_threads(tmp_path):
    cleave.write_click_logs(tmp_path / "a.tsv", 20_000)
    schema = cleave.Schema.infer(tmp_path / "a.tsv")
    frame = pd.read_csv(
        tmp_path / "a.tsv",
        sep="\t",
        names=["label", *schema.numeric, *schema.categorical],
        dtype=str,
    )
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=7000)

    def batches(name):
        return list(schema.dataset(tmp_path / name, batch_size=999, shuffle=5000).batches(1, 3))

    expected, cores = batches("a.tsv"), os.sched_getaffinity(0)
    np.testing.assert_equal(batches("a.parquet"), expected)
    os.sched_setaffinity(0, [min(cores)])
    try:
        np.testing.assert_equal([batches("a.tsv"), batches("a.parquet")], [expected] * 2)
    finally:
        os.sched_setaffinity(0, cores)


def test_samples_of_very_different_lengths_survive_the_shuffle(save):
    random = np.random.default_rng(0)
    notes = ["n" * int(size) for size in random.pareto(0.8, 3000).clip(1, 20_000)]
    path = save(
        "a.csv", "label,n,note\n" + "".join(f"{i % 2},{i},{note}\n" for i, note in enumerate(notes))
    )
    schema = cleave.Schema.infer(path, numeric="n", ignore="note", scaling="none")
    (feed,) = schema.dataset(path, batch_size=3000, shuffle=1000, keep="note")
    order = feed["dense"][:, 0].astype(int).tolist()
    assert sorted(order) == list(range(3000))
    assert feed["keep"] == [[notes[i] for i in order]]


@pytest.mark.parametrize("line", ["{},{}\n", "{},s,{}\n"])
@pytest.mark.parametrize("gap", [1, 5, 3000])
def test_a_quote_that_closes_no_cell_swallows_nothing(save, line, gap):
    queries = [{300: '"x', 300 + gap: '5" tv'}.get(i, "q") for i in range(4000)]
    text = line.format("query", "click") + "".join(
        line.format(q, i % 2) for i, q in enumerate(queries)
    )
    assert [row[0] for row in inferred(save("a.csv", text))["ids"]] == cleave.hash(
        queries, "query"
    ).tolist()


def test_a_quoted_cell_of_two_lines_in_each_row_between_tabs(save):
    frame = pd.DataFrame({"x": [1.5, 2.5] * 5, "note": ["a\nb", "c\nd"] * 5, "label": [0, 1] * 5})
    assert inferred(save("a.tsv", frame.to_csv(sep="\t", index=False))) == inferred(frame)


@pytest.mark.parametrize("columns", [["town"], ["town", "user"]])
@pytest.mark.parametrize("index", [False, True])
def test_a_narrow_file_is_scored_with_or_without_its_index(save, columns, index):
    frame = pd.DataFrame({"town": ["New York", "Los Angeles"], "user": ["a", "b"], "label": [0, 1]})
    schema = cleave.Schema.infer(save("a.csv", frame[[*columns, "label"]].to_csv(index=False)))
    path = save("b.csv", frame[columns].to_csv(index=index))
    assert joined(schema.dataset(path, labelled=False)) == joined(
        schema.dataset(frame, labelled=False)
    )


def test_keys_that_differ_only_in_case_are_not_merged(save):
    with pytest.raises(cleave.Error, match="both 't' and 'T'"):
        inferred(save("a.jsonl", '{"label": 1, "t": "a", "T": 0.5}\n'))
    assert len(cleave.Schema.infer(save("a.vw", "1 |a x |A y\n-1 |A z\n")).lists) == 2
