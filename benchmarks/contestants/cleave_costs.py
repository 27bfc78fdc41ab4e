"""Cleave's costs other than speed: bytes on the wire, large tables, many trainers."""

import argparse
import contextlib
import itertools
import os
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import cleave_model
import numpy as np
import workload as w
from pserver_process import cpu_seconds, peak_bytes, started

import cleave
from cleave import nn, optim


@contextlib.contextmanager
def trainer_and_pserver(args, program=None, shared_memory=True):
    program = program or cleave_model.program(args.workload)
    with started() as (addresses, (pid,)):
        cluster = cleave.Cluster(addresses, shared_memory=shared_memory)
        with cleave.Trainer(program, args.mode, cluster=cluster) as trainer:
            yield trainer, pid


def distinct_ids(batches):
    return sum(len(np.unique(ids)) for ids in batches.ids)


def tcp_bytes():
    """What the kernel has counted, both ways, on this process's connections."""
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):  # noqa: PTH208
        with (
            contextlib.suppress(OSError),  # not a TCP socket
            socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as connection,
        ):
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136)
            total += sum(struct.unpack_from("QQ", info, 120))  # bytes_acked, bytes_received
    return total


def wire(args):
    """Bytes moved, over the least that ids, rows, dense parameters and their gradients take."""
    timed = w.load(args.folder, "timed0")
    with trainer_and_pserver(args, shared_memory=False) as (trainer, _):
        trainer.train(cleave_model.feeds(w.load(args.folder, "warm0")))
        before = tcp_bytes()
        trainer.train(cleave_model.feeds(timed))
        moved = tcp_bytes() - before
    dense = sum((fan_in + 1) * out for fan_in, out in itertools.pairwise(w.widths(args.workload)))
    return moved / (distinct_ids(timed) * (8 + 2 * 4 * w.DIM) + len(timed.ids) * 2 * 4 * dense)


def row(args):
    """A pserver's CPU time per row that it is asked for. Every trainer count gets the same ids."""
    timed = w.load_joined(args.folder, ["timed0", "timed1"])
    count = max(2, len(timed.ids) // 64) * 64
    batches = w.Batches(*(np.resize(part, (count, *part.shape[1:])) for part in timed))
    feeds = cleave_model.feeds(batches)

    def train(rank):
        """Each is a thread with a connection of its own, as a process would have."""
        program, own = cleave_model.program(args.workload), feeds[rank :: args.trainers]
        cluster = cleave.Cluster(addresses, args.trainers, rank, shared_memory=False)
        with cleave.Trainer(program, args.mode, cluster=cluster) as trainer:
            trainer.train(own)
            before = cpu_seconds(pid)
            trainer.train(own)
            return before, cpu_seconds(pid)

    with (
        started(options=["--threads", "1"]) as (addresses, (pid,)),
        ThreadPoolExecutor(args.trainers) as pool,
    ):
        before, after = zip(*pool.map(train, range(args.trainers)), strict=True)
    return 1e9 * (max(after) - min(before)) / distinct_ids(batches)


def fill(trainer, args):
    """Makes every row by training on it. Gives the seconds of each step."""
    feed = cleave_model.feeds(w.load(args.folder, "warm0"))[0]
    places = np.arange(w.BATCH * w.SLOTS).reshape(w.BATCH, w.SLOTS)
    seconds = []
    for first in range(0, args.rows, places.size):
        ids = (first + places) % args.rows
        start = time.monotonic()
        trainer.step(feed | {"ids": ids})
        seconds.append(time.monotonic() - start)
    assert trainer.row_count("table") == args.rows
    return seconds


def memory(args):
    """The whole pserver process at its peak, over the bytes of ids, rows and slots."""
    with trainer_and_pserver(args) as (trainer, pid):
        fill(trainer, args)
        return peak_bytes(pid) / (args.rows * (8 + 2 * 4 * w.DIM))


def small_rows(args: argparse.Namespace) -> float:
    """The most that a pserver has grown for each row, in the second half of a table's growth."""
    with cleave.Program() as program:
        table = cleave.table("table", 64, dtype="bfloat16")
        rows = nn.lookup(table, cleave.input("ids", [None], "int64"))
        optim.RowWiseAdagrad(w.RATE).minimize(nn.mean(nn.square(rows)))
    most = 0.0
    with trainer_and_pserver(args, program) as (trainer, pid):
        idle = peak_bytes(pid)
        for made in range(8192, args.rows, 8192):
            trainer.step({"ids": np.arange(made - 8192, made)})
            if made >= args.rows // 2:
                most = max(most, (peak_bytes(pid) - idle) / made)
        assert trainer.row_count("table") == made
    return most


def pause(args):
    """The milliseconds of the longest step while the table grows.

    Each step counts with the shorter of its times in two runs. A pause of the table's comes at the
    same step in both, and one of the machine's does not.
    """
    runs = []
    for _ in range(2):
        with trainer_and_pserver(args) as (trainer, _):
            runs.append(fill(trainer, args))
    return 1000 * np.min(runs, axis=0).max()


def uniform(args):
    """The milliseconds of a step whose ids are spread evenly over a full table."""
    timed = w.load(args.folder, "timed0")
    ids = np.random.default_rng(0).integers(args.rows, size=timed.ids.shape)
    with trainer_and_pserver(args) as (trainer, _):
        fill(trainer, args)
        result = trainer.train(cleave_model.feeds(timed._replace(ids=ids)))
        return 1000 * result.seconds / result.steps


def transpile(args):
    """Seconds from a program of 200 parameters to the program of the slower role."""
    with cleave.Program() as program:
        table = cleave.table("table", dim=w.DIM)
        x = nn.flatten(nn.lookup(table, cleave.input("ids", [None, w.SLOTS], "int64")))
        for _ in range(100):
            x = nn.relu(nn.linear(x, 400))
        optim.Adagrad(w.RATE).minimize(nn.mean(x))
    seconds = []
    for role in ("trainer_program", "pserver_program"):
        start = time.monotonic()
        getattr(cleave.transpile(program, trainers=1024, pservers=256, mode=args.mode), role)(0)
        seconds.append(time.monotonic() - start)
    return max(seconds)


if __name__ == "__main__":
    costs = {
        cost.__name__: cost for cost in (wire, row, memory, small_rows, pause, uniform, transpile)
    }
    parser = w.argument_parser(__doc__)
    parser.add_argument("cost", choices=costs)
    parser.add_argument("--mode", default="sync")
    parser.add_argument("--trainers", type=int, default=2)
    parser.add_argument("--rows", type=int)
    arguments = parser.parse_args()
    w.report(value=costs[arguments.cost](arguments))
