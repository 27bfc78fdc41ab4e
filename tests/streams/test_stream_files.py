"""Training on the files that appear and grow in a folder."""

import gzip
import io
import itertools
import os
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import log_loss, roc_auc_score

import cleave
from cleave import nn, optim
from support.command import wait_until
from support.jobs import in_thread
from support.streams import (
    as_csv,
    as_json,
    assert_each_once,
    counting_model,
    following,
    numbered,
    publish,
    saved_marks,
)


@pytest.fixture
def logs(tmp_path):
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs"


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def append(path, text):
    with path.open("ab") as file:
        file.write(text.encode() if isinstance(text, str) else text)


def make_old(path):
    os.utime(path, (time.time() - 3600,) * 2)


def as_parquet(numbers):
    stored = io.BytesIO()
    pd.DataFrame({"n": list(numbers), "kind": "view"}).to_parquet(stored)
    return stored.getvalue()


def click_model():
    with cleave.Program(seed=3) as program:
        rows = nn.lookup(cleave.table("emb", dim=4), cleave.input("ids", [None, 1], "int64"))
        x = nn.concat([nn.flatten(rows), cleave.input("dense", [None, 1])], axis=1)
        logit, label = nn.linear(x, 1, name="out"), cleave.input("label", [None, 1])
        nn.auc(logit, label, name="auc")
        loss = nn.mean(nn.sigmoid_cross_entropy(logit, label), name="loss")
        optim.Adagrad(0.3).minimize(loss)
    return program


def clicks(rows):
    random = np.random.default_rng(0)
    user, price = random.integers(0, 30, rows), random.integers(-8, 8, rows) / 4
    click = random.random(rows) < 1 / (1 + np.exp(-price - user % 3 + 1))
    return pd.DataFrame({"user": user, "price": price, "click": click.astype(int)})


def by_hand(frame, size):
    """The logit of each sample before it is learnt, and what then holds the weights."""
    program, executor, logits = click_model(), cleave.Executor(), []
    for first in range(0, len(frame), size):
        part = frame[first : first + size]
        feed = {"ids": part[["user"]], "dense": part[["price"]], "label": part[["click"]]}
        feed = {name: value.to_numpy() for name, value in feed.items()}
        logits.append(executor.run(program, feed, ["out"])["out"])
    return np.concatenate(logits).ravel(), lambda *what: executor.read(program, *what)


def click_stream(logs, size):
    inputs = {"ids": "user", "dense": "price", "label": "click"}
    return cleave.dataset(logs, inputs=inputs, ids="user", batch_size=size, follow=True)


def test_files_of_any_format_give_the_weights_of_a_local_run_across_restarts(logs, run):
    frame = clicks(1000)
    frame[:300].to_csv(logs / "a.csv", index=False)
    frame[300:520].to_csv(logs / "b.tsv.gz", index=False, sep="\t")
    frame[520:800].to_parquet(logs / "c.parquet")
    frame[800:].to_json(logs / "d.jsonl", orient="records", lines=True)
    for max_steps in (3, 7, 11, 14, 16):  # each within another file, and then the last 40 samples
        with cleave.Trainer(click_model(), checkpoint_dir=run) as trainer:
            assert trainer.train(click_stream(logs, 64), max_steps=max_steps).stopped
    checkpoint, (_, read) = cleave.Checkpoint(run), by_hand(frame, 64)
    assert checkpoint.samples == 1000
    assert_allclose(checkpoint.read("out.weight"), read("out.weight"), atol=1e-6)
    assert_allclose(checkpoint.read("emb", range(30)), read("emb", range(30)), atol=1e-6)


def test_metrics_are_of_the_latest_samples_before_they_were_learnt(logs):
    frame, events = clicks(2000), []
    frame.to_csv(logs / "a.csv", index=False)
    with cleave.Trainer(click_model()) as trainer:
        options = {"on_event": events.append, "report_seconds": 0, "window": 500}
        trainer.train(click_stream(logs, 100), max_steps=20, **options)
    logits, _ = by_hand(frame, 100)
    assert [(event.kind, event.step) for event in events] == [("progress", n) for n in range(1, 21)]
    for event in events:
        window = slice(max(event.samples - 500, 0), event.samples)
        labels, scores = frame["click"][window], 1 / (1 + np.exp(-logits[window]))
        assert event.metrics["loss"] == pytest.approx(log_loss(labels, scores), abs=1e-5)
        assert event.metrics["auc"] == pytest.approx(roc_auc_score(labels, scores), abs=1e-3)


