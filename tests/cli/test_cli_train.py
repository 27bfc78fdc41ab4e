import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import cleave
from support.command import CLEAVE, Command, cleave_command
from support.runs import SMALL, assert_same_bits, records, state_of, wait_for_training


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_deepfm_reaches_its_auc_on_criteo_in_four_processes(shared_data, tmp_path, mode):
    data, test = (shared_data(f"criteo/{name}.tsv.gz") for name in ("train", "test"))
    arguments = ["--model", "deepfm", "--format", "criteo", "--data", data, "--test", test]
    arguments += ["--trainers", 2, "--pservers", 2, "--mode", mode, "--json"]
    with Command("train", *arguments, cwd=tmp_path) as job:
        four = {"trainer 0", "trainer 1", "pserver 0", "pserver 1"}
        job.running_until(lambda: set(job.roles()) == four)
        job.finish()
    assert job.json["test_auc"] >= 0.75
    assert job.json["test_loss"] < 0.49
    assert job.json["samples"] == 17946
    assert job.json["samples_per_second"] == pytest.approx(17946 / job.json["seconds"])
    bar = job.stderr.splitlines()[-1]
    assert all(part in bar for part in ("100%", "samples/s", "loss 0.", "AUC 0.")), bar
    assert len(bar) < 80
    assert not list(tmp_path.iterdir())


def test_the_test_scores_are_those_of_the_predictions(cli, clicks):
    arguments = ["--data", clicks.train, "--test", clicks.test, "--trainers", 2, "--out", "run"]
    result = cli("train", *SMALL, *arguments, "--epochs", 2, "--json").json
    predictions = np.loadtxt(cli("predict", "run", "--data", clicks.test).stdout.splitlines())
    labels = np.loadtxt(clicks.test, usecols=0, delimiter="\t")
    assert result["samples"] == 6000
    assert result["test_auc"] == pytest.approx(roc_auc_score(labels, predictions), abs=1e-3)
    assert result["test_loss"] == pytest.approx(log_loss(labels, predictions), abs=1e-5)
    assert json.loads(Path("run/result.json").read_text()) == result
    tests = [record for record in records("run") if record["kind"] == "test"]
    assert [(each["epoch"], each["step"]) for each in tests] == [(1, 12), (2, 24)]
    assert tests[-1]["auc"] == result["test_auc"]
    assert Path("run/curves.png").read_bytes().startswith(b"\x89PNG")


def test_without_test_data_the_scores_are_null(cli, clicks):
    result = cli("train", *SMALL, "--data", clicks.train, "--json").json
    assert (result["samples"], result["test_auc"], result["test_loss"]) == (3000, None, None)


def test_an_undefined_auc_is_null(cli, clicks):
    lines = clicks.test.read_text().splitlines(keepends=True)
    Path("misses.tsv").write_text("".join(line for line in lines if line[0] == "0"))
    result = cli("train", *SMALL, "--data", clicks.train, "--test", "misses.tsv", "--json").json
    assert result["test_auc"] is None
    assert result["test_loss"] > 0


def test_a_test_fraction_is_not_trained_on(cli, clicks):
    result = cli("train", *SMALL, "--data", clicks.train, "--test-fraction", 0.25, "--json").json
    assert result["samples"] == pytest.approx(2250, abs=100)
    assert result["test_auc"] is not None


def test_inferred_roles_are_printed_and_overrides_are_saved(cli):
    rows = [f"{i % 2},town{i % 9},{i % 41 + 0.5},{i % 4},{i % 3 + 1}\n" for i in range(200)]
    Path("shop.csv").write_text("".join(["bought,town,price,floor,visits\n", *rows]))
    call = ["train", "--data", "shop.csv", "--label", "bought"]
    printed = cli(*call).stderr
    assert "label: bought (binary, 1 against 0)\ncategorical (2): town, floor\n" in printed
    assert "(2): price, visits\n" in printed
    assert "by step 1: raise --epochs or lower --batch-size" in printed
    overrides = ["--numeric", "floor", "--weight", "visits", "--ignore", "price"]
    assert "categorical (1): town\n" in cli(*call, *overrides, "--out", "run").stderr
    schema = cleave.Schema.from_json(Path("run/schema.json").read_text())
    assert (schema.categorical, schema.numeric, schema.weight) == (("town",), ("floor",), "visits")


