"""The options of `cleave train` that choose the model and its optimizer."""

import argparse
import dataclasses
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import cleave
from cleave import models, optim
from cleave.cli._arguments import WrongCall, given, number_between, spell, whole_number
from cleave.cli._data import READING, ROLES
from cleave.cli._run_folder import RunFolder
from cleave.cli._schema import has_role

# Each with its default rate. Every model brings an Adagrad at the rate that suits it.
_OPTIMIZERS: dict[str, tuple[Any, float | None]] = {
    "adagrad": (optim.Adagrad, None),
    "rowwise-adagrad": (optim.RowWiseAdagrad, 0.01),
    "adam": (optim.Adam, 0.001),
    "sgd": (optim.SGD, 0.01),
    "momentum": (optim.Momentum, 0.01),
    "ftrl": (optim.FTRL, 0.1),
}
# These decide which variables a model has.
_SHAPE = ("model", "dim", "hidden", "optimizer")
# For each option that bounds the tables, its name in `cleave.table` and its default.
_TABLES = {
    "admit-after": ("admit_after", 1),
    "expire-after": ("expire_after", None),
    "max-rows": ("max_rows", None),
    "table-dtype": ("dtype", "float32"),
}
_MOST_ROWS = 2**60


def _widths(text: str) -> list[int]:
    return [whole_number(1)(width.strip()) for width in text.split(",")]


def _or_none(parse: Callable[[str], int]) -> Callable[[str], int | str]:
    return lambda text: text if text == "none" else parse(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add(
        "--model",
        type=lambda name: name.lower().replace("-", "_"),
        choices=list(models.MODELS),
        help="(default: deepfm; mlp without categorical columns or with several classes; mmoe for "
        "several labels; sasrec for a log of events)",
    )
    add("--dim", type=whole_number(1), metavar="N", help="the width of a row (default: mostly 16)")
    add("--hidden", type=_widths, metavar="N,N", help="the widths of the hidden layers")
    add("--optimizer", choices=list(_OPTIMIZERS), help="(default: adagrad)")
    rates = ", ".join(f"{rate} for {name}" for name, (_, rate) in _OPTIMIZERS.items() if rate)
    add(
        "--learning-rate",
        type=number_between(0),
        metavar="RATE",
        help=f"(default: the model's own for adagrad, {rates})",
    )

    add = parser.add_argument_group(
        "tables", "These hold for each table. --init-from keeps them, and `none` lifts a bound."
    ).add_argument
    add(
        "--admit-after",
        type=whole_number(1),
        metavar="STEPS",
        help="give an id a row only once it has been in this many steps (default: 1)",
    )
    add(
        "--expire-after",
        type=_or_none(whole_number(0, _MOST_ROWS)),
        metavar="STEPS",
        help="drop a row that has not been updated for longer",
    )
    add(
        "--max-rows",
        type=_or_none(whole_number(1, _MOST_ROWS)),
        metavar="N",
        help="at this size, the rows updated least often and longest ago make room",
    )
    add(
        "--table-dtype",
        choices=["float32", "bfloat16", "float16"],
        help="of the rows as stored (default: float32)",
    )


def _without_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    """To spell out a model's default makes no other model."""
    options = inspect.signature(models.MODELS[settings["model"]]).parameters
    defaults = {name: options[name].default for name in ("dim", "hidden") if name in options}
    return settings | {
        name: None
        for name, default in defaults.items()
        if settings[name] == (list(default) if name == "hidden" else default)
    }


def choose(
    args: argparse.Namespace, schema: cleave.Schema, origin: RunFolder | None
) -> dict[str, Any]:
    """The model's settings and the column roles that were given, by the names of the options."""
    chosen = given(args, _SHAPE + ROLES)
    if origin:
        held = origin.read_settings()
        for name, value in chosen.items():
            plain = _without_defaults(held | {name: value})[name]
            if held.get(name) not in (value, plain) and not has_role(schema, name, value):
                raise WrongCall(
                    f"--init-from keeps the model and columns of {origin.path}, which had "
                    f"--{name} {spell(held.get(name))}: leave --{name} out"
                )
        chosen = {}
        defaults = {
            k: v for k, v in held.items() if k in (*_SHAPE, *ROLES, *_TABLES, "learning-rate")
        }
    else:
        factorable = schema.categorical and schema.task != "multiclass"
        plain = "mmoe" if schema.labels[1:] else "deepfm" if factorable else "mlp"
        defaults = {
            "model": "sasrec" if args.is_log else plain,
            "dim": None,
            "hidden": None,
            "optimizer": "adagrad",
            "learning-rate": _OPTIMIZERS[args.optimizer or "adagrad"][1],
        }
    rate = args.learning_rate or defaults["learning-rate"]
    settings = _without_defaults(defaults | chosen | {"learning-rate": rate})
    for option, (_, default) in _TABLES.items():
        if (value := getattr(args, option.replace("-", "_"))) is not None:
            settings[option] = None if value in (default, "none") else value
    return settings


def _weight_mean(schema: cleave.Schema, args: argparse.Namespace) -> float:
    """For a schema of version 1, which lacks it. No option of the training changes it."""
    options = given(args, READING)
    options["skip_bad_lines"] = True  # those are for training to report
    data = schema.dataset(args.data, batch_size=4096, shuffle=True, **options)
    weights = [feed["weight"].astype(float) for feed in itertools.islice(data, 32)]
    total = sum(each.sum() for each in weights)
    return float(total / sum(map(len, weights))) if total else 1


def build(
    settings: dict[str, Any], schema: cleave.Schema, args: argparse.Namespace
) -> cleave.Program:
    options = inspect.signature(models.MODELS[settings["model"]]).parameters
    for name in ("dim", "hidden"):
        if settings[name] is not None and name not in options:
            raise WrongCall(f"--model {settings['model']} has no --{name}")
    optimizer, rate = _OPTIMIZERS[settings["optimizer"]][0], settings["learning-rate"]
    tables = {
        name: settings[option]
        for option, (name, _) in _TABLES.items()
        if settings.get(option) is not None
    }
    features = models.EVENTS if args.is_log else models.Features.of(schema)
    features = dataclasses.replace(features, tables=tables, grouped=args.group is not None)
    binary = settings["model"] not in ("linear", "two_tower") and "binary" in {
        head.task for head in features.heads
    }
    if features.grouped and not binary:
        raise WrongCall(
            "--group is for a group AUC, which needs a binary label and a model that ranks"
        )
    if features.weighted and not features.labels and schema.weight_mean is None:
        features = dataclasses.replace(features, weight_mean=_weight_mean(schema, args))
    return models.build(
        settings["model"],
        features,
        dim=settings["dim"],
        hidden=settings["hidden"],
        optimizer=rate and optimizer(rate),
        seed=args.seed,
    )


def describe(settings: dict[str, Any]) -> str:
    names = [
        name for name in (*_SHAPE, "learning-rate", *_TABLES) if settings.get(name) is not None
    ]
    return ", ".join(f"{name} {spell(settings[name])}" for name in names)
