"""Metrics are right for any scores and for probabilities, and undefined with no weight."""

import math

import numpy as np
import pytest
from nn_cases import declare, draw, sigmoid, softmax
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score

import cleave
from cleave import models, nn, optim
from support.jobs import ThreadJob

MANY = 600_000  # several times the number of scores that are kept apart


def scoring_program():
    """No step changes the scores."""
    with cleave.Program() as program:
        score, label, weight = (cleave.input(name, [None]) for name in ("score", "label", "weight"))
        nn.auc(score, label, weight=weight)
        optim.SGD(0.1).minimize(nn.mean(label * cleave.parameter("w", [1]), name="loss"))
    return program


def scores(kind, samples):
    rng = np.random.default_rng(0)
    z = rng.normal(size=samples)
    label = rng.random(samples) < sigmoid(2 * z - 3)
    place = rng.integers(4, size=samples)
    score = {
        "close": 0.5 + z * 1e-5,
        "clusters": np.array([-6.9, 1e-20, 0.9999, 3e4])[place] * (1 + z * 1e-3),
        "outliers": np.where(rng.random(samples) < 0.01, z * 1e37, 1 + z * 1e-4),
        "ties": np.where(place == 0, 0.25, z),
        "rising": z,
        "closing in": z * np.geomspace(1, 1e-30, samples),
    }[kind]
    order = np.argsort(z) if kind == "rising" else slice(None)
    weight = rng.lognormal(0, 2, samples) * (place > 0 if kind == "close" else 1)
    arrays = {"score": score, "label": label, "weight": weight}
    return {name: array[order].astype(np.float32) for name, array in arrays.items()}


def exact_auc(arrays):
    score, label, weight = (array.astype(np.float64) for array in arrays.values())
    return roc_auc_score(label, score, sample_weight=weight)


@pytest.mark.parametrize("kind", ["close", "clusters", "outliers", "ties", "rising", "closing in"])
def test_auc_is_scikit_learns_on_any_scores(kind):
    arrays = scores(kind, MANY)

    with cleave.Trainer(scoring_program()) as trainer:
        auc = trainer.evaluate(cleave.dataset(arrays, batch_size=5000))["auc"]

    assert auc == pytest.approx(exact_auc(arrays), abs=2e-5)


def test_auc_of_trainers_and_replicas_in_training_and_evaluation():
    arrays = scores("clusters", MANY)

    def work(cluster):
        data, events = cleave.dataset(arrays, batch_size=20_000), []
        with cleave.Trainer(scoring_program(), cluster=cluster, replicas=2) as trainer:
            trainer.train(data, on_event=events.append, report_seconds=0)
            return events[-1].metrics["auc"], trainer.evaluate(data)["auc"]

    first, second = ThreadJob(trainers=2, pservers=1).run(work)

    assert first == second
    assert first[0] == first[1]  # the progress reports changed nothing
    assert first[0] == pytest.approx(exact_auc(arrays), abs=4e-5)


@pytest.mark.parametrize("replicas", [1, 3])
@pytest.mark.usefixtures("each_device")
def test_auc_of_close_scores_in_a_step_and_in_progress_events(replicas):
    arrays, events = scores("close", 3000), []

    with cleave.Trainer(scoring_program(), replicas=replicas) as trainer:
        fetched = trainer.step(arrays, fetch=["auc"])["auc"]
        data = cleave.dataset(arrays, batch_size=1000)
        trainer.train(data, on_event=events.append, report_seconds=0)

    assert fetched == pytest.approx(exact_auc(arrays), abs=1e-6)
    assert events[0].kind == "progress"
    for event in events:
        seen = {name: array[: event.samples] for name, array in arrays.items()}
        assert event.metrics["auc"] == pytest.approx(exact_auc(seen), abs=1e-6)


@pytest.mark.parametrize("kind", ["ties", "rising", "closing in"])
def test_the_summary_of_many_scores_stays_small(kind):
    with cleave.Trainer(scoring_program(), replicas=2) as trainer:
        total = trainer.step(scores(kind, 2_000_000), fetch=["auc_histogram_0"])["auc_histogram_0"]

    assert 10_000 < len(total.ids) < 300_000


