"""The ready-made models build for the features that they suit, and say why not for the others."""

import pytest

import cleave
from cleave import models, optim
from cleave.models import Features

PAIR = Features(categorical=2, numeric=3)
HISTORY = Features(categorical=2, numeric=3, lists=["past"], targets={"past": 1})
FUNNEL = Features(categorical=2, labels=["click", "buy"])
FEATURES = dict.fromkeys(["din", "sasrec", "bst", "hstu"], HISTORY) | {"esmm": FUNNEL}


@pytest.mark.parametrize("name", models.MODELS)
def test_a_model_has_a_prediction_a_loss_and_an_update_of_every_parameter(name):
    features = FEATURES.get(name, PAIR)
    program = models.build(name, features, seed=3)

    assert program["prediction"].shape == (None, features.outputs)
    assert program["loss"].shape == ()
    assert program.seed == 3
    updated = {output for op in program.blocks[-1].ops for output in op.outputs}
    assert {var.name for var in program.vars if var.role == "parameter"} <= updated
    assert cleave.Program.parse(str(program)) == program


@pytest.mark.parametrize(
    ("task", "metrics"),
    [
        ({"task": "binary"}, {"auc", "accuracy", "calibration"}),
        ({"task": "regression"}, {"rmse"}),
        ({"task": "multiclass", "classes": 4}, {"accuracy"}),
    ],
)
def test_the_task_decides_the_metrics(task, metrics):
    program = models.mlp(Features(numeric=3, **task))

    assert {var.name for var in program.vars if var.attrs.get("metric")} == metrics


def test_options_reach_the_model_and_none_keeps_the_default():
    program = models.build("deepfm", PAIR, dim=4, hidden=None, optimizer=optim.SGD(0.1))

    assert program["fc1.weight"].shape == (2 * 4 + 3, 256)
    assert "sgd" in {op.type for op in program.blocks[-1].ops}


@pytest.mark.parametrize(
    ("name", "features", "options", "complaint"),
    [
        ("deepfn", PAIR, {}, "no model 'deepfn'; the models are linear, "),
        ("logistic", PAIR, {"dim": 4}, "logistic has no option 'dim'"),
        ("din", PAIR, {}, "needs a list that shares its ids"),
        ("sasrec", PAIR, {}, "needs a log, as in --user"),
        ("bst", models.EVENTS, {"heads": 3}, "3 heads cannot share a width of 128"),
        ("deepfm", models.EVENTS, {}, "only sasrec, bst, hstu and two_tower learn from a log"),
        ("esmm", PAIR, {}, "needs two or more binary labels"),
        ("mf", FUNNEL, {}, "predicts one label"),
        ("mmoe", FUNNEL, {"experts": 0}, "experts must be at least 1"),
        ("finalmlp", PAIR, {"hidden": [6]}, "must be a multiple of 4"),
        ("mf", Features(categorical=3), {}, "needs two categorical columns"),
        ("fm", Features(numeric=3), {}, "needs a categorical or a list column"),
        ("fm", Features(categorical=2, task="multiclass", classes=3), {}, "multiclass"),
    ],
)
def test_a_wrong_choice_is_explained(name, features, options, complaint):
    with pytest.raises(cleave.Error, match=complaint):
        models.build(name, features, **options)
