"""The data, the model sizes and the form of a result, which all contestants share."""

import argparse
import itertools
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

# Those of Criteo's Kaggle data.
_FULL_CARDINALITIES = (
    *(1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194),
    *(27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572),
)
CARDINALITIES = [min(count, 1_000_000) for count in _FULL_CARDINALITIES]
# Each slot has its own range of ids. There is no id 0, which PaddlePaddle's reader would drop.
*FIRST_IDS, ROWS = itertools.accumulate(CARDINALITIES, initial=1)
SLOTS, DIM, DENSE, BATCH = len(CARDINALITIES), 16, 13, 1024
HIDDEN = {"sparse": [64], "dnn": [400, 400, 400]}
RATE, ROW_DEVIATION = 0.01, 0.01
WARM_STEPS, TIMED_STEPS, TEST_STEPS = 30, 200, 8
LONG_WARM_STEPS, LONG_TIMED_STEPS = 900, 600


class Batches(NamedTuple):
    """Each array's first axis counts batches."""

    ids: np.ndarray
    dense: np.ndarray
    label: np.ndarray

    def each(self):
        return list(zip(*self, strict=True))

    def joined(self, number):
        """So many batches as one. Those left over are dropped."""
        count = len(self.ids) // number
        return Batches(*(a[: count * number].reshape(count, number * BATCH, -1) for a in self))


def widths(workload):
    return [SLOTS * DIM + DENSE, *HIDDEN[workload], 1]


def draw(count, seed):
    """Returns the batches and each sample's true click probability.

    Clicks depend on the ids, so that a model whose table does not train cannot reach a good loss.
    """
    random = np.random.default_rng(seed)
    dense = random.random((count, BATCH, DENSE), dtype=np.float32)
    logit = dense[..., 0] - 1.5
    columns = []
    for cardinality, first_id in zip(CARDINALITIES, FIRST_IDS, strict=True):
        planted = np.random.default_rng(cardinality)
        cumulative = np.cumsum(np.arange(1, cardinality + 1) ** -1.05)
        rank = np.searchsorted(cumulative, random.random((count, BATCH)) * cumulative[-1])
        columns.append(planted.permutation(cardinality)[rank] + first_id)
        if cardinality < 200:
            logit = logit + planted.normal(0, 0.5, cardinality)[rank]
    probability = 1 / (1 + np.exp(-logit[..., None]))
    label = (random.random(probability.shape) < probability).astype(np.float32)
    return Batches(np.stack(columns, -1), dense, label), probability


def log_loss(probability, label):
    return float(-np.mean(np.log(np.where(label == 1, probability, 1 - probability))))


def write_arrays(folder, steps, trainers=2):
    """Returns the test loss of predicting the click rate, and that of the true probabilities."""
    # A longer run is for batches that are joined, and these need as many steps to warm up.
    warm_steps = max(WARM_STEPS, WARM_STEPS * steps // TIMED_STEPS)

    def write(rank):
        first_seed = rank // 2 * 5 + rank % 2  # 4 is the test's
        np.savez(folder / f"warm{rank}", *draw(warm_steps, first_seed)[0])
        np.savez(folder / f"timed{rank}", *draw(steps, first_seed + 2)[0])

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(write, range(trainers)))
    test, probability = draw(TEST_STEPS, seed=4)
    np.savez(folder / "test", *test)
    return log_loss(test.label.mean(), test.label), log_loss(probability, test.label)


def load(folder, name):
    with np.load(folder / f"{name}.npz") as arrays:
        return Batches(*arrays.values())


def long_run(folder: Path) -> Batches:
    """So many steps that a spilling table has its usual rows in memory when the timing starts."""
    if not (folder / "long.npz").exists():
        np.savez(folder / "long", *draw(LONG_WARM_STEPS + LONG_TIMED_STEPS, seed=1000)[0])
    return load(folder, "long")


def load_joined(folder, names):
    """The batches of several files, one file after the other."""
    files = [load(folder, name) for name in names]
    return Batches(*map(np.concatenate, zip(*files, strict=True)))


def text_file(folder, name, suffix, line, scale=lambda dense: dense):
    """Writes a file of arrays as text, once. `line` formats a label, dense features and ids."""
    path = folder / f"{name}.{suffix}"
    if not path.exists():
        ids, dense, label = (part.reshape(-1, part.shape[-1]) for part in load(folder, name))
        draft = path.with_suffix(f".{os.getpid()}")  # trainers may write the same file at once
        np.savetxt(draft, np.hstack([label.astype(np.int64), scale(dense), ids]), line)
        draft.rename(path)
    return str(path)


def argument_parser(description, workloads=HIDDEN):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="where write_arrays wrote")
    parser.add_argument("workload", choices=workloads)
    return parser


def report(**figures):
    print(f"\nresult {json.dumps(figures)}", flush=True)


def measure(folder, rank, train, test, barrier=lambda: None, prepare=None, joined=1):
    """Warms up, times and tests one trainer.

    `train` takes what `prepare` makes of a file's name, by default a list of batches. `test` takes
    one batch's ids, dense features and labels, and returns the loss.
    """
    prepare = prepare or (lambda name: load(folder, name).joined(joined).each())
    warm, timed = prepare(f"warm{rank}"), prepare(f"timed{rank}")
    samples = load(folder, f"timed{rank}").joined(joined).label.size
    barrier()
    train(warm)
    barrier()
    start = time.monotonic()
    train(timed)
    report(start=start, end=time.monotonic(), samples=samples)
    barrier()
    if rank == 0:
        report(loss=float(np.mean([test(*batch) for batch in load(folder, "test").each()])))
    barrier()