def test_a_repeated_option_adds_its_files(cli, clicks):
    result = cli("train", *SMALL, "--data", clicks.train, "--data", clicks.test, "--json").json
    assert result["samples"] == 4000


def test_a_batch_that_overflows_is_named_or_on_request_counted(cli):
    rows = [f"{3e38 if i == 55 else i % 10 + 0.5},{i % 10 + 0.25}\n" for i in range(100)]
    Path("data.csv").write_text("".join(["x,y\n", *rows]))
    call = ["train", "--data", "data.csv", "--label", "y", "--model", "linear", "--no-shuffle"]
    call += ["--scaling", "none", "--batch-size", 10, "--json"]
    assert "batch 6 of the pass" in cli(*call, status=1).stderr
    result = cli(*call, "--skip-non-finite").json
    assert (result["samples"], result["skipped_batches"]) == (90, 1)


def test_pservers_do_not_change_a_bit(cli, clicks):
    for name, placement in {"a": ["--pservers", 3], "b": ["--colocate"]}.items():
        cli("train", *SMALL, "--data", clicks.train, "--trainers", 2, *placement, "--out", name)
    assert_same_bits("a", "b")


def test_bfloat16_on_the_wire_changes_the_loss_only_a_little(cli, clicks):
    call = ["train", *SMALL, "--data", clicks.train, "--test", clicks.test, "--json"]
    exact = cli(*call).json["test_loss"]
    assert 0 < abs(cli(*call, "--pservers", 1, "--bfloat16-wire").json["test_loss"] - exact) < 1e-3


@pytest.mark.parametrize(
    ("call", "processes"),
    [(["train"], 1), (["launch", "--trainers", 2], 3)],
    ids=["train", "launch"],
)
def test_a_trace_starts_afresh_and_has_every_process(clicks, tmp_path, call, processes):
    trace = tmp_path / "trace.json"
    trace.write_text('[{"name": "an older trace", "pid": 0},\n')
    script = ["--", *CLEAVE, "train"] * (call[0] == "launch")
    cleave_command(*call, "--trace", trace, *script, *SMALL, "--data", clicks.test)
    events = json.loads(trace.read_text())
    assert len({event["pid"] for event in events}) == processes


@pytest.mark.large
def test_under_a_launcher_train_is_one_of_its_trainers(cli, clicks):
    arguments = ["train", *SMALL, "--data", clicks.train]
    cli(*arguments, "--trainers", 2, "--out", "a")
    cleave_command("launch", "--trainers", 2, "--", *CLEAVE, *arguments, "--out", "b")
    assert_same_bits("a", "b")


@pytest.mark.parametrize(
    "processes", [[], pytest.param(["--trainers", 2], marks=pytest.mark.large)], ids=str
)
def test_the_same_call_resumes(cli, clicks, processes):
    call = ["train", *SMALL, *processes, "--data", clicks.train, "--test", clicks.test, "--json"]
    whole = cli(*call, "--epochs", 3, "--out", "whole").json
    assert cli(*call, "--epochs", 3, "--out", "parts", "--max-steps", 17).json["steps"] == 17
    assert cli(*call, "--epochs", 2, "--out", "parts").json["resumed_at_step"] == 17
    for resumed_at in (24, 36):
        result = cli(*call, "--epochs", 3, "--out", "parts").json
        assert (result["resumed_at_step"], result["samples"]) == (resumed_at, 9000)
        assert result["test_loss"] == whole["test_loss"]
        assert_same_bits("whole", "parts")


