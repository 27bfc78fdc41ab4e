"""The command line, with its data and its run in an object store."""

import json
import signal

import numpy as np
import onnx
import pytest

import cleave
from cleave.cli import main
from support.command import Command, cleave_command, wait_until
from support.exactness import assert_identical
from support.serving import Server, events, predicted, train, write_lines

TRAIN = ("train", "--model", "fm", "--epochs", 2, "--json")


@pytest.fixture
def logs(store, tmp_path):
    """The same files are in the folder `logs`."""
    (tmp_path / "logs").mkdir()
    for day in range(2):
        cleave.write_click_logs(tmp_path / f"logs/{day}.tsv", rows=1000, seed=day)
    return store.upload(tmp_path / "logs", "logs")


@pytest.fixture
def run(capfd):
    def call(*arguments, status=0):
        try:
            ended_with = main(list(map(str, arguments)))
        except SystemExit as exit:
            ended_with = exit.code
        stdout, stderr = capfd.readouterr()
        assert ended_with == status, stderr
        return stderr if status else stdout

    return call


def weights(run_folder):
    save = cleave.Checkpoint(f"{run_folder}/checkpoint")
    variables = [var for var in save.program.vars if var.name in save.names]
    return {
        var.name: save.read(var, save.ids(var)) if var.kind == "table" else save.read(var)
        for var in variables
    }


def test_a_run_in_a_store_is_the_run_on_a_disk(store, logs, run, tmp_path):
    out = f"{store.url}/run"
    result = json.loads(run(*TRAIN, "--data", logs, "--out", out))
    run(*TRAIN, "--data", "logs", "--out", "local")
    assert_identical(weights(out), weights("local"))
    assert json.loads(store.get("run/result.json")) == result

    copy = store.download("run", tmp_path / "copy")
    assert {path.name for path in copy.iterdir()} == {
        p.name for p in (tmp_path / "local").iterdir()
    }
    assert (
        json.loads((copy / "metrics.jsonl").read_text().splitlines()[-1])["step"] == result["steps"]
    )
    assert b"loss/train" in next((copy / "tensorboard").iterdir()).read_bytes()
    predicted = run("predict", "local", "--data", "logs")
    assert run("predict", out, "--data", logs) == predicted == run("predict", copy, "--data", logs)

    scores = [json.loads(run("evaluate", at, "--data", logs, "--json")) for at in (out, "local")]
    assert scores[0]["auc"] == scores[1]["auc"]
    assert store.get("run/calibration.png").startswith(b"\x89PNG")
    assert run("export", out, f"{store.url}/model.onnx") == f"{store.url}/model.onnx\n"
    onnx.checker.check_model(onnx.load_from_string(store.get("model.onnx")))
    assert run("transpile", f"{out}/model.cleave") == run("transpile", "local/model.cleave")
    assert run("fold", out, f"{store.url}/alone").startswith(f"{store.url}/alone/")
    assert_identical(weights(f"{store.url}/alone"), weights("local"))

    run("train", "--data", logs, "--init-from", out, "--out", f"{store.url}/next")
    run("train", "--data", "logs", "--init-from", "local", "--out", "next")
    assert_identical(weights(f"{store.url}/next"), weights("next"))

    assert f"{out} holds another job" in run(*TRAIN, "--data", f"{logs}/0*", "--out", out, status=1)
    assert "is part of the run" in run("export", out, f"{out}/job.json", status=2)


def test_a_log_of_events_with_patience(store, run, tmp_path):
    items = np.random.default_rng(0).integers(30, size=400)
    text = "user,item\n" + "".join(f"u{i % 40},i{item}\n" for i, item in enumerate(items))
    (tmp_path / "events.csv").write_text(text)
    options = ("--model", "two_tower", "--user", "user", "--item", "item", "--patience", 1)
    for data, out in [
        (store.put("events.csv", text.encode()), f"{store.url}/run"),
        ("events.csv", "local"),
    ]:
        run("train", "--data", data, "--out", out, "--epochs", 2, *options)
    assert_identical(weights(f"{store.url}/run"), weights("local"))
    assert run("recommend", f"{store.url}/run") == run("recommend", "local")


def test_a_server_follows_a_run_and_outlasts_an_outage(store, faults, tmp_path):
    data, rows = write_lines(tmp_path / "events.jsonl", events(320, seed=0)), events(8, seed=1)
    out, expected = f"{store.url}/run", {}

    def train_until(step):
        for folder in (out, tmp_path / "local"):
            train(folder, data, "--label", "click", "--max-steps", step)
        expected[step] = {"predictions": predicted(tmp_path / "local", rows), "step": step}

    train_until(5)
    with Server(out, env={"AWS_ACCESS_KEY_ID": "reader", "CLEAVE_STORE_SECONDS": "0.1"}) as server:
        assert server.predict(rows) == expected[5]
        faults.add("broken")
        server.running_until(lambda: "500 InternalError" in server.stderr)
        assert server.predict(rows) == expected[5]
        faults.clear()
        train_until(10)
        wait_until(lambda: server.predict(rows) == expected[10])


def test_a_server_stops_at_once_while_its_store_is_down(store, faults, tmp_path):
    data = write_lines(tmp_path / "events.jsonl", events(64, seed=0))
    out = train(f"{store.url}/run", data, "--label", "click")
    with Server(out, env={"CLEAVE_STORE_SECONDS": "60"}) as server:
        assert server.predict(events(1, seed=1))
        faults.add("broken")
        server.running_until(lambda: "trying again" in server.stderr)
        server.process.send_signal(signal.SIGTERM)
        server.finish(status=0, seconds=5)
        assert "stays at step" not in server.stderr
    faults.clear()


def test_wrong_calls_are_refused(store, logs, run):
    assert "would be read as data" in run(*TRAIN, "--data", logs, "--out", f"{logs}/run", status=2)
    assert "knows no gs://" in run(*TRAIN, "--data", logs, "--out", "gs://bucket/run", status=2)
    assert f"{logs} is not a run" in run("predict", logs, "--data", logs, status=1)
    store.put("other/schema.json", b"{}")
    assert "not from cleave train" in run(
        *TRAIN, "--data", logs, "--out", f"{store.url}/other", status=1
    )


@pytest.mark.large
def test_a_job_that_is_killed_in_a_save_resumes_to_the_same_weights(store, logs, faults):
    out = f"{store.url}/run"
    job = (*TRAIN, "--trainers", 2, "--pservers", 2, "--checkpoint-every", 5)
    faults.add("silent", "^PUT .*shard-1-of-2", skip=1)
    with Command(*job, "--data", logs, "--out", out, env={"CLEAVE_DEAD_SECONDS": "4"}) as first:
        first.running_until(lambda: faults.requests("silent"))
        first.process.send_signal(signal.SIGSTOP)  # so that it cannot end its processes in order
    faults.clear()
    assert cleave_command(*job, "--data", logs, "--out", out).json["resumed_at_step"] == 5
    cleave_command(*job, "--data", "logs", "--out", "local")
    assert_identical(weights(out), weights("local"))
    assert len({name.split("/")[2] for name in store.sizes("run/checkpoint/")}) == 2
    assert not [name for name in store.sizes() if ".lease-" in name]
