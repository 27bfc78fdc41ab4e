"""With their defaults, the models learn real data."""

import numpy as np
import pytest

import cleave
from cleave import models


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_deepfm_reaches_an_auc_of_three_quarters_on_criteo(mode, shared_data):
    train, test = shared_data("criteo/train.tsv.gz"), shared_data("criteo/test.tsv.gz")
    schema = cleave.Schema.infer(train, format="criteo")

    with cleave.Trainer(models.deepfm(), mode=mode, replicas=2, pservers=2) as trainer:
        trainer.train(schema.dataset(train, batch_size=256, shuffle=True))
        metrics = trainer.evaluate(schema.dataset(test))

    assert metrics["auc"] >= 0.75


def test_linear_regression_comes_near_least_squares_on_housing(shared_data):
    table = np.loadtxt(shared_data("housing/housing.data"))
    dense, label = (table[:, :-1] - table[:, :-1].mean(0)) / table[:, :-1].std(0), table[:, -1:]
    squared_errors = np.linalg.lstsq(np.c_[dense, np.ones(len(dense))], label, rcond=None)[1]
    data = cleave.dataset({"dense": dense, "label": label}, batch_size=256, shuffle=True)

    with cleave.Trainer(models.linear_regression(models.Features(numeric=13))) as trainer:
        trainer.train(data, epochs=50)
        rmse = trainer.evaluate(data)["rmse"]

    assert rmse == pytest.approx(np.sqrt(squared_errors[0] / len(label)), rel=0.02)


@pytest.mark.parametrize("name", ["linear", "mlp", "deepfm"])
@pytest.mark.parametrize("unit", [1e-4, 1e5])
def test_the_default_rates_suit_a_label_of_any_size(name, unit):
    random = np.random.default_rng(0)
    area, city = random.uniform(0, 4, 8000), random.integers(3, size=8000)
    price = unit * (50 + area + city + random.normal(0, 0.2, 8000))
    homes = {"area": area, "city": city, "price": price}
    schema = cleave.Schema.infer(homes, label="price")
    data = schema.dataset(homes, batch_size=64)

    with cleave.Trainer(models.build(name, models.Features.of(schema))) as trainer:
        trainer.train(data, epochs=2)
        rmse = trainer.evaluate(data)["rmse"]
        feed = next(iter(schema.dataset(homes, batch_size=8000)))
        errors = trainer.predict(feed, ["prediction"])["prediction"][:, 0] - price

    assert rmse == pytest.approx(0.2 * unit, rel=0.1)
    assert rmse == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-3)


@pytest.mark.parametrize("name", ["fm", "mf"])
def test_a_factorisation_beats_the_mean_rating_in_one_pass(name, shared_data):
    path = shared_data("ml-latest-small/ratings.csv")
    schema = cleave.Schema.infer(path, label="rating")
    train, test = (
        schema.dataset(path, shuffle=True, test_fraction=0.2, split=split)
        for split in ("train", "test")
    )
    features = models.Features.of(schema)

    with cleave.Trainer(models.build(name, features)) as trainer:
        trainer.train(train)
        rmse = trainer.evaluate(test)["rmse"]

    assert rmse < 0.95 * np.concatenate([feed["label"] for feed in test]).std()
