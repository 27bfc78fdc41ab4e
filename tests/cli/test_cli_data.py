"""The commands on pipes, on new columns and on bad lines."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cleave

CLEAVE = [sys.executable, "-m", "cleave"]


def test_training_and_predicting_from_standard_input_equal_those_from_the_file(cli, clicks):
    def piped(*words, path):
        content = gzip.compress(path.read_bytes(), 1, mtime=0)
        done = subprocess.run([*CLEAVE, *words], input=content, capture_output=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()

    cli("train", "--data", clicks.train, "--model", "fm", "--out", "file")
    piped("train", "--data", "-", "--model", "fm", "--out", "pipe", path=clicks.train)
    again = piped("train", "--data", "-", "--model", "fm", "--out", "pipe", path=clicks.train)
    assert again.startswith("trained on 3,000 samples")
    expected = cli("predict", "file", "--data", clicks.test).stdout
    assert len(expected.split()) == 1000
    assert piped("predict", "pipe", "--data", "-", path=clicks.test) == expected


@pytest.mark.parametrize("option", [["--epochs", 2], ["--test-fraction", 0.1], ["--trainers", 2]])
def test_what_needs_a_second_reading_of_a_pipe_is_refused_at_once(cli, option):
    assert "can be read only once" in cli("train", "--data", "-", *option, status=2).stderr


def test_a_job_from_text_does_not_load_numpy(clicks):
    script = """
import sys
from cleave.cli import main
sys.exit(main(sys.argv[1:]) or "numpy" in sys.modules)
"""
    call = [sys.executable, "-c", script, "train", "--data", clicks.train, "--model", "logistic"]
    assert subprocess.run(call, capture_output=True, timeout=60).returncode == 0


@pytest.mark.parametrize("model", ["deepfm", "dlrm", "mf", "two_tower"])
def test_init_from_adds_new_columns_and_starts_from_the_same_predictions(cli, model):
    random = np.random.default_rng(0)
    label = random.integers(2, size=2000)
    old = pd.DataFrame(
        {
            "user": random.integers(20, size=2000),
            "item": random.integers(9, size=2000),
            "click": label,
        }
    )
    old.to_csv("old.csv", index=False)
    old.assign(slot=np.where(label, "top", "side"), price=random.random(2000)).to_csv(
        "new.csv", index=False
    )
    cli("train", "--data", "old.csv", "--model", model, "--out", "old")
    call = ["train", "--data", "new.csv", "--init-from", "old", "--out"]

    assert "user, item, slot" in cli(*call, "still", "--learning-rate", 1e-12).stderr
    before, after = (
        cli("predict", run, "--data", "new.csv", "--json").json["predictions"]
        for run in ("old", "still")
    )
    if model != "two_tower":  # whose new ids have rows of some size once they are seen
        np.testing.assert_allclose(after, before, atol=0.01)
        assert (
            cli(*call, "new", "--test", "new.csv", "--epochs", 3, "--json").json["test_auc"] > 0.95
        )
    assert cleave.Schema.from_json(Path("still/schema.json").read_text()).numeric == ("price",)


@pytest.mark.parametrize(
    "options", [[], ["--test-fraction", 0.5], ["--trainers", 2, "--mode", "async"]]
)
def test_the_count_of_skipped_lines_is_exact_also_after_a_restart(cli, options):
    rows = [f"{i % 2},{'many' if i % 20 == 7 else i + 0.5}\n" for i in range(400)]
    Path("a.csv").write_text("label,x\n" + "".join(rows))
    call = [
        "train",
        "--data",
        "a.csv",
        "--numeric",
        "x",
        "--skip-bad-lines",
        "--batch-size",
        10,
        "--json",
        *options,
    ]
    assert cli(*call).json["skipped_lines"] == 20
    cli(*call, "--out", "run", "--max-steps", 9)
    assert cli(*call, "--out", "run").json["skipped_lines"] == 20


def test_scaling_can_name_columns(cli):
    Path("a.csv").write_text("label,a,b\n0,1.5,1.5\n1,2.5,2.5\n")
    cli("train", "--data", "a.csv", "--scaling", "a=log,b=none", "--out", "run")
    _, a, b = json.loads(Path("run/schema.json").read_text())["columns"]
    assert (a["log"], b["log"], b["spread"]) == (True, False, 1)
    assert "COLUMN=" in cli("train", "--data", "a.csv", "--scaling", "a=ln", status=2).stderr


def test_a_second_weight_is_refused_so_that_the_first_is_no_feature(cli):
    Path("a.csv").write_text("click,cost,price\n0,1,1.5\n1,2,2.5\n")
    refused = cli("train", "--data", "a.csv", "--weight", "cost", "--weight", "price", status=2)
    assert "--weight: got both cost and price" in refused.stderr
