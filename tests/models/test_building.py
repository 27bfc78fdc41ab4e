"""The ready-made models build for the features that they suit, and say why not for the others."""

import pytest

import cleave
from cleave import models, optim
from cleave.models import Features

PAIR = Features(categorical=2, numeric=3)
HISTORY = Features(categorical=2, numeric=3, lists=["past"], targets={"past": 1})


@pytest.mark.parametrize("name", models.MODELS)
def test_a_model_has_a_prediction_a_loss_and_an_update_of_every_parameter(name):
    program = models.build(name, HISTORY if name == "din" else PAIR, seed=3)

    assert program["prediction"].shape == (None, 1)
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
        ("mf", Features(categorical=3), {}, "needs two categorical columns"),
        ("fm", Features(numeric=3), {}, "needs a categorical or a list column"),
        ("fm", Features(categorical=2, task="multiclass", classes=3), {}, "multiclass"),
    ],
)
def test_a_wrong_choice_is_explained(name, features, options, complaint):
    with pytest.raises(cleave.Error, match=complaint):
        models.build(name, features, **options)
