"""The runs of earlier_runs/ go on and predict as they did. They are never written again.

They were trained for one epoch, when weights were normalised within each batch, two_tower counted
no items, and an AUC had 2^22 bins. The text files are what that version predicted.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import cleave
from cleave.cli import main

OPTIONS = {
    "two_tower": "--dim 4 --hidden 8",
    "logistic": "--optimizer sgd --learning-rate 0.1",
}


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("earlier_runs"), tmp_path / "runs"))


@pytest.fixture
def command(capfd):
    def run(text):
        assert main([*text.split(), "--data", "events.csv", "--json"]) == 0
        return json.loads(capfd.readouterr().out)

    return run


def resume(command, model, epochs):
    options = f"--model {model} {OPTIONS[model]} --out {model} --epochs {epochs}"
    return command(f"train --weight w --batch-size 16 {options}")


@pytest.mark.parametrize("model", OPTIONS)
def test_a_run_predicts_the_same_and_resumes(model, command):
    assert resume(command, model, epochs=1)["steps"] == 8
    predictions = command(f"predict {model}")["predictions"]
    np.testing.assert_allclose(predictions, np.loadtxt(f"{model}.txt"), atol=1e-6)

    result = resume(command, model, epochs=2)

    assert (result["resumed_at_step"], result["steps"], result["samples"]) == (8, 16, 240)


def test_the_items_are_counted_from_the_resumption_on(command):
    resume(command, "two_tower", epochs=2)

    saved = cleave.Checkpoint("two_tower/checkpoint")
    assert saved.read("matches.seen", saved.ids("matches.seen")).sum() == 120


def test_large_weights_go_on_at_the_rate_that_they_had(command):
    resume(command, "logistic", epochs=2)

    before, expected = np.loadtxt("logistic.txt"), np.loadtxt("logistic_after_two_epochs.txt")
    error = command("predict logistic")["predictions"] - expected
    assert np.abs(error).mean() < 0.3 * np.abs(expected - before).mean()


def test_a_stored_auc_tells_close_scores_apart():
    rng = np.random.default_rng(0)
    ids, label = np.arange(500)[:, None].repeat(2, axis=1), rng.integers(2, size=(500, 1))
    feed = {"ids": ids, "label": label, "weight": np.ones((500, 1))}

    with cleave.Trainer(cleave.Program.load("logistic/model.cleave")) as trainer:
        halves = 2 + (label + rng.integers(3, size=(500, 1))) * 2.0**-20
        trainer.write("first", halves, ids=np.arange(500))
        assert trainer.evaluate([feed])["auc"] == pytest.approx(roc_auc_score(label, halves))
        weightless = trainer.evaluate([feed | {"weight": np.zeros((500, 1))}])

    assert np.isnan(list(weightless.values())).all()