def test_a_few_events_are_saved_soon_and_only_once(logs, run):
    publish(logs / "0.csv", as_csv([0]))
    with following(numbered(logs, batch_size=1000), run) as saves:
        saves(1)
        delays = []
        for n in range(1, 4):
            start = time.monotonic()
            publish(logs / f"{n}.csv", as_csv([n]))
            saves(n + 1)
            delays.append(time.monotonic() - start)
        latest = cleave.Checkpoint(run).path
        time.sleep(1.5)
        assert cleave.Checkpoint(run).path == latest
    assert cleave.Checkpoint(run).path == latest
    assert min(delays) < 1.5
    assert_each_once(run, range(4))


def test_checkpoint_seconds_holds_while_the_stream_is_idle(logs, run):
    publish(logs / "0.csv", as_csv(range(5)))
    start = time.monotonic()
    with following(numbered(logs), run, checkpoint_seconds=1.5) as saves:
        saves(5)
        assert time.monotonic() - start >= 1.5


def test_late_names_are_read_and_drafts_are_not(logs, run):
    publish(logs / "m.csv", as_csv(range(3)))
    with following(numbered(logs), run) as saves:
        for name in ("z.csv.tmp", ".z.csv", "_SUCCESS", "z.csv.part"):
            (logs / name).write_text(as_csv([99]))
        (logs / "empty.csv").touch()
        saves(3)
        publish(logs / "a.csv", as_csv([3]))
        publish(logs / "day=2" / "a.jsonl", "\n".join(as_json([4])) + "\n")
        (logs / "z.csv.tmp").rename(logs / "z.csv")
        saves(6)
    assert_each_once(run, [0, 1, 2, 3, 4, 99])


@pytest.mark.parametrize("end", [pytest.param("\n", marks=pytest.mark.large), "\r\n"])
def test_a_file_that_grows_is_read_in_whole_lines_also_after_a_restart(logs, run, end):
    path, text = logs / "a.csv", as_csv(range(100, 106), f"n,kind{end}", end)
    # Within a number, and just before the end of a line's end.
    first, second = text.index("102") + 2, text.index("104") - 1
    path.write_text(text[:first], newline="")
    with following(numbered(logs), run) as saves:
        saves(2)
        append(path, text[first:second])
        saves(3)
        append(path, text[second : second + 9 + len(end)])
        saves(5)
    with following(numbered(logs), run) as saves:
        append(path, text[second + 9 + len(end) :])
        saves(6)
    assert_each_once(run, range(100, 106))


def test_more_files_can_grow_than_are_kept_open(logs, run):
    paths = [logs / f"{n}.csv" for n in range(300)]
    for n, path in enumerate(paths):
        path.write_text(as_csv([n]))
    with following(numbered(logs), run) as saves:
        saves(300)
        for n, path in enumerate(paths):
            append(path, as_csv([300 + n], header=""))
        saves(600)
    assert_each_once(run, range(600))


