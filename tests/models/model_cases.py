"""A small instance of each ready-made model, and batches for it."""

import numpy as np

import cleave
from cleave.models import EVENTS, Features, Label

IDS = np.random.default_rng(0).integers(-(2**63), 2**63, size=30)
PLAIN = Features(categorical=3, numeric=2)
RICH = Features(
    categorical=2, numeric=2, lists=["tags", "words"], weighted_lists=["words"], weighted=True
)
HISTORY = Features(categorical=2, numeric=2, lists=["past", "tags"], targets={"past": 1})
TASKS = Features(
    categorical=3,
    numeric=2,
    labels=[
        "click",
        Label("stars", "regression", mean=0.4, deviation=0.5, weighted=True, weight_mean=1.25),
        Label("kind", "multiclass", classes=3),
    ],
)
FUNNEL = Features(categorical=3, numeric=2, labels=["click", Label("cart", weighted=True), "buy"])
SMALL = {"dim": 4, "hidden": [8, 6]}
BLOCKS = {"dim": 8, "hidden": [12, 8], "heads": 2, "history": 4, "dropout": 0}

# The model, its features and its options.
CASES = {
    "linear": ("linear", Features(categorical=2, numeric=3, task="regression"), {}),
    "logistic": ("logistic", RICH, {}),
    "logistic of classes": ("logistic", Features(numeric=4, task="multiclass", classes=3), {}),
    "mlp": ("mlp", Features(categorical=2, numeric=4, task="multiclass", classes=3), SMALL),
    "fm": ("fm", RICH, {"dim": 4}),
    "wide_deep": ("wide_deep", PLAIN, SMALL),
    "ctr_dnn": ("ctr_dnn", PLAIN, {"dim": 16, "hidden": [16, 16, 16]}),
    "deepfm": ("deepfm", PLAIN, {"dim": 16, "hidden": [32, 16]}),
    "deepfm of lists": ("deepfm", RICH, SMALL),
    "dcn": ("dcn", PLAIN, SMALL),
    "dlrm": ("dlrm", PLAIN, SMALL | {"bottom": [5]}),
    "mf": ("mf", Features(categorical=2, task="regression"), {"dim": 4}),
    "mlp of a standardised label": (
        "mlp",
        Features(categorical=1, numeric=2, task="regression", label_mean=0.4, label_deviation=0.5),
        SMALL,
    ),
    "din": (
        "din",
        HISTORY,
        {"dim": 8, "hidden": [16], "attention": [12], "history": 3},
    ),
    "two_tower": ("two_tower", PLAIN, {"dim": 4, "hidden": [8], "temperature": 0.5}),
    "two_tower with weights": (
        "two_tower",
        Features(categorical=3, numeric=2, weighted=True, weight_mean=1.25),
        {"dim": 4, "hidden": [8], "temperature": 0.5},
    ),
    "ffm": ("ffm", RICH, {"dim": 3}),
    "autoint": ("autoint", RICH, SMALL | {"dim": 8}),
    "xdeepfm": ("xdeepfm", PLAIN, SMALL | {"maps": [4, 3]}),
    "masknet": ("masknet", PLAIN, SMALL | {"bottleneck": 5}),
    "finalmlp": ("finalmlp", PLAIN, SMALL | {"gate": [5], "heads": 2}),
    "deepfm of several labels": ("deepfm", FUNNEL, SMALL),
    "shared_bottom": ("shared_bottom", TASKS, SMALL | {"tower": [5]}),
    "mmoe": ("mmoe", TASKS, SMALL | {"experts": 3, "tower": [5]}),
    "ple": ("ple", TASKS, SMALL | {"tower": [5]}),
    "esmm": ("esmm", FUNNEL, SMALL),
    **{name: (name, HISTORY, BLOCKS) for name in ("sasrec", "bst", "hstu")},
}
# Those that guess the next item.
EVENT_CASES = {
    **{
        f"{name} of events": (
            name,
            EVENTS,
            BLOCKS | {"dim": 16, "hidden": [24, 16], "temperature": 0.5},
        )
        for name in ("sasrec", "bst", "hstu")
    },
    "two_tower of events": ("two_tower", EVENTS, {"dim": 4, "hidden": [8], "temperature": 0.5}),
}


def draw_batch(features, rng, samples, ids=IDS):
    feed = {}
    if features.categorical:
        feed["ids"] = rng.choice(ids, size=(samples, features.categorical))
    if features.numeric:
        feed["dense"] = rng.normal(size=(samples, features.numeric)).astype(np.float32)
    for name in features.lists:
        offsets = np.cumsum([0, *rng.integers(6, size=samples)])
        feed[name] = cleave.Ragged(rng.choice(ids, size=offsets[-1]), offsets)
        if name in features.weighted_lists:
            values = rng.uniform(0.2, 1, size=offsets[-1]).astype(np.float32)
            feed[f"{name}.weights"] = cleave.Ragged(values, offsets)
    if features.weighted:
        feed["weight"] = rng.uniform(0.5, 2, size=(samples, 1)).astype(np.float32)
    for head in features.heads:
        feed[head.own("label", ".")] = rng.integers(head.classes or 2, size=(samples, 1))
        if head.name:
            feed[f"label.{head.name}.known"] = np.float32(rng.random((samples, 1)) < 0.8)
        if head.name and head.weighted:
            feed[f"weight.{head.name}"] = np.float32(rng.uniform(0.5, 2, size=(samples, 1)))
    return feed


def draw_events(program, rng, samples, ids=IDS):
    """Rows that start with a 0, and have others here and there."""
    shape = (2, samples, program["history"].shape[1])
    history, label = rng.choice(ids, size=shape) * (rng.random(shape) < 0.8)
    history[:, 0] = 0
    return {"history": history, "label": label, "ids": rng.choice(ids, size=(samples, 1))}


def parameters(program):
    return [var for var in program.vars if var.role == "parameter" and "tally" not in var.attrs]


def spread_rows(trainer, program, rng):
    """Rows start so near 0 that a mistake in their products would not show."""
    for var in parameters(program):
        if var.kind == "table":
            trainer.write(var.name, rng.normal(0, 0.5, (len(IDS), var.shape[1])), ids=IDS)
