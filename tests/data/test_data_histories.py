"""Logs of events, in each form, and the rows that sequence models learn from."""

import collections
import itertools

import numpy as np
import pandas as pd
import pytest

import cleave
from cleave import models

EXPECTED = {"ann": ["tea", "jam", "7"], "bob": ["7", "tea"]}
EVENTS = [("ann", "7", 3), ("bob", "7", 1), ("ann", "tea", 1), ("ann", "jam", 2), ("bob", "tea", 1)]


def lists_of(log):
    items = log.items.to_pylist()
    return {
        user: [items[place] for place in log.events[start:end]]
        for user, start, end in zip(log.users.to_pylist(), log.starts, log.ends, strict=True)
    }


def read(folder, text, **options):
    (folder / "log.txt").write_text(text)
    return cleave.Histories.read(folder / "log.txt", **options)


@pytest.mark.parametrize(
    "times",
    [
        [-5, 9, 10],
        [0.25, 1, 1.5],
        [1_700_000_000_001, 1_700_000_000_002, 1_700_000_000_010],
        ["2024-05-01", "2024-05-01 09:00:00.5", "2024-05-01T09:00:01"],
        ["13/01/2024", "01/02/2024", "02/02/2024"],
    ],
)
def test_events_are_put_in_the_order_of_time_and_else_of_the_file(tmp_path, times):
    lines = [f"{times[when - 1]},x,{item},{user}" for user, item, when in EVENTS]
    log = read(tmp_path, "\n".join(["Timestamp,other,movieId,user_id", *lines]))

    assert lists_of(log) == EXPECTED
    assert log.columns == ("user_id", "movieId", "Timestamp")
    assert log.item_ids.tolist() == cleave.hash(log.items.to_pylist(), "item").tolist()


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("ann tea jam 7\r\n\r\nbob  7 tea \r\n", {}),
        ("user,items\nann,tea|jam|7\nbob,7|tea\n", {}),
        ('{"user": "ann", "item": ["tea", "jam", 7]}\n{"user": "bob", "item": [7, "tea"]}', {}),
        ("who;what\nann;tea\nbob;7\nann;jam\nann;7.0\nbob;tea\n", {"user": "who", "item": "what"}),
        ("\n".join(f"{u} {i} {t}" for u, i, t in EVENTS), {"user": 1, "item": 2, "time": "last"}),
    ],
)
def test_each_form_gives_the_same_histories(tmp_path, text, options):
    log = read(tmp_path, text, **options)
    assert lists_of(log) == EXPECTED
    assert log.user_ids.tolist() == cleave.hash(["ann", "bob"], "user").tolist()


def test_a_large_frame_is_sorted_as_pandas_does_and_is_saved_whole(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(3000, size=(40_000, 3)), columns=["user", "item", "time"])
    frame["time"] = pd.to_datetime(frame["time"] // 100, unit="h")
    ordered = (
        frame.drop_duplicates()
        .sort_values("time", kind="stable")
        .astype(str)
        .groupby("user")["item"]
    )
    expected = ordered.agg(list).to_dict()

    log = cleave.Histories.read(frame)
    log.without_last(2).save(tmp_path / "users", tmp_path / "items")

    assert lists_of(log) == expected
    earlier = {user: items[:-2] or items[:1] for user, items in expected.items()}
    assert lists_of(cleave.Histories.load(tmp_path / "users", tmp_path / "items")) == earlier


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (",tea,2", "line 3: the user is missing"),
        ("ann,,2", "line 3: the item is missing"),
        ("ann,tea,", r"line 3, column 3 \(time\): the time is missing"),
        ("ann,tea,soon", "'soon' is not a date or a time"),
    ],
)
def test_a_bad_event_is_named_or_skipped(tmp_path, line, complaint):
    text = f"user,item,time\nann,jam,1\n{line}\nbob,jam,3\n"
    with pytest.raises(cleave.Error, match=complaint):
        read(tmp_path, text)
    log = read(tmp_path, text, skip_bad_lines=True)
    assert (lists_of(log), log.skipped) == ({"ann": ["jam"], "bob": ["jam"]}, 1)


@pytest.mark.parametrize(
    ("text", "options", "complaint"),
    [
        ("1 2 3\n1 4 5\n", {}, "is the user with --user"),
        ("user,thing\na,b\n", {}, "is the item with --item. Its columns are user, thing"),
        ("user,item\na,b\n", {"time": "when"}, "has no column 'when'"),
        ("user,item\na,b\n", {"time": "user"}, "'user' is given two roles"),
    ],
)
def test_columns_that_cannot_be_found_are_asked_for(tmp_path, text, options, complaint):
    with pytest.raises(cleave.Error, match=complaint):
        read(tmp_path, text, **options)


@pytest.mark.parametrize("width", [2, 5, 50])
def test_each_event_is_learnt_once_after_the_events_before_it(width):
    lengths = np.random.default_rng(0).geometric(0.1, size=300)
    users = np.repeat(np.arange(300), lengths)
    log = cleave.Histories.read({"user": users, "item": np.arange(len(users))})
    number_of = dict(zip(log.item_ids.tolist(), itertools.count()))

    (rows,) = log.dataset(models.sasrec(history=width), batch_size=10_000)

    learnt = collections.Counter()
    for history, labels in zip(rows["history"].tolist(), rows["label"].tolist(), strict=True):
        assert history[0] == 0
        run = []
        for item, label in zip(history, labels, strict=True):
            run = [*run, number_of[item]] if item else []
            if label:
                event = number_of[label]
                learnt[event] += 1
                assert run == list(range(event - len(run), event))
                assert set(users[run]) <= {users[event]}
                assert run or event == 0 or users[event - 1] != users[event]
    assert learnt == dict.fromkeys(range(len(users)), 1)
    if width == 50:
        assert rows["label"].size < 1.05 * len(users)
