"""Fits the CPU time of a sync step to small jobs, checks it on larger ones, and extrapolates."""

import argparse
import multiprocessing
import os
import secrets
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tabulate import tabulate

import cleave

sys.path.insert(0, str(Path(__file__).with_name("contestants")))
import cleave_model
import workload as w
from pserver_process import cpu_seconds, started

STEPS, PASSES = 8, 4
DENSE_BYTES = 4 * sum(np.multiply(np.add(w.widths("sparse")[:-1], 1), w.widths("sparse")[1:]))
DENSE_BLOCKS = 3  # into which the transpiler cuts the first layer, on any larger cluster
BYTES_PER_ROW = 8 + 2 * 4 * w.DIM  # that a host sends, as a trainer and as a pserver


class Job(NamedTuple):
    trainers: int
    pservers: int
    batch: int = w.BATCH


FITTED = [Job(t, p, b) for t, p in ((4, 2), (4, 8), (8, 8)) for b in (32, 256, w.BATCH)]
CHECKED = [Job(2, 2), Job(16, 16), Job(32, 32), Job(48, 16), Job(16, 48)]


def distinct(ids: np.ndarray) -> float:
    return float(np.mean([len(np.unique(batch)) for batch in ids]))


def train(cluster: cleave.Cluster, batches: w.Batches, pserver_ids: list[int]) -> np.ndarray:
    """The CPU seconds of a step, for this trainer and for all pservers."""

    def spent() -> np.ndarray:
        return np.array([time.process_time(), sum(map(cpu_seconds, pserver_ids))])

    feeds = [dict(zip(batches._fields, batch, strict=True)) for batch in batches.each()]
    with cleave.Trainer(cleave_model.program("sparse"), cluster=cluster, threads=1) as trainer:
        trainer.train(feeds)
        before = spent()
        trainer.train(feeds * PASSES)
        seconds = spent() - before
        trainer.evaluate([])  # no pserver ends before all have been measured
    cleave.disconnect(cluster)
    return seconds / (STEPS * PASSES)


def measure(job: Job, samples: w.Batches) -> np.ndarray:
    """A trainer's CPU seconds in a step, and those that all pservers spend on one trainer."""
    with (
        started(job.pservers, ["--threads", "1"]) as (addresses, ids),
        ProcessPoolExecutor(job.trainers, multiprocessing.get_context("spawn")) as pool,
    ):
        runs = []
        for rank in range(job.trainers):
            own = w.Batches(*(part[rank * STEPS :][:STEPS, : job.batch] for part in samples))
            cluster = cleave.Cluster(addresses, job.trainers, rank, encrypt=True)
            runs.append(pool.submit(train, cluster, own, ids))
        return np.median([run.result() for run in runs], axis=0) / [1, job.trainers]


def terms(job: Job, samples: w.Batches) -> list[float]:
    """What one trainer's step has: exchanges, distinct rows, and the dense parameters."""
    return [job.pservers, distinct(samples.ids[:STEPS, : job.batch]), 1]


def fit(counts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """The cost of each term that leaves the least relative error."""
    return np.linalg.lstsq(counts / seconds[:, None], np.ones(len(seconds)))[0]


def busiest_share(ids: np.ndarray, hosts: int) -> float:
    """One pserver's rows over the mean. Frequent ids come from every trainer, and fall unevenly."""
    _, batches = np.unique(np.concatenate([np.unique(batch) for batch in ids]), return_counts=True)
    rows = np.bincount(np.random.default_rng(0).integers(hosts, size=len(batches)), batches)
    return float(rows.max() / rows.mean())


def extrapolate(
    hosts: int, replicas: int, costs: np.ndarray, samples: w.Batches, gigabits: float
) -> list[float]:
    """The busiest host's CPU seconds for compute, updates and exchanges, then its network's."""
    trainer, pserver = costs
    joined = samples.joined(replicas).ids
    rows = distinct(joined[:STEPS]) * busiest_share(joined, hosts)
    compute = replicas * (trainer[1] * distinct(samples.ids[:STEPS]) + trainer[2])
    update = pserver[1] * rows + pserver[2] * hosts / DENSE_BLOCKS
    sent = rows * BYTES_PER_ROW + DENSE_BYTES * (1 + hosts / DENSE_BLOCKS)
    exchanges = hosts * (trainer[0] + pserver[0])
    return [compute, update, exchanges, 8e-9 * sent / gigabits]


def show(rows: list[list[object]], *headers: str) -> None:
    print(tabulate(rows, headers, "github", floatfmt=".3g"), end="\n\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--speedup", type=float, default=8, help="of a host's cores over one")
    parser.add_argument("--gigabits", type=float, default=25, help="of a host's network")
    args = parser.parse_args()
    os.environ |= {"CLEAVE_ENCRYPT": "1", "CLEAVE_TOKEN": secrets.token_hex(16)}
    jobs = FITTED + CHECKED
    samples, _ = w.draw(STEPS * max(job.trainers for job in jobs), seed=0)
    seconds = np.median([[measure(job, samples) for job in jobs] for _ in range(args.rounds)], 0)
    counts = np.array([terms(job, samples) for job in jobs])
    costs = np.array([fit(counts[: len(FITTED)], role[: len(FITTED)]) for role in seconds.T])
    roles = [[name, *1e6 * cost] for name, cost in zip(("Trainer", "Pservers"), costs, strict=True)]
    show(roles, "Microseconds", "An exchange", "A row", "The dense parameters")
    checks = [
        [*job, *1e3 * real, *real / (costs @ count)]
        for job, real, count in zip(jobs, seconds, counts, strict=True)
    ]
    show(checks, *Job._fields, "Trainer, ms", "Pservers, ms", "Over the model", "Over the model")
    # With more processes each exchange finds the caches colder, so the largest job counts.
    unexplained = (seconds - counts @ costs.T) / counts[:, :1]
    costs[:, 0] += unexplained[np.argmax([job.trainers * job.pservers for job in jobs])]
    show([[*1e6 * costs[:, 0]]], "An exchange in the largest job: a trainer's", "A pserver's")
    rows = []
    for hosts, replicas in ((100, 1), (1000, 1), (100, 16), (1000, 16)):
        parts = np.array(extrapolate(hosts, replicas, costs, samples, args.gigabits))
        # The parts follow one another. Exchanges may spread over the cores, or at worst not at all.
        steps = [(parts / [args.speedup, args.speedup, on, 1]).sum() for on in (args.speedup, 1)]
        speeds = hosts * replicas * w.BATCH / np.array(steps) / 1e6
        rows.append([hosts, replicas, *1e3 * parts, *speeds])
    times = ("Compute, ms", "Updates, ms", "Exchanges, ms", "Network, ms")
    show(rows, "Hosts", "Replicas", *times, "Million samples/s", "With exchanges on one core")


if __name__ == "__main__":
    main()
