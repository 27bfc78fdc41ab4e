"""Measures what saves cost a job whose table has 10 million rows."""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from tabulate import tabulate

import cleave
from cleave import nn, optim

SLOTS, DIM, BATCH = 26, 16, 1024
RANDOM = np.random.default_rng(0)


def program():
    with cleave.Program() as result:
        ids = cleave.input("ids", [None, SLOTS], "int64")
        x = nn.flatten(nn.lookup(cleave.table("table", dim=DIM), ids))
        for width in (256, 128):
            x = nn.relu(nn.linear(x, width))
        out = nn.linear(x, 1, name="out")
        loss = nn.sigmoid_cross_entropy(out, cleave.input("label", [None, 1]))
        optim.Adagrad(0.01).minimize(nn.mean(loss))
    return result


def batches(rows, count=2000):
    """As in logs, an id's chance falls with its number."""
    ids = (rows ** RANDOM.random((count, BATCH, SLOTS))).astype(np.int64)
    labels = RANDOM.integers(2, size=(count, BATCH, 1)).astype(np.float32)
    return [{"ids": one, "label": label} for one, label in zip(ids, labels, strict=True)]


def write_rows(trainer, ids):
    for part in np.array_split(ids, -(-len(ids) // 100_000)):
        trainer.write("table", RANDOM.random((len(part), DIM), np.float32) / 100, ids=part)


def full_trainer(rows, **options):
    trainer = cleave.Trainer(program(), **options)
    write_rows(trainer, np.arange(rows))
    return trainer


def seconds(call, *arguments):
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def last_save_bytes(folder):
    return sum(path.stat().st_size for path in cleave.Checkpoint(folder).path.glob("*.*"))


def sizes(rows, folder):
    with full_trainer(rows) as trainer:
        yield "A whole save, s", seconds(trainer.save, folder)
        whole = last_save_bytes(folder)
        start = time.perf_counter()
        predictor = cleave.Predictor(folder, "out")
        yield "A new predictor, s", time.perf_counter() - start
        write_rows(trainer, RANDOM.choice(rows, rows // 100, replace=False))
        yield "A save after 1% of the rows changed, s", seconds(trainer.save, folder)
        yield "Its bytes, % of a whole save's", 100 * last_save_bytes(folder) / whole
        yield "A predictor's refresh to it, s", seconds(predictor.refresh)


def longest_steps(rows, folder, feeds):
    every = 1000
    with full_trainer(rows, checkpoint_dir=folder, checkpoint_every=every) as trainer:
        endless = itertools.cycle(feeds)
        calm = [seconds(trainer.step, next(endless)) for _ in range(every - 1)]
        yield "The longest step with no save, ms", 1000 * max(calm[10:])
        times = []
        while not (folder / "manifest.json").exists() and len(times) < every:
            times.append(seconds(trainer.step, next(endless)))
        yield "The longest step during a whole save, ms", 1000 * max(times)


def speed(rows, folder, feeds, duration, every):
    with full_trainer(rows, checkpoint_dir=folder, checkpoint_seconds=every) as trainer:
        trainer.save(folder)
        start, marks = time.perf_counter(), []

        def until_the_end():
            for feed in itertools.cycle(feeds):
                marks.append(time.perf_counter())
                if marks[-1] > start + duration:
                    return
                yield feed

        trainer.train(until_the_end())
        return len(marks) / (marks[-1] - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--seconds", type=float, default=20, help="of each timed run")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    feeds = batches(args.rows)

    def in_new_folder(measure, *arguments):
        with tempfile.TemporaryDirectory() as scratch:
            return measure(args.rows, Path(scratch), *arguments)

    figures = in_new_folder(lambda *place: list(sizes(*place)))
    figures += in_new_folder(lambda *place: list(longest_steps(*place, feeds)))
    ratios = [
        in_new_folder(speed, feeds, args.seconds, 5)
        / in_new_folder(speed, feeds, args.seconds, float("inf"))
        for _ in range(args.rounds)
    ]
    figures.append(("Speed with a save at least every 5 s, over none", statistics.median(ratios)))
    print(tabulate(figures, ["Measure", "Value"], "github", floatfmt=".3g"))


if __name__ == "__main__":
    main()
