"""Trains on public data sets with `cleave train` and with PyTorch, and compares the scores."""

import argparse
import gzip
import json
import math
import random
import shlex
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import baseline
import pandas as pd


@dataclass
class Case:
    train: str
    test: list[str]  # if empty, a fifth of `train` is held out
    model: str
    metric: str
    epochs: int
    rate: float  # the default of Cleave's model, for the baseline
    options: str = ""
    reader: str = ""  # of `baseline`, if that is not the case's name


CASES = {
    "criteo": Case("criteo/train.tsv.gz", ["criteo/test.tsv.gz"], "deepfm", "auc", 1, 0.01),
    "avazu": Case("avazu/train.csv", ["avazu/dev.csv", "avazu/test.csv"], "deepfm", "auc", 1, 0.01),
    "adult": Case("adult/adult.data", ["adult/adult.test"], "mlp", "auc", 3, 0.01, "--label last"),
    "movielens": Case("ml-latest-small/ratings.csv", [], "mf", "rmse", 2, 0.05),
    "housing": Case("housing/housing.data", [], "linear", "rmse", 100, 0.5, "--label last"),
    "mnist": Case("mnist/mnist_5k.csv.gz", [], "mlp", "accuracy", 10, 0.01, "--label last"),
}
for model in ("ffm", "autoint", "xdeepfm", "masknet", "finalmlp"):
    rate = 0.02 if model == "ffm" else 0.01
    CASES[model] = replace(CASES["criteo"], model=model, rate=rate, reader="criteo")
for model in ("shared_bottom", "mmoe", "ple", "esmm"):
    labels = "--label liked,loved --ignore rating,timestamp"
    CASES[model] = replace(
        CASES["movielens"], model=model, metric="auc", rate=0.01, options=labels, reader="likes"
    )


def hold_out(path, folder):
    """Writes a fixed, random fifth of the lines to one file and the rest, in order, to another."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        lines = file.read().splitlines()
    header = [lines.pop(0)] if lines[0][0].isalpha() else []
    held = set(random.Random(0).sample(range(len(lines)), len(lines) // 5))
    for name, wanted in [("train.txt", False), ("test.txt", True)]:
        part = [line for i, line in enumerate(lines) if (i in held) == wanted]
        (folder / name).write_text("\n".join(header + part))
    return folder / "train.txt", [folder / "test.txt"]


def add_likes(path):
    """Four stars or more are a like, and five are love."""
    frame = pd.read_csv(path)
    frame.assign(liked=1 * (frame.rating >= 4), loved=1 * (frame.rating == 5)).to_csv(
        path, index=False
    )


def cleave_score(case, train, test, seed):
    options = (
        f"--model {case.model} --epochs {case.epochs} {case.options} "
        f"--trainers 2 --pservers 2 --seed {seed} --json"
    )
    command = [sys.executable, "-m", "cleave", "train", "--data", train, "--test", *test]
    done = subprocess.run(command + shlex.split(options), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)[
        "test_auc_loved" if case.reader == "likes" else f"test_{case.metric}"
    ]


def compare(name, data, seeds, options):
    """Prints a row of the table. True unless Cleave is worse by more than seeds explain."""
    case = replace(CASES[name], options=f"{CASES[name].options} {options}")
    with tempfile.TemporaryDirectory() as folder:
        train, test = data / case.train, [data / path for path in case.test]
        if not test:
            train, test = hold_out(train, Path(folder))
        for path in [train, *test] if case.reader == "likes" else []:
            add_likes(path)
        table = getattr(baseline, case.reader or name)(train, test)
        settings = (case.model, case.metric, case.epochs, case.rate)
        ours = [cleave_score(case, train, test, seed) for seed in range(seeds)]
        theirs = [baseline.score(table, *settings, seed) for seed in range(seeds)]
    linear = f"{baseline.linear_score(table, case.metric):.4f}"
    lead = (statistics.mean(ours) - statistics.mean(theirs)) * (-1 if case.metric == "rmse" else 1)
    # Three standard errors of the difference between the means.
    noise = 3 * math.hypot(statistics.stdev(ours), statistics.stdev(theirs)) / math.sqrt(seeds)
    verdict = "within noise" if abs(lead) <= noise else "better" if lead > 0 else "worse"
    scores = [f"{statistics.mean(s):.4f} ± {statistics.stdev(s):.4f}" for s in (ours, theirs)]
    cells = [case.reader or name, case.model, case.metric, *scores, verdict, linear]
    print(f"| {' | '.join(cells)} |", flush=True)
    return verdict != "worse"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the files of docs/quality.md")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--options", default="", help="more of them, for `cleave train`")
    args = parser.parse_args()
    if args.seeds < 2:
        parser.error("seed noise takes at least 2 seeds")
    for name in args.only:
        if not (args.data / CASES[name].train).exists():
            parser.error(f"{args.data} lacks {CASES[name].train}")
    print("| Data | Model | Test metric | Cleave | PyTorch | Cleave is | Linear, scikit-learn |")
    print("| --- " * 7 + "|")
    results = [compare(name, args.data, args.seeds, args.options) for name in args.only]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