@pytest.mark.usefixtures("each_device")
def test_auc_of_one_huge_batch_of_ties():
    arrays = scores("rising", 2_000_000)
    arrays |= {"score": np.sign(arrays["score"] - 1), "weight": np.full(2_000_000, 0.1, "f")}

    auc = cleave.Executor().run(scoring_program(), arrays, fetch=["auc"])["auc"]

    assert auc == pytest.approx(exact_auc(arrays), abs=1e-6)


def test_a_nan_among_many_scores_leaves_the_auc_undefined():
    arrays = scores("rising", MANY)
    arrays["score"][7] = np.nan

    with cleave.Trainer(scoring_program()) as trainer:
        assert math.isnan(trainer.evaluate(cleave.dataset(arrays, batch_size=5000))["auc"])


def test_a_step_computes_only_the_metrics_that_are_fetched():
    feed = {"score": [0.0], "label": [7.0], "weight": [1.0]}

    with cleave.Trainer(scoring_program()) as trainer:
        trainer.step(feed, fetch=["loss"])
        with pytest.raises(cleave.Error, match="from 0 to 1, got 7"):
            trainer.step(feed, fetch=["auc"])


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.usefixtures("each_device")
def test_with_no_weight_every_metric_and_the_loss_are_undefined(replicas):
    with cleave.Program() as program:
        v = declare()
        logit = v.column + cleave.parameter("bias", [1])
        metrics = [
            metric(logit, v.label, weight=v.weight).name
            for metric in (nn.auc, nn.log_loss, nn.accuracy, nn.rmse, nn.calibration)
        ]
        metrics.append(nn.in_batch_accuracy(v.x, v.y, v.classes, weight=v.weight).name)
        metrics.append(nn.metric(nn.mean(v.x) - nn.mean(v.x, weight=v.weight)).name)
        optim.SGD(1).minimize(nn.mean(nn.square(logit), weight=v.weight, name="loss"))
    feed, events = draw(6), []
    weightless = feed | {"weight": np.zeros((6, 1))}

    with cleave.Trainer(program, replicas=replicas) as trainer:
        trainer.train([weightless], on_event=events.append)
        fetched = trainer.step(weightless, fetch=metrics)
        reports = [fetched, events[-1].metrics, trainer.evaluate([weightless])]
        some_weight = trainer.evaluate([weightless, feed])

    assert set(reports[2]) == {"loss", *metrics}
    for report in (*reports, cleave.Executor().run(program, weightless, fetch=metrics)):
        assert np.isnan(list(report.values())).all(), report
    assert np.isfinite(list(some_weight.values())).all()


def test_a_loss_is_reported_if_one_of_its_terms_has_weight():
    with cleave.Program() as program:
        v = declare()
        x = v.x * cleave.parameter("w", [1], init=1)
        optim.SGD(1).minimize(nn.add(nn.mean(x), nn.mean(x, weight=v.weight * 0), name="loss"))

    with cleave.Trainer(program) as trainer:
        assert trainer.evaluate([draw(6)])["loss"] == pytest.approx(draw(6)["x"].mean(), abs=1e-6)


def test_a_metric_is_minimised_as_the_mean_that_it_is():
    with cleave.Program() as program:
        v = declare()
        logit = v.column * cleave.parameter("w", [1], init=0)
        optim.SGD(1).minimize(nn.log_loss(logit, v.label, weight=v.weight))
    feed = draw(6)
    slope = np.average(feed["column"] * (0.5 - feed["label"]), weights=feed["weight"])

    with cleave.Trainer(program, replicas=2) as trainer:
        trainer.train([feed | {"weight": np.zeros((6, 1))}, feed])
        assert (trainer.steps, *trainer.read("w")) == pytest.approx((1, -slope))
    assert "reduce(" not in str(cleave.transpile(program, trainers=2).trainer_program(0))