@pytest.mark.parametrize("processes", [[], ["--trainers", 2, "--pservers", 2]], ids=str)
def test_sigterm_leaves_a_checkpoint_to_resume_from(cli, clicks, processes):
    call = ["train", *SMALL, *processes, "--data", clicks.train, "--json"]
    with Command(*call, "--epochs", 100_000, "--out", "stopped") as job:
        wait_for_training(job, "stopped")
        job.process.terminate()
        job.finish(1, seconds=20)
    assert "stopped by SIGTERM" in job.stderr
    assert job.stdout == ""
    step = cleave.Checkpoint("stopped/checkpoint").step
    epochs = ["--epochs", step // 12 + 1]
    assert cli(*call, *epochs, "--out", "stopped").json["resumed_at_step"] == step
    cli(*call, *epochs, "--out", "whole")
    assert_same_bits("whole", "stopped")


def test_an_async_job_goes_on_without_a_killed_trainer(clicks, tmp_path):
    call = ["train", *SMALL, "--data", clicks.train, "--test", clicks.test, "--mode", "async"]
    call += ["--trainers", 3, "--epochs", 60, "--out", tmp_path, "--json"]
    with Command(*call, env={"CLEAVE_DEAD_SECONDS": "2"}) as job:
        wait_for_training(job, tmp_path)
        os.kill(job.roles()["trainer 0"], signal.SIGKILL)
        job.finish()
    assert job.json["lost_trainers"] == [0]
    assert job.json["samples"] == 60 * 3000
    assert cleave.Checkpoint(tmp_path / "checkpoint").step == job.json["steps"]


def test_a_run_goes_on_with_other_trainers_and_another_batch_size(cli, clicks):
    call = ["train", *SMALL, "--data", clicks.train, "--out", "run", "--epochs", 2, "--json"]
    assert cli(*call, "--max-steps", 5).json["samples"] == 5 * 256
    assert cli(*call, "--max-steps", 9, "--batch-size", 100).json["samples"] == 5 * 256 + 400
    assert cli(*call, "--trainers", 3).json["samples"] == 2 * 3000


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_an_out_that_holds_another_job_is_refused_and_untouched(cli, clicks):
    call = ["train", *SMALL, "--data", clicks.train, "--out", "run"]
    cli(*call)
    before = files_of("run")
    for change, cause in (
        (["--data", clicks.next_day], "other data"),
        (["--model", "dcn"], "--model deepfm, not dcn"),
        (["--seed", 1], "--seed 0, not 1"),
        (["--learning-rate", 0.5], "--learning-rate unset, not 0.5"),
        (["--ignore", "C1"], "--ignore unset, not C1"),
    ):
        message = cli(*call, *change, status=1).stderr
        assert "run holds another job" in message
        assert cause in message
    assert files_of("run") == before


def test_an_out_that_is_in_use_is_refused(cli, clicks):
    call = ["train", *SMALL, "--data", clicks.train, "--epochs", 100_000, "--out", "run"]
    with Command(*call) as job:
        wait_for_training(job, "run")
        assert "in use by a job that is running" in cli(*call, status=1).stderr


@pytest.mark.parametrize("name", ["metrics.jsonl", "job.json"])
def test_a_users_own_file_is_never_overwritten(cli, clicks, name):
    Path(name).write_text("{}")
    assert name in cli("train", *SMALL, "--data", clicks.train, "--out", ".", status=1).stderr
    assert files_of(".") == {Path(name): b"{}"}


@pytest.mark.parametrize("optimizer", ["adagrad", "adam"])
def test_init_from_goes_on_with_the_weights_and_the_optimizer(cli, clicks, optimizer):
    cli("train", *SMALL, "--data", clicks.train, "--optimizer", optimizer, "--out", "monday")
    before = files_of("monday")
    call = ["train", "--data", clicks.next_day, "--no-shuffle", "--init-from", "monday"]
    assert cli(*call, "--out", "tuesday", "--json").json["samples"] == 3000
    assert files_of("monday") == before

    schema = cleave.Schema.from_json(Path("monday/schema.json").read_text())
    with cleave.Trainer(cleave.Program.load("monday/model.cleave")) as trainer:
        trainer.load("monday/checkpoint")
        trainer.train(schema.dataset(clicks.next_day, batch_size=256, even_end=True))
        trainer.save("expected/checkpoint")
    assert_same_bits("expected", "tuesday", but=["@STEP"])
    assert state_of("monday") != state_of("tuesday")
    assert "--dim 4: leave --dim out" in cli(*call, "--dim", 8, status=2).stderr


def test_a_bad_line_is_named_or_on_request_skipped(cli, clicks):
    lines = clicks.train.read_text().splitlines(keepends=True)
    lines[2899] = "1\t2\t3\n"
    Path("bad.tsv").write_text("".join(lines))
    call = ["train", *SMALL, "--data", "bad.tsv", "--trainers", 2, "--out", "run", "--json"]
    last_line = cli(*call, status=1).stderr.splitlines()[-1]
    assert "bad.tsv" in last_line
    assert "2900" in last_line
    result = cli(*call, "--skip-bad-lines").json
    assert (result["samples"], result["skipped_lines"]) == (2999, 1)


@pytest.mark.parametrize("option", ["--data", "--test", "--init-from"])
def test_a_missing_path_is_named_before_anything_is_written(cli, clicks, option):
    call = ["train", *SMALL, "--data", clicks.train, "--out", "run", option, "missing"]
    assert "missing" in cli(*call, status=1).stderr
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "wrong",
    [
        "--trainers 0",
        "--epochs 1.5",
        "--model resnet",
        "--hidden 8,,8",
        "--learning-rate nan",
        "--test-fraction 1",
        "--test a --test-fraction 0.1",
        "--pservers 2 --colocate",
        "--checkpoint-every 5",
        "--overlap",
        "--init-from run --out ./run",
        "--separator abc",
        "--encoding abc",
        "--label y --ignore x,y",
        "--out logs/run --data logs",
        "--out logs/run --test logs/*",
        "--out run --data .",
    ],
)
def test_a_wrong_call_exits_with_2(cli, wrong):
    result = cli("train", "--data", "a.csv", *wrong.split(), status=2)
    assert wrong.split()[0] in result.stderr.splitlines()[-1]
    assert result.stdout == ""


