"""In the ready-made models, a sample's weight does not depend on the batch that it is in."""

import json

import numpy as np
import pytest
from sklearn.metrics import log_loss

import cleave
from cleave import models, optim
from cleave.cli import main

FEATURES = models.Features(numeric=1, weighted=True)
LABEL = np.arange(1200)[:, None] % 2
ARRAYS = {"dense": np.zeros((1200, 1)), "label": LABEL, "weight": np.where(LABEL, 0.2, 1.8)}


@pytest.mark.parametrize(("batch_size", "replicas"), [(1, 1), (2, 2), (3, 1), (40, 3)])
def test_the_weighted_rate_is_learnt_at_any_batch_size(batch_size, replicas):
    program = models.logistic_regression(FEATURES, optimizer=optim.SGD(0.05 * batch_size))
    data = cleave.dataset(ARRAYS, batch_size=batch_size)

    with cleave.Trainer(program, replicas=replicas) as trainer:
        trainer.train(data)
        p = trainer.predict(ARRAYS, ["prediction"])["prediction"]
        loss = trainer.evaluate(data)["loss"]

    assert p[0, 0] == pytest.approx(0.1, abs=0.005)
    assert loss == pytest.approx(log_loss(LABEL, p, sample_weight=ARRAYS["weight"][:, 0]), 1e-5)


def test_a_negative_weight_is_refused():
    with (
        cleave.Trainer(models.logistic_regression(FEATURES)) as trainer,
        pytest.raises(cleave.Error, match="cannot be negative"),
    ):
        trainer.step(ARRAYS | {"weight": -ARRAYS["weight"]})


def train(folder, capfd, unit, *options):
    rows = (
        f"a,{label},{weight * unit}\n"
        for label, weight in zip(LABEL.flat, ARRAYS["weight"].flat, strict=True)
    )
    (path := folder / "data.csv").write_text("site,label,w\n" + "".join(rows))
    arguments = ["--data", str(path), "--test", str(path), "--weight", "w", "--model", "logistic"]
    assert main(["train", *arguments, "--json", *options]) == 0
    return json.loads(capfd.readouterr().out)


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_a_rate_suits_weights_of_any_size_on_the_command_line(unit, tmp_path, capfd):
    result = train(
        tmp_path, capfd, unit, "--optimizer", "sgd", "--batch-size", "1", "--epochs", "2"
    )

    assert result["test_loss"] == pytest.approx(-0.1 * np.log(0.1) - 0.9 * np.log(0.9), abs=0.003)


def test_with_no_weight_the_results_are_null(tmp_path, capfd):
    result = train(tmp_path, capfd, 0)

    scores = {name: value for name, value in result.items() if name.startswith("test_")}
    assert scores == dict.fromkeys(["test_loss", "test_auc", "test_accuracy", "test_calibration"])
