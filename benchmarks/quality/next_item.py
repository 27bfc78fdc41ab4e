"""Trains the sequence models with `cleave train` and in PyTorch, and compares scores and times."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import sequence_twins

MODELS = ("sasrec", "bst", "hstu")
PATIENCE = 5


def in_cleave(path, model, seed):
    options = f"--model {model} --epochs 100 --patience {PATIENCE} --seed {seed} --json"
    command = [sys.executable, "-m", "cleave", "train", "--data", path, *options.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    result = json.loads(done.stdout)
    return (
        result["test_recall_at_10"],
        result["test_ndcg_at_10"],
        min(result["best_epoch"] + PATIENCE, 100),
    )


def in_pytorch(path, model, seed):
    users = [list(map(int, line.split()[1:])) for line in path.read_text().splitlines()]
    return sequence_twins.train(model, users, seed, patience=PATIENCE)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="lines of a user and its items, numbered from 1")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    print("| Model | In | Recall@10 | NDCG@10 | Epochs | Seconds |\n" + "| --- " * 6 + "|")
    for model in args.only:
        for name, train in (("Cleave", in_cleave), ("PyTorch", in_pytorch)):
            runs = []
            for seed in range(args.seeds):
                start = time.perf_counter()
                runs.append((*train(args.data, model, seed), time.perf_counter() - start))
            means = map(statistics.mean, zip(*runs, strict=True))
            print(
                "| {} | {} | {:.4f} | {:.4f} | {:.0f} | {:.0f} |".format(model, name, *means),
                flush=True,
            )


if __name__ == "__main__":
    main()
