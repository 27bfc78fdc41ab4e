"""Trains, on a GPU, a table of a given size that stays in host memory."""

import argparse
import time

import numpy as np

import cleave
from cleave import nn, optim

WIDTH, BATCH = 1024, 4096


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gigabytes", type=float, help="more than the GPU has")
    parser.add_argument("--pservers", type=int, default=8, help="threads (default: 8)")
    args = parser.parse_args()
    steps = int(args.gigabytes * 1e9 / (BATCH * WIDTH * 4)) + 1
    with cleave.Program() as program:
        ids = cleave.input("ids", [None], "int64")
        rows = nn.lookup(cleave.table("table", WIDTH, init=1.0), ids)
        optim.SGD(0.25).minimize(nn.sum(nn.square(rows)))

    with cleave.Trainer(program, device="cuda", pservers=args.pservers) as trainer:
        start = time.monotonic()
        trainer.train({"ids": np.arange(BATCH) + step * BATCH} for step in range(steps))
        seconds = time.monotonic() - start
        count = trainer.row_count("table")
        assert count == steps * BATCH
        assert (trainer.read("table", ids=np.arange(0, count, 997)) == 0.5).all()
    print(
        f"{count:,} rows, {count * WIDTH * 4 / 1e9:.1f} GB, each trained once, in {seconds:.0f} s"
    )


if __name__ == "__main__":
    main()
