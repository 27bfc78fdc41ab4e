"""Logs that are renamed while they are followed."""

import pytest

import cleave
from support.streams import (
    as_csv,
    assert_each_once,
    counting_model,
    following,
    numbered,
    publish,
    saved_marks,
)


@pytest.fixture
def log(tmp_path):
    publish(tmp_path / "logs" / "app.csv", as_csv(range(3)))
    return tmp_path / "logs" / "app.csv"


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def rotate(log, last, new):
    """Adds a last event, and keeps two old logs."""
    with log.open("a") as file:
        file.write(as_csv([last], header=""))
    if (first := log.with_name("app.csv.1")).exists():
        first.rename(log.with_name("app.csv.2"))
    log.rename(first)
    log.write_text(as_csv(new))


def test_a_renamed_file_goes_on_from_its_mark(log, run, capfd):
    with following(numbered(log.parent), run) as saves:
        saves(3)
        log.rename(log.with_name("other.csv"))
        publish(log.with_name("z.csv"), as_csv([3]))
        saves(4)
    assert_each_once(run, range(4))
    assert list(saved_marks(run)) == ["logs/other.csv", "logs/z.csv"]
    assert not capfd.readouterr().err


def test_a_chain_is_rotated_while_the_job_runs_and_while_it_is_down(log, run):
    with following(numbered(log.parent), run) as saves:
        saves(3)
        for last in (3, 6, 9):
            rotate(log, last, [last + 1, last + 2])
            saves(last + 3)
    rotate(log, 12, [13])
    with following(numbered(log.parent), run) as saves:
        saves(14)
    assert_each_once(run, range(14))

    # After two rotations, app.csv.1 holds new data, and its old content is nowhere.
    rotate(log, 14, [15])
    rotate(log, 16, [17])
    with (
        pytest.raises(cleave.Error, match=r"app\.csv\.1 was replaced or rewritten"),
        following(numbered(log.parent), run) as saves,
    ):
        saves(18)


def test_the_marks_of_a_rotation_are_saved_together(log, run):
    def train_up_to(step):
        with cleave.Trainer(counting_model(), checkpoint_dir=run) as trainer:
            trainer.train(numbered(log.parent, batch_size=1), max_steps=step)
        return {name: mark["offset"] for name, mark in saved_marks(run).items()}

    train_up_to(2)
    rotate(log, 3, [4])
    assert train_up_to(3) == {"logs/app.csv.1": 4}
    assert train_up_to(5) == {"logs/app.csv": 2, "logs/app.csv.1": 5}
    assert_each_once(run, range(5))


def test_a_log_that_is_rotated_in_the_middle_of_a_backlog_is_read_once(log):
    backlog = 1_500_000  # more than is read ahead
    log.write_text("n,kind\n" + "1,view\n" * backlog)
    publish(log.with_name(".new"), "n,kind\n" + "2,view\n" * backlog + "3,view\n")
    batches = iter(numbered(log.parent, batch_size=10_000))
    numbers = next(batches)["n"].ravel().tolist()
    log.rename(log.with_name("app.csv-20240531"))
    log.with_name(".new").rename(log)
    while numbers[-1] != 3:
        numbers += next(batches)["n"].ravel().tolist()
    assert (numbers.count(1), numbers.count(2)) == (backlog, backlog)
