"""Several labels, `--group`, `--patience` and `cleave evaluate`, against scikit-learn."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import cleave
from cleave.cli._calibration import calibration_curve
from support.command import cleave_command

TWO_AND_TWO = ["--trainers", 2, "--pservers", 2]


def shop(rows, seed):
    """Only a click can lead to a buy, and `stars` follows only a buy."""
    rng = np.random.default_rng(seed)
    user, item, price = rng.integers(40, size=rows), rng.integers(30, size=rows), rng.random(rows)
    click = rng.random(rows) < 0.1 + 0.3 * (item % 3)
    buy = click & (rng.random(rows) > price)
    return pd.DataFrame(
        {
            "user": [f"u{each}" for each in user],
            "item": [f"i{each}" for each in item],
            "country": rng.choice(["NO", "SE", None], rows, p=[0.6, 0.3, 0.1]),
            "price": price,
            "click": click * 1,
            "buy": np.where(click, buy, np.nan),
            "stars": np.where(buy, 1.5 + item % 2 * 3, np.nan),
            "w": rng.uniform(0.5, 2, rows),
        }
    )


@pytest.fixture
def test(cli):
    shop(6000, 0).to_parquet("train.parquet")
    shop(1500, 1).to_parquet("test.parquet")
    return pd.read_parquet("test.parquet")


FILES = ["--data", "train.parquet", "--test", "test.parquet", "--out", "run", "--json"]


def group_auc(frame, label):
    groups = [own for _, own in frame.groupby("user") if own[label].nunique() == 2]
    return np.average(
        [roc_auc_score(own[label], own[f"p_{label}"]) for own in groups],
        weights=list(map(len, groups)),
    )


def with_predictions(cli, frame, labels):
    text = cli("predict", "run", "--data", "test.parquet").stdout
    return frame.join(
        pd.read_csv(io.StringIO(text), sep="\t", names=[f"p_{each}" for each in labels])
    )


def test_each_label_is_learnt_tested_and_predicted_on_the_samples_that_have_it(cli, test):
    labels = ["--label", "click,buy", "--label", "stars", "--ignore", "w", "--epochs", 6]
    trained = cleave_command("train", *FILES, *labels, "--group", "user", *TWO_AND_TWO)
    result, frame = trained.json, with_predictions(cli, test, ["click", "buy", "stars"])

    assert "model mmoe" in trained.stderr
    for label in ("click", "buy"):
        own = frame.dropna(subset=label)
        assert 0.7 < result[f"test_auc_{label}"] < 0.9
        assert result[f"test_auc_{label}"] == pytest.approx(
            roc_auc_score(own[label], own[f"p_{label}"]), abs=1e-4
        )
        assert result[f"test_group_auc_{label}"] == pytest.approx(group_auc(own, label), abs=1e-4)
        assert result[f"test_loss_{label}"] == pytest.approx(
            log_loss(own[label], own[f"p_{label}"]), rel=1e-4
        )
    assert result["test_rmse_stars"] == pytest.approx(
        ((frame.stars - frame.p_stars) ** 2).mean() ** 0.5, rel=1e-4
    )
    assert result["test_rmse_stars"] < 0.5
    evaluated = cli("evaluate", "run", "--data", "test.parquet", "--json").json
    shared = {name: value for name, value in result.items() if name.startswith("test_") and value}
    assert shared == pytest.approx({name: evaluated[name[5:]] for name in shared}, rel=1e-4)
    printed = cli("predict", "run", "--data", "test.parquet", "--json").json
    assert printed["labels"] == ["click", "buy", "stars"]
    np.testing.assert_allclose(printed["predictions"], frame.iloc[:, -3:])


def test_esmm_counts_a_sample_with_no_click_as_no_buy(cli, test):
    options = ["--model", "esmm", "--label", "click,buy", "--ignore", "stars,w", "--epochs", 4]
    result = cli("train", *FILES, *options).json
    frame = with_predictions(cli, test, ["click", "buy"])

    assert (frame.p_buy <= frame.p_click).all()
    assert result["test_auc_buy"] == pytest.approx(
        roc_auc_score(frame.buy == 1, frame.p_buy), abs=1e-4
    )
    assert result["test_calibration_buy"] == pytest.approx(1, abs=0.25)
    evaluated = cli("evaluate", "run", "--data", "test.parquet", "--json").json
    assert evaluated["loss"] == pytest.approx(result["test_loss"], rel=1e-4)


def test_options_for_each_label_and_a_class_among_the_predictions(cli, test):
    labels = ["--label", "country", "buy", "--task", "buy=regression", "--weight", "buy=w"]
    trained = cli("train", *FILES, *labels, "--classes", "country=SE,DK,NO", "--ignore", "stars")

    assert "label: country (multiclass: SE, DK, NO)\nlabel: buy (regression)" in trained.stderr
    likeliest, chances = (
        cli("predict", "run", "--data", "test.parquet", "--json", *more).json["predictions"]
        for more in ([], ["--probabilities"])
    )
    assert likeliest == [[["SE", "DK", "NO"][np.argmax(row[:3])], row[3]] for row in chances]
    cli("train", "--data", "test.parquet", "--init-from", "run", "--label", "country,buy")


def test_a_label_can_have_a_comma_in_its_name(cli):
    Path("a.csv").write_text('"click, 7d",x\n0,1.5\n1,2.5\n')
    assert (
        "label: click, 7d (binary" in cli("train", "--data", "a.csv", "--label", "click, 7d").stderr
    )


def test_slices_are_measured_with_their_weights(cli, test):
    cli("train", *FILES, "--label", "click", "--weight", "w", "--ignore", "buy,stars")
    frame = with_predictions(cli, test, ["click"]).fillna({"country": ""})
    call = ["evaluate", "run", "--data", "test.parquet", "--by", "country,item"]

    result = cli(*call, "--json").json

    assert list(result["by"]["country"]) == ["NO", "SE", ""]
    slices = [
        (result["by"][by][value], own)
        for by in ("country", "item")
        for value, own in frame.groupby(by)
    ]
    for figures, own in [(result, frame), *slices]:
        loss = log_loss(own.click, own.p_click, sample_weight=own.w)
        rate = np.average(own.click, weights=own.w)
        expected = {
            "samples": len(own),
            "loss": loss,
            "auc": roc_auc_score(own.click, own.p_click, sample_weight=own.w),
            "calibration": np.average(own.p_click, weights=own.w) / rate,
            "normalized_entropy": loss
            / log_loss(own.click, [rate] * len(own), sample_weight=own.w),
        }
        assert {name: figures[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert Path("run/calibration.png").read_bytes().startswith(b"\x89PNG")
    text = cli(*call, "--plot", "plot.svg", "--group", "user").stdout
    assert (
        f"{result['by']['country']['']['auc']:.4f}"
        in text.partition("(missing)")[2].splitlines()[0]
    )
    assert "group AUC" in text
    assert "<svg" in Path("plot.svg").read_text()
    assert "part of the run" in cli(*call, "--plot", "run/curves.png", status=2).stderr
    assert "no column 'town'" in cli(*call, "town", status=1).stderr


@pytest.mark.parametrize(
    "options",
    [
        "--model linear --label click",
        "--label price",
        "--label item",
        "--model two_tower --label click",
    ],
)
def test_evaluate_repeats_the_test_of_any_task(cli, test, options):
    result = cli("train", *FILES, *options.split(), "--ignore", "buy,stars,country").json
    evaluated = cli("evaluate", "run", "--data", "test.parquet", "--json").json
    tested = {
        name[5:]: value for name, value in result.items() if name.startswith("test_") and value
    }
    assert len(tested) > 1
    assert {name: evaluated[name] for name in tested} == pytest.approx(tested, rel=1e-4)
    assert evaluated["samples"] == len(test)


def test_the_calibration_curve_has_the_weighted_means_of_bins_of_one_size():
    predicted, labels = np.linspace(1, 0, 301), np.arange(301) < 75
    weights = np.r_[[3.0] * 75, [1.0] * 225, 0]
    said, seen = calibration_curve(predicted, labels, weights)
    assert seen.tolist() == [0, 0.75]
    assert said == pytest.approx(
        [predicted[150:300].mean(), np.average(predicted[:150], weights=weights[:150])]
    )


OVERFITS = ["--label", "click", "--ignore", "buy,stars", "--learning-rate", 0.05]


def losses_of(run):
    records = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [record["loss"] for record in records if record["kind"] == "test"]


@pytest.mark.parametrize("processes", [[], TWO_AND_TWO, [*TWO_AND_TWO, "--mode", "async"]])
def test_patience_stops_early_and_keeps_the_best_model(cli, test, processes):
    call = ["train", *FILES, *OVERFITS, *processes, "--patience", 2]
    result, losses = cleave_command(*call).json, losses_of("run")

    assert len(losses) == np.argmin(losses) + 3 == result["best_epoch"] + 2 < 100
    assert result["test_loss"] == pytest.approx(min(losses), rel=1e-6)
    frame = with_predictions(cli, test, ["click"])
    assert log_loss(frame.click, frame.p_click) == pytest.approx(min(losses), rel=1e-4)
    assert cleave.Checkpoint("run/checkpoint").epoch == result["best_epoch"]
    again = cleave_command(*call).json
    assert (again["seconds"], again["steps"]) == (0, result["steps"])
    assert again["test_loss"] == pytest.approx(result["test_loss"], rel=1e-6)


def test_patience_goes_on_after_a_stop_as_if_there_had_been_none(cli, test):
    call = ["train", "--data", "train.parquet", *OVERFITS[:4], "--json"]
    whole = cli(*call, "--patience", 3).json
    for more in (["--patience", 3, "--epochs", 1], ["--patience", 1], ["--patience", 3]):
        resumed = cli(*call, *more, "--out", "run").json

    assert whole["best_epoch"] > 1
    for name in ("best_epoch", "steps", "test_loss"):
        assert resumed[name] == whole[name]
    assert len(list(Path("run/checkpoint").glob("*/"))) == 1
    refused = cli(*call, "--test-fraction", 0.1, "--out", "run", status=1)
    assert "--patience set, not unset" in refused.stderr


def test_patience_ends_at_one_step_on_any_trainers_and_after_a_kill_at_its_verdict(cli, test):
    call = ["train", *FILES, *OVERFITS, "--patience", 2]
    alone, losses = cli(*call).json, losses_of("run")
    shutil.rmtree("run/latest")
    again = cleave_command(*call, *TWO_AND_TWO).json

    assert [again[name] for name in ("steps", "samples", "best_epoch")] == [
        alone[name] for name in ("steps", "samples", "best_epoch")
    ]
    assert losses_of("run") == pytest.approx(losses, rel=1e-3)


def test_patience_has_a_model_even_if_no_epoch_ends(cli, test):
    result = cli("train", *FILES, *OVERFITS, "--patience", 2, "--max-steps", 3).json
    assert (result["steps"], cleave.Checkpoint("run/checkpoint").step) == (3, 3)


def test_predict_takes_a_dataset(cli, test):
    cli("train", *FILES, "--label", "click", "--ignore", "buy,stars")
    expected = with_predictions(cli, test, ["click"])
    schema = cleave.Schema.from_json(Path("run/schema.json").read_text())
    data = schema.dataset("test.parquet", batch_size=64, keep="user")
    predictor = cleave.Predictor("run/checkpoint", "prediction")

    with cleave.Trainer(cleave.Program.load("run/model.cleave")) as trainer:
        trainer.load("run/checkpoint")
        for found in (predictor.predict(data), trainer.predict(data, "prediction")):
            np.testing.assert_allclose(found["prediction"][:, 0], expected.p_click, rtol=1e-5)
            assert found["keep"] == [expected.user.tolist()]
        with pytest.raises(cleave.Error, match="'loss' has no value for each sample"):
            trainer.predict(data, "loss")
    with pytest.raises(cleave.Error, match="is shuffled"):
        predictor.predict(schema.dataset("test.parquet", shuffle=True))