def test_half_written_files_are_waited_for_while_others_go_on(logs, run, capfd):
    whole = {
        logs / "a.parquet": as_parquet(range(10)),
        logs / "b.csv.gz": gzip.compress(as_csv(range(10, 20)).encode()),
    }
    for path, stored in whole.items():
        path.write_bytes(stored[: len(stored) // 2])
    publish(logs / "c.csv", as_csv([20]))
    with following(numbered(logs), run) as saves:
        saves(1)
        wait_until(lambda: "b.csv.gz is cut short" in capfd.readouterr().err, 10)
        for path, stored in whole.items():
            append(path, stored[len(stored) // 2 :])
        saves(21)
    assert_each_once(run, range(21))


def test_a_file_at_rest_gives_its_last_line_with_no_end_or_else_its_error(logs, run):
    publish(logs / "a.csv", as_csv(range(3)).rstrip())
    make_old(logs / "a.csv")
    with (
        pytest.raises(cleave.Error, match=r"b\.csv has no column 'n'"),
        following(numbered(logs), run) as saves,
    ):
        saves(3)
        (logs / ".b.csv").write_text("user,price\nu1,2\n")
        make_old(logs / ".b.csv")
        (logs / ".b.csv").rename(logs / "b.csv")
        saves(4)
    assert_each_once(run, range(3))


def test_a_rewritten_file_is_an_error_until_it_is_renamed(logs, run):
    publish(logs / "a.csv", as_csv(range(3)))
    with following(numbered(logs), run) as saves:
        saves(3)
    publish(logs / "a.csv", as_csv(range(3, 6)))  # of the same size
    with (
        pytest.raises(cleave.Error, match=r"a\.csv was replaced or rewritten .* up to line 4"),
        following(numbered(logs), run) as saves,
    ):
        saves(6)
    (logs / "a.csv").rename(logs / "b.csv")
    with following(numbered(logs), run) as saves:
        saves(6)
    assert_each_once(run, range(6))


def test_removed_files_leave_the_checkpoint_and_unfinished_ones_are_reported(
    logs, run, capfd, monkeypatch
):
    monkeypatch.setenv("CLEAVE_GONE_SECONDS", "0")
    publish(logs / "a.csv", as_csv(range(3)))
    publish(logs / "b.csv", as_csv(range(3, 9)))
    with cleave.Trainer(counting_model(), checkpoint_dir=run) as trainer:
        trainer.train(numbered(logs, batch_size=5), max_steps=1)
    assert {name: mark["offset"] for name, mark in saved_marks(run).items()} == {
        "logs/a.csv": 4,
        "logs/b.csv": 3,
    }
    for name in ("a.csv", "b.csv"):
        (logs / name).unlink()
    publish(logs / "c.csv", as_csv([9]))
    with following(numbered(logs), run) as saves:
        saves(6)
    assert list(saved_marks(run)) == ["logs/c.csv"]
    (warning,) = capfd.readouterr().err.splitlines()
    assert "b.csv is gone, and whatever it had after line 3 was not trained on" in warning


def test_a_bad_line_stops_the_job_before_its_batch_or_is_skipped(logs, run, capfd):
    publish(logs / "a.csv", as_csv([0, 1, 2, "oops", 3, 4]))
    with (
        pytest.raises(cleave.Error, match=r"a\.csv, line 5, column 1 .*--skip-bad-lines"),
        following(numbered(logs, batch_size=2), run) as saves,
    ):
        saves(5)
    assert_each_once(run, range(2))
    data = numbered(logs, batch_size=2, skip_bad_lines=True)
    with following(data, run) as saves:
        saves(5)
    assert_each_once(run, range(5))
    assert data.skipped == 1
    assert "Bad lines skipped so far: 1" in capfd.readouterr().err


def test_a_batch_that_is_skipped_for_a_nan_still_moves_the_marks(logs, run):
    def spoil_the_first(feed):
        return feed | {"dense": feed["dense"] * (np.nan if next(count) == 0 else 1)}

    clicks(10).to_csv(logs / "a.csv", index=False)
    clicks(10).to_csv(logs / "b.csv", index=False)
    count = itertools.count()
    data = click_stream(logs, 10).map(spoil_the_first)
    with following(data, run, click_model(), skip_non_finite=True) as saves:
        saves(10)
    assert [mark["offset"] for mark in saved_marks(run).values()] == [11, 11]


def test_a_small_json_file_may_lack_a_key_and_a_new_key_is_reported(logs, capfd):
    clicks(1000).to_json(logs / "a.jsonl", orient="records", lines=True)
    schema = cleave.Schema.infer(logs, label="click", numeric="price", follow=True)
    batches = iter(schema.dataset(logs, follow=True, batch_size=1000))
    assert len(next(batches)["label"]) == 1000
    publish(logs / "b.jsonl", '{"user": 7, "click": 1}\n')
    assert_array_equal(next(batches)["dense"][:, schema.numeric.index("price")], [0])
    append(logs / "b.jsonl", '{"user": 7, "click": 1, "city": "Oslo"}\n')
    next(batches)
    assert "has a new column 'city', which is ignored" in capfd.readouterr().err


def test_another_folder_starts_at_its_beginning_and_says_so(logs, run, tmp_path, capfd):
    publish(logs / "a.csv", as_csv([0]))
    publish(tmp_path / "other" / "a.csv", as_csv([1]))
    for samples, folder in enumerate((logs, tmp_path / "other"), 1):
        with following(numbered(folder), run) as saves:
            saves(samples)
    assert "has followed another stream" in capfd.readouterr().err
    publish(logs / "b.csv", as_csv([2]))
    with following(numbered(f"{logs}/../logs/"), run) as saves:
        saves(3)
    assert_each_once(run, range(3))


def test_what_needs_an_end_is_refused(logs):
    publish(logs / "a.csv", as_csv(range(3)))
    with cleave.Trainer(counting_model()) as trainer:
        refusals = {
            "cannot be evaluated": lambda: trainer.evaluate(numbered(logs)),
            "a stream has no end": lambda: trainer.predict(numbered(logs), ["loss"]),
            "takes no epochs": lambda: trainer.train(numbered(logs), epochs=2),
            "window must be 1 or more": lambda: trainer.train(numbered(logs), window=0),
            "takes no shuffle": lambda: numbered(logs, shuffle=True),
            "nothing: no such file or folder": lambda: numbered(logs / "nothing"),
            "cannot follow '-'": lambda: numbered("-"),
            "a table does not grow": lambda: numbered(pd.DataFrame({"n": [1]})),
        }
        for cause, call in refusals.items():
            with pytest.raises(cleave.Error, match=cause):
                call()


def test_a_header_alone_is_no_first_event(logs):
    for name in ("a.csv", "b.csv"):
        publish(logs / name, as_csv([]))
    opening = in_thread(numbered, logs)
    time.sleep(0.3)
    assert not opening.done()
    append(logs / "b.csv", as_csv([7], header=""))
    assert_array_equal(next(iter(opening.result(10)))["n"], [[7]])


def numbers_up_to(last, batches):
    numbers = []
    while last not in numbers[-1:]:
        numbers += next(batches)["n"].ravel().tolist()
    return numbers


@pytest.mark.parametrize("age", [29, 3600])
def test_a_line_that_was_finished_behind_a_backlog_is_read_whole(logs, age):
    backlog = 1_500_000  # more than is read ahead
    (logs / "a.csv").write_text("kind,n\n" + "view,1\n" * backlog)
    (logs / "b.csv").write_text("kind,n\nview,2\nview,3")
    data = numbered(logs, batch_size=1000)
    os.utime(logs / "b.csv", (time.time() - age,) * 2)
    batches = iter(data)
    first = len(next(batches)["n"])
    append(logs / "b.csv", "4\nview,5\n")
    time.sleep(1.1 if age < 30 else 0)
    assert numbers_up_to(5, batches)[backlog - first :] == [2, 34, 5]


def test_a_folder_that_is_away_for_a_moment_keeps_its_marks(logs, run, tmp_path):
    publish(logs / "day" / "a.csv", as_csv(range(3)))
    with following(numbered(logs), run) as saves:
        saves(3)
        (logs / "day").rename(tmp_path / "away")
        publish(logs / "b.csv", as_csv([3]))
        saves(4)
        (tmp_path / "away").rename(logs / "day")
        publish(logs / "e.csv", as_csv([4]))
        saves(5)
    assert_each_once(run, range(5))


@pytest.mark.parametrize("pattern", ["", "/*", "/*/", "/*/*.csv"])
def test_drafts_are_passed_over_at_any_depth_below_the_given_path(tmp_path, pattern):
    logs = tmp_path / "_logs.tmp"
    for name in ("day1.tmp/p.csv", "_temporary/p.csv", "_a.csv", "day2/_p.csv", "day2/h~/p.csv"):
        publish(logs / name, as_csv([1]))
    publish(logs / "day3" / "p.csv", as_csv([2]))
    assert numbers_up_to(2, iter(numbered(f"{logs}{pattern}"))) == [2]


def test_many_growing_files_are_not_read_again(logs):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    paths = [logs / f"{n:02}.csv" for n in range(40)]
    for n, path in enumerate(paths):
        path.write_text("n,kind\n" + f"99,{'x' * 1000}\n" * 500 + f"{n},view\n")
    batches = iter(numbered(logs, batch_size=1000))
    numbers_up_to(39, batches)
    before = bytes_read()
    for n, path in enumerate(paths):
        append(path, as_csv([100 + n], header=""))
    count = 0
    while count < len(paths):
        count += len(next(batches)["n"])
    assert bytes_read() - before < sum(path.stat().st_size for path in paths) / 4
