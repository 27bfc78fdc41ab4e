"""Makes a job ten times larger in one way at a time, and prints how time and memory follow."""

import argparse
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from tabulate import tabulate

import cleave
from cleave import nn, optim
from contestants.pserver_process import cpu_seconds, peak_bytes, started

USUAL = {"rows": 2_000_000, "batch": 1024, "slots": 26, "layers": 10, "trainers": 2, "pservers": 2}
FIGURES = [
    *("Start, a trainer, ms", "Start, all pservers, ms"),
    *("Step, a trainer, ms", "Step, all pservers, ms"),
    *("A trainer, MiB", "A pserver, MiB"),
]
STEPS = 30


def program(size):
    with cleave.Program() as result:
        ids = cleave.input("ids", [None, size["slots"]], "int64")
        x = nn.flatten(nn.lookup(cleave.table("table", dim=16), ids))
        for _ in range(size["layers"]):
            x = nn.tanh(nn.linear(x, 32))
        optim.Adagrad(0.01).minimize(nn.mean(nn.square(nn.linear(x, 1) - 1)))
    return result


def train(size, mode, cluster, pserver_ids):
    """One trainer's view of FIGURES: CPU time, and peak memory above an idle process's."""
    shape = size["batch"], size["slots"]
    own_rows = np.arange(cluster.rank, size["rows"], cluster.trainers)
    filling = np.resize(own_rows, (-(-len(own_rows) // np.prod(shape)), *shape))
    random = np.random.default_rng(cluster.rank)
    drawn = random.integers(size["rows"], size=(STEPS, *shape))

    def spent():
        return np.array([time.process_time(), sum(map(cpu_seconds, pserver_ids))])

    def peaks():
        return np.array([peak_bytes(os.getpid()), max(map(peak_bytes, pserver_ids))])

    idle, before = peaks(), spent()
    with cleave.Trainer(program(size), mode, cluster=cluster) as trainer:
        trainer.step({"ids": filling[0]})
        start = spent() - before
        trainer.train({"ids": ids} for ids in filling)
        assert trainer.row_count("table") == size["rows"]
        before = spent()
        trainer.train({"ids": ids} for ids in drawn)
        step = (spent() - before) / STEPS
        memory = peaks() - idle
        trainer.evaluate([])  # no pserver ends before all have been measured
    cleave.disconnect(cluster)
    return [*1000 * start, *1000 * step, *memory / 2**20]


def measure(size, mode):
    count = size["trainers"]
    with (
        started(size["pservers"]) as (addresses, ids),
        ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool,
    ):
        clusters = [cleave.Cluster(addresses, count, rank) for rank in range(count)]
        runs = [pool.submit(train, size, mode, cluster, ids) for cluster in clusters]
        return np.median([run.result() for run in runs], axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", choices=["sync", "async"], default="sync")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    sizes = {"usual": USUAL} | {
        f"{10 * count:,} {name}": USUAL | {name: 10 * count} for name, count in USUAL.items()
    }
    rounds = [[measure(size, args.mode) for size in sizes.values()] for _ in range(args.rounds)]
    usual, *grown = np.median(rounds, axis=0)
    cells = [[f"{value:.1f}" for value in usual]]
    cells += [[f"x {ratio:.1f}" for ratio in np.divide(row, usual)] for row in grown]
    rows = [[name, *row] for name, row in zip(sizes, cells, strict=True)]
    print(tabulate(rows, ["Job", *FIGURES], "github", disable_numparse=True))


if __name__ == "__main__":
    main()
