"""`cleave train` on a stream."""

import json
import os
import signal

import pytest
from numpy.testing import assert_array_equal

import cleave
from cleave.cli import main
from support.broker import Broker
from support.command import Command, cleave_command
from support.jobs import ProcessJob
from support.streams import publish, saved_samples

SMALL = ("--model", "fm", "--dim", 2, "--json")


@pytest.fixture
def days(tmp_path):
    """The text of three files, each of 1,024 clicks."""
    path = tmp_path / "all.tsv"
    cleave.write_click_logs(path, rows=3 * 1024, seed=0)
    lines = path.read_text().splitlines(keepends=True)
    return ["".join(lines[first : first + 1024]) for first in range(0, len(lines), 1024)]


def until_saved(command, run, samples):
    command.running_until(lambda: saved_samples(run / "checkpoint") >= samples)


def test_a_run_survives_a_kill_serves_meanwhile_and_stops_cleanly(tmp_path, days, capfd):
    logs, run = tmp_path / "logs", tmp_path / "run"
    logs.mkdir()
    call = ("train", "--data", logs, "--follow", "--out", run, *SMALL)
    with Command(*call) as command:
        command.running_until(lambda: "waiting for the first events of" in command.stderr)
        publish(logs / "0.tsv", days[0])
        until_saved(command, run, 1024)
        assert main(["predict", str(run), "--data", str(logs)]) == 0
        assert len(capfd.readouterr().out.splitlines()) == 1024
        publish(logs / "1.tsv", days[1])
    schema = (run / "schema.json").read_text()
    publish(logs / "2.tsv", days[2])
    with Command(*call, "--test", logs / "0.tsv") as command:
        until_saved(command, run, 3072)
        command.process.send_signal(signal.SIGINT)
        result = command.finish().json
    assert result == json.loads((run / "result.json").read_text())
    assert (result["samples"], result["steps"]) == (3072, 12)
    assert result["recent_loss"] > result["test_loss"] > 0
    assert (run / "schema.json").read_text() == schema
    assert (run / "curves.png").exists()

    saved = cleave.Checkpoint(run / "checkpoint")
    with cleave.Trainer(saved.program) as trainer:
        trainer.train(cleave.Schema.from_json(schema).dataset(logs))
        for name in saved.names:
            ids = saved.ids(name) if saved.program[name].kind == "table" else None
            assert_array_equal(saved.read(name, ids), trainer.read(name, ids), name)


def test_sigterm_makes_a_last_save_of_a_launched_job_on_a_topic(tmp_path, days):
    run = tmp_path / "run"
    with Broker(partitions=2) as broker:
        broker.send("".join(days).splitlines())
        call = ("train", "--data", broker.url, "--out", run, "--trainers", 2, *SMALL)
        with Command(*call, "--checkpoint-seconds", 1000) as command:
            metrics = run / "metrics.jsonl"
            command.running_until(lambda: metrics.exists() and ": 3072," in metrics.read_text())
            assert saved_samples(run / "checkpoint") == 0
            command.process.send_signal(signal.SIGTERM)
            assert command.finish().json["samples"] == 3072
    assert saved_samples(run / "checkpoint") == 3072


@pytest.mark.large
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_restarts_go_on_with_a_stream(tmp_path, days, mode):
    logs, run = tmp_path / "logs", tmp_path / "run"
    publish(logs / "0.tsv", days[0])
    processes = ("--trainers", 2, "--restarts", 1, "--mode", mode)
    with Command("train", "--data", logs, "--follow", "--out", run, *processes, *SMALL) as command:
        until_saved(command, run, 1024)
        publish(logs / "1.tsv", days[1])
        os.kill(command.roles()["pserver 0"], signal.SIGKILL)
        publish(logs / "2.tsv", days[2])
        until_saved(command, run, 3072)
        command.process.send_signal(signal.SIGINT)
        assert command.finish().json["samples"] == 3072


def test_the_trainers_of_a_cluster_share_one_schema(tmp_path, days):
    logs, run = tmp_path / "logs", tmp_path / "run"
    publish(logs / "0.tsv", days[0])
    call = ("train", "--data", logs, "--follow", "--out", run, *SMALL)
    with ProcessJob(tmp_path, pservers=1) as job:
        job.all_pservers()
        with Command(*call, env=job.environment | {"CLEAVE_RANK": "0"}) as first:
            first.running_until((run / "schema.json").exists)
            publish(logs / "1.tsv", days[1])
            with Command(*call, env=job.environment | {"CLEAVE_RANK": "1"}) as second:
                until_saved(second, run, 2048)
                second.process.send_signal(signal.SIGTERM)
                second.finish()
            assert first.finish().json["samples"] == 2048


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--follow --epochs 2", "--epochs is not for a stream"),
        ("--follow --patience 2", "--patience is not for a stream"),
        ("--follow --test-fraction 0.1", "--test-fraction is not for a stream"),
        ("--follow --user u --item i --time t", "cannot be a stream"),
        ("--window 10", "--window is for a stream"),
    ],
)
def test_options_that_need_an_end_are_refused(tmp_path, options, cause, capfd):
    assert main(["train", "--data", str(tmp_path), *options.split()]) == 2
    assert cause in capfd.readouterr().err


def test_only_training_takes_a_topic(tmp_path):
    with Broker() as broker:
        command = cleave_command("predict", tmp_path, "--data", broker.url, status=2)
        assert "can only be trained on" in command.stderr


def test_a_short_stream_is_counted_without_its_header_and_has_no_percentage(tmp_path, capfd):
    publish(tmp_path / "a.csv", "user,click\n" + "".join(f"u{n % 3},{n % 2}\n" for n in range(20)))
    call = ("train", "--data", tmp_path, "--follow", "--max-steps", 1, *SMALL)
    assert main(list(map(str, call))) == 0
    messages = capfd.readouterr().err
    assert "has only 20 events so far" in messages
    assert "following" in messages
    assert "%|" not in messages
