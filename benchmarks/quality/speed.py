"""Times the steps of the newer ready-made models, beside their twins in PyTorch."""

import argparse
import dataclasses
import statistics
import time

import numpy as np
import sequence_twins
import torch
import twins
from torch.nn import functional

import cleave
from cleave import models

ROWS, FIELDS, NUMBERS, STEPS = 100_000, 26, 13, 20
SEQUENCES = ("sasrec", "bst", "hstu")


def draw_ids(rng, *shape):
    """From 1, and as unevenly as in logs: an id's chance falls with its number."""
    return (ROWS ** rng.random(shape)).astype(np.int64)


def ranker(name, batch, rng):
    """The program and its feeds, and the twin with its step."""
    labels = ["a", "b"] if name in twins.MULTI_TASK else []
    feeds, tensors = [], []
    for _ in range(STEPS):
        ids = draw_ids(rng, batch, FIELDS) + ROWS * np.arange(FIELDS)
        dense = rng.normal(size=(batch, NUMBERS)).astype(np.float32)
        label = np.float32(rng.random((batch, len(labels) or 1)) < 0.3)
        own = {f"label.{each}": label[:, [i]] for i, each in enumerate(labels)}
        known = {f"{each}.known": np.ones((batch, 1), np.float32) for each in own}
        feeds.append({"ids": ids, "dense": dense} | (own | known or {"label": label}))
        tensors.append([torch.from_numpy(each) for each in (ids, dense, label)])
    twin = twins.RANKERS[name](ROWS * FIELDS, FIELDS, NUMBERS)
    optimizer = torch.optim.Adagrad(twin.parameters(), 0.01)

    def steps():
        for ids, dense, label in tensors:
            optimizer.zero_grad()
            functional.binary_cross_entropy_with_logits(twin(ids, dense), label).backward()
            optimizer.step()

    return models.build(name, dataclasses.replace(models.CRITEO, labels=labels)), feeds, twin, steps


def next_item(name, batch, rng):
    """With an eighth as many rows as a ranker has samples, as in `cleave train`."""
    rows = draw_ids(rng, STEPS, batch // 8, 51) * (rng.random((STEPS, batch // 8, 51)) > 0.1)
    rows[..., 0] = 0
    feeds = [
        {"history": own[:, :-1].copy(), "label": own[:, 1:].copy(), "ids": own[:, :1].copy()}
        for own in rows
    ]
    twin = sequence_twins.NextItem(name, ROWS)
    optimizer = twin.optimizer()

    def steps():
        for feed in feeds:
            twin.step(optimizer, torch.from_numpy(feed["history"]), torch.from_numpy(feed["label"]))

    return models.build(name, models.EVENTS), feeds, twin, steps


def milliseconds(run):
    start = time.perf_counter()
    run()
    return (time.perf_counter() - start) / STEPS * 1000


def times_of(name, args):
    """Of a step on each side: medians of rounds that take turns, after one to warm up."""
    make = next_item if name in SEQUENCES else ranker
    program, feeds, twin, steps = make(name, args.batch_size, np.random.default_rng(0))
    if args.compile:
        twin.compile()
    with cleave.Trainer(program) as trainer:
        runs = (lambda: trainer.train(feeds), steps)
        times = [[milliseconds(run) for run in runs] for _ in range(args.rounds + 1)]
    return [statistics.median(own[1:]) for own in zip(*times, strict=True)]


def main():
    names = [*twins.RANKERS, *SEQUENCES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--compile", action="store_true", help="the twins, with torch.compile")
    args = parser.parse_args()
    torch.sparse.check_sparse_tensor_invariants.disable()
    print("| Model | Cleave, ms | PyTorch, ms | Ratio |\n" + "| --- " * 4 + "|")
    for name in args.only:
        ours, theirs = times_of(name, args)
        print(f"| {name} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.1f} |", flush=True)


if __name__ == "__main__":
    main()