@pytest.mark.parametrize(
    "wrong",
    [
        "status 7001",
        "pserver --listen host",
        "transpile a --max-lead=1",
        "predict a --data b --separator abc",
    ],
)
def test_a_wrong_call_of_another_command_exits_with_2(cli, wrong):
    culprit = wrong.split()[-1].partition("=")[0]
    assert culprit in cli(*wrong.split(), status=2).stderr.splitlines()[-1]


def test_a_trace_overwrites_no_other_file(cli, clicks):
    before = Path(shutil.copy(clicks.test, "a.tsv")).read_bytes()
    assert "holds no trace" in cli("train", "--data", "a.tsv", "--trace", "a.tsv", status=2).stderr
    assert Path("a.tsv").read_bytes() == before


def test_an_out_may_lie_beside_the_data(cli, clicks):
    shutil.copy(clicks.test, "a.tsv")
    for data, out in {"*.tsv": "_run", ".": "_again"}.items():
        assert cli("train", *SMALL, "--data", data, "--out", out, "--json").json["samples"] == 1000


def test_to_spell_out_what_was_inferred_makes_no_other_job(cli, clicks):
    cli("train", "--data", clicks.test, "--out", "run")
    call = ["train", "--data", clicks.test, "--model", "deepfm", "--dim", 16, "--hidden", "256,128"]
    call += ["--label", "label", "--categorical", "C1", "--json"]
    assert cli(*call, "--out", "run").json["resumed_at_step"] == 4
    assert cli(*call, "--init-from", "run").json["samples"] == 1000
    assert (
        "--label"
        in cli(
            "train", "--data", clicks.test, "--init-from", "run", "--label", "I1", status=2
        ).stderr
    )


def test_test_data_with_no_sample_is_reported(cli, clicks):
    Path("empty.tsv").touch()
    assert (
        "has no sample" in cli("train", *SMALL, "--data", clicks.test, "--test", "empty.tsv").stderr
    )


@pytest.mark.peers
def test_tensorboard_reads_the_metrics_of_a_resumed_run(cli, clicks):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    call = ["train", *SMALL, "--data", clicks.train, "--test", clicks.test, "--out", "run"]
    cli(*call, "--epochs", 1)
    shutil.copytree("run/checkpoint", "first")
    cli(*call, "--epochs", 2)
    shutil.rmtree("run/checkpoint")  # as if the job had been killed before that save
    shutil.move("first", "run/checkpoint")
    cli(*call, "--epochs", 3)
    events = EventAccumulator("run/tensorboard").Reload().Scalars("auc/test")
    tests = [record for record in records("run") if record["kind"] == "test"]
    assert [event.step for event in events] == [12, 24, 36]
    assert [event.value for event in events] == pytest.approx([each["auc"] for each in tests])
