"""Lists, vectors and maps, as people write them."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import cleave
from cleave import models
from support.feeds import inferred, joined


def csv_of(save, cells, name="seen"):
    frame = pd.DataFrame({"label": [i % 2 for i in range(len(cells))], "x": 1.5, name: cells})
    return save("a.csv", frame.to_csv(index=False))


def ids(*lists, column="seen"):
    return [cleave.hash(each, column).tolist() for each in lists]


SPELLINGS = [
    *(
        "1001|1003",
        "1001^1003",
        "1001, 1003",
        "1001; 1003",
        "1001 1003",
        "1001|1003|",
        "1001||1003",
        "1001\0021003",
    ),
    *("[1001, 1003]", "[1001\n 1003]", "[1001. 1003.]", "['1001' '1003']", '["1001","1003"]'),
    *("(1001, 1003)", "{1001,1003}", "[np.int64(1001), np.int64(1003)]", "[1001.0, nan, 1003.0]"),
]


@pytest.mark.parametrize("cell", SPELLINGS)
def test_a_list_reads_the_same_however_it_is_written(save, cell):
    path = csv_of(save, [cell, "[7]" if cell[0] == "[" else "7"])
    typed = pa.table({"label": [0, 1], "x": [1.5, 1.5], "seen": [[1001, 1003], [7]]})
    assert inferred(path)["seen"] == ids([1001, 1003], [7])
    assert joined(cleave.Schema.infer(typed).dataset(path))["seen"] == ids([1001, 1003], [7])
    assert joined(cleave.Schema.infer(path).dataset(typed))["seen"] == ids([1001, 1003], [7])


def test_one_cell_shows_that_commas_are_no_decimal_marks(save):
    cells = ["4,5"] * 20 + ["6", "7,8,9"]
    assert inferred(csv_of(save, cells))["seen"] == ids(*(cell.split(",") for cell in cells))


def test_a_separator_that_entries_hold_does_not_cut_them(save):
    typed = pa.table({"label": [0, 1], "x": [1, 2], "seen": [["New York", "a, b"], ["c"]]})
    samples = joined(cleave.Schema.infer(typed).dataset(csv_of(save, ["New York", "a, b|c"])))
    assert samples["seen"] == ids(["New York"], ["a, b", "c"])


def test_an_array_that_numpy_cut_short_is_a_bad_line(save):
    with pytest.raises(cleave.Error, match=r"line 2, column 3 \(seen\): the list was cut short"):
        inferred(csv_of(save, [str(np.arange(2000)), "[1 2]"]))


@pytest.mark.parametrize(
    "cell",
    [
        "a:0.25|b:2",
        "a:0.25 b:2",
        "{'a': 0.25, 'b': 2}",
        "[('a', 0.25), ('b', 2)]",
        '[["a",0.25],["b",2]]',
    ],
)
def test_weighted_lists(save, cell):
    samples = inferred(csv_of(save, [cell, cell, ""]))
    assert samples["seen"] == ids(["a", "b"], ["a", "b"], [])
    assert samples["seen.weights"] == [[0.25, 2], [0.25, 2], []]


def test_whole_numbers_after_a_colon_belong_to_the_category(save):
    assert inferred(csv_of(save, ["color:3|size:2", "color:1"]))["seen"] == ids(
        ["color:3", "size:2"], ["color:1"]
    )


@pytest.mark.parametrize("pad", [0, -1, 0.0, None])
@pytest.mark.parametrize("left", [False, True])
def test_padding_is_dropped_from_either_side(pad, left):
    lists = [[11, 12, 13, 14], [15], [16, 17], []]
    padded = [
        [pad] * (4 - len(each)) * left + each + [pad] * (4 - len(each)) * (not left)
        for each in lists
    ]
    assert inferred({"label": [0, 1, 0, 1], "seen": padded})["seen"] == ids(*lists)


def test_an_id_of_0_among_others_is_no_padding():
    lists = [[0, 0, 5], [4, 0, 6], [3, 0]]
    assert inferred({"label": [0, 1, 0], "seen": lists})["seen"] == ids(*lists)


def test_din_learns_from_a_history_that_is_padded_on_the_right():
    random = np.random.default_rng(0)
    label = random.integers(2, size=2000)
    history = [
        (1000 + 2 * random.integers(10, size=random.integers(1, 30)) + y).tolist() for y in label
    ]
    data = {
        "label": label,
        "item": random.integers(1000, 1020, 2000),
        "seen": [each + [0] * (100 - len(each)) for each in history],
    }
    schema = cleave.Schema.infer(data, shared=[["item", "seen"]])
    with cleave.Trainer(models.din(models.Features.of(schema))) as trainer:
        trainer.train(schema.dataset(data), epochs=3)
        assert trainer.evaluate(schema.dataset(data))["auc"] > 0.95


@pytest.mark.parametrize(
    "write",
    [
        str,
        lambda v: str(np.array(v)),
        lambda v: " ".join(map(str, v)),
        lambda v: "|".join(map(str, v)),
    ],
)
@pytest.mark.parametrize(
    "vectors", [[[0.5, -1.0, 2e-5], [3.0, 0.0, 1.0]], [[0.0, 1.0, 0.0], [1.0, 0.0, 0.0]]]
)
def test_floats_of_a_fixed_length_are_a_vector(save, write, vectors):
    expected = np.float32([[1.5, *each] for each in vectors]).tolist()
    assert inferred(csv_of(save, list(map(write, vectors))))["dense"] == expected
    assert inferred({"label": [0, 1], "x": [1.5, 1.5], "seen": vectors})["dense"] == expected


def test_floats_of_many_lengths_are_reported_or_refused_in_training():
    data = {"label": [0, 1], "x": [1, 2], "dwell": [[0.5], [0.25, 1.5]]}
    assert "ignored, lists of numbers whose length varies (1): dwell" in str(
        cleave.Schema.infer(data)
    )
    with pytest.raises(cleave.Error, match="expected 2 numbers, got 1"):
        inferred(data, numeric="dwell")


def test_each_field_of_a_list_of_structs_is_a_list(save):
    seen = [[{"id": 4, "kind": "a"}, {"id": 5, "kind": "b"}], [{"id": 6, "kind": "a"}], []]
    frame = pd.DataFrame({"label": [0, 1, 0], "seen": seen})
    for data in (frame, save("a.jsonl", frame.to_json(orient="records", lines=True))):
        samples = inferred(data)
        assert samples["seen.id"] == ids([4, 5], [6], [], column="seen.id")
        assert samples["seen.kind"] == ids(["a", "b"], ["a"], [], column="seen.kind")


@pytest.mark.parametrize("model", sorted(set(models.MODELS) - {"mf"}))  # which takes no list
def test_a_list_can_have_any_name_that_a_model_has(model):
    lists = [["c", "d"], ["c"], []]
    label = [0.5, 2, 1] if model == "linear" else [0, 1, 0]
    labels = ["y", "z"] if model in ("mmoe", "ple", "esmm") else ["y"]
    data = {
        **dict.fromkeys(labels, label),
        "w": [1, 2, 1],
        "u": ["a", "b", "a"],
        "i": ["c", "d", "c"],
        "x": [1.5, 2, 3],
        "seen": lists,
    }

    def build(columns):
        schema = cleave.Schema.infer(columns, label=labels, weight="w", shared=[["i", "seen"]])
        return schema, models.build(model, models.Features.of(schema))

    names = {each.name for each in build(data)[1].vars} - {"seen"}
    for name in sorted(names | {"keep", "a@b", "two\nlines", "n" * 300}):
        schema, program = build(data | {name: lists})
        (feed,) = schema.dataset(data | {name: lists}).batches(program=program)
        assert feed[schema.lists[1]].tolist() == ids(*lists, column=name)


def test_a_program_of_ones_own_can_name_an_input_after_any_list():
    data = {"label": [0, 1], "query": [["a", "b"], ["c"]]}
    with cleave.Program() as program:
        cleave.input("query", [None, None], "int64")
    (feed,) = cleave.Schema.infer(data).dataset(data).batches(program=program)
    assert feed["query"].tolist() == ids(["a", "b"], ["c"], column="query")


def test_dicts_of_weights_are_a_map_in_a_frame_and_as_a_struct():
    frame = pd.DataFrame({"label": [0, 1] * 3, "seen": [{f"k{i}": 0.5 + i} for i in range(6)]})
    schema = cleave.Schema.infer(frame)
    for data in (frame, pa.Table.from_pandas(frame)):
        samples = joined(schema.dataset(data))
        assert samples["seen"] == ids(*([f"k{i}"] for i in range(6)))
        assert samples["seen.weights"] == [[0.5 + i] for i in range(6)]


@pytest.mark.parametrize("between", [", ", " "])
def test_text_whose_words_recur_though_its_cells_do_not_is_a_list(save, between):
    random = np.random.default_rng(0)
    lists = [[f"g{i}" for i in random.choice(30, 3)] for _ in range(300)]
    assert inferred(csv_of(save, [between.join(each) for each in lists]))["seen"] == ids(*lists)


def test_a_long_vector_does_not_drown_the_other_columns():
    vectors = np.random.default_rng(0).normal(size=(50, 256))
    dense = np.array(inferred({"label": [0, 1] * 25, "v": vectors}, scaling="auto")["dense"])
    assert (dense**2).sum(axis=1).mean() == pytest.approx(16)