def test_a_model_reports_its_loss_and_metrics_alone():
    program = models.logistic_regression(models.Features(numeric=1, weighted=True))
    feed = {"dense": [[0.0], [1.0]], "label": [[0], [1]], "weight": [[0.0], [0.0]]}

    with cleave.Trainer(program) as trainer:
        scores = trainer.evaluate([feed])

    assert set(scores) == {"loss", "auc", "accuracy", "calibration"}
    assert np.isnan(list(scores.values())).all()


def corrected(p):
    """For negatives of which a tenth were kept."""
    return p / (p + (1 - p) * 10)


PROBABILITIES = {
    "sigmoid": (lambda v: nn.sigmoid(v.column), lambda f: sigmoid(f["column"])),
    "view": (
        lambda v: nn.identity(nn.reshape(nn.sigmoid(v.column), [None])),
        lambda f: sigmoid(f["column"]),
    ),
    "product": (
        lambda v: nn.sigmoid(v.column) * nn.slice(nn.sigmoid(v.x), 1, 0, 1),
        lambda f: sigmoid(f["column"]) * sigmoid(f["x"][:, :1]),
    ),
    "mixture": (
        lambda v: nn.sum(nn.softmax(v.y) * nn.sigmoid(v.x), axis=1),
        lambda f: (softmax(f["y"]) * sigmoid(f["x"])).sum(1),
    ),
    "corrected": (
        lambda v: corrected(nn.sigmoid(v.column + 2)),
        lambda f: corrected(sigmoid(f["column"] + 2)),
    ),
    "clipped": (
        lambda v: nn.minimum(nn.maximum(v.column, 0.01), 0.99),
        lambda f: np.clip(f["column"], 0.01, 0.99),
    ),
    "fed": (lambda v: nn.logit(v.weight / 2), lambda f: f["weight"] / 2),
    "logits that a sigmoid gates": (
        lambda v: nn.sigmoid(v.weight) * v.column,
        lambda f: sigmoid(sigmoid(f["weight"]) * f["column"]),
    ),
}


@pytest.mark.parametrize("case", PROBABILITIES)
def test_a_probability_is_not_taken_for_a_logit(case):
    build, compute = PROBABILITIES[case]
    with cleave.Program() as program:
        v = declare()
        score = build(v)
        for metric in (nn.calibration, nn.accuracy, nn.log_loss):
            metric(score, v.label)
        nn.mean(nn.sigmoid_cross_entropy(score, v.label), name="loss")
    feed = draw(200)
    p, label = compute(feed).ravel(), feed["label"].ravel()

    expected = {"calibration": p.sum() / label.sum(), "accuracy": accuracy_score(label, p > 0.5)}
    expected |= dict.fromkeys(["log_loss", "loss"], log_loss(label, p))
    assert cleave.Executor().run(program, feed, fetch=expected) == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("mixed", [0, 0.5])
def test_probabilities_of_classes_are_not_taken_for_logits(mixed):
    with cleave.Program() as program:
        v = declare()
        p = nn.softmax(v.x) * (1 - mixed) + nn.softmax(v.y) * mixed if mixed else nn.softmax(v.x)
        nn.log_loss(p, v.classes)
    feed = draw(50)
    p = softmax(feed["x"]) * (1 - mixed) + softmax(feed["y"]) * mixed

    loss = cleave.Executor().run(program, feed, fetch=["log_loss"])["log_loss"]

    assert loss == pytest.approx(log_loss(feed["classes"], p), 1e-5)


@pytest.mark.parametrize("metric", [nn.calibration, nn.accuracy, nn.log_loss])
def test_fed_logits_that_all_look_like_probabilities_are_refused(metric):
    with cleave.Program() as program:
        name = metric(cleave.input("p", [None]), cleave.input("label", [None])).name
    arrays = {"p": np.linspace(0, 1, 500), "label": np.arange(500) % 2}

    with cleave.Trainer(program) as trainer:
        with pytest.raises(cleave.Error, match=r"nn\.logit\(p\)"):
            trainer.evaluate(cleave.dataset(arrays, batch_size=10))
        logits = arrays | {"p": arrays["p"] - 0.1}
        assert trainer.evaluate(cleave.dataset(logits, batch_size=10))[name] > 0
