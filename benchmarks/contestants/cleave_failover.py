"""A trainer of failover.py. It logs each step, until there is a file `stop` in the folder."""

import argparse
import json
import struct
import time
from pathlib import Path

import numpy as np
import workload as w

import cleave
from cleave import nn, optim

BATCHES = 200  # for each trainer, in a pass
WRITTEN_AT_ONCE = 100_000


def program() -> cleave.Program:
    """The workload `sparse`, without its dense features."""
    with cleave.Program() as result:
        ids = cleave.input("ids", [None, w.SLOTS], "int64")
        x = nn.flatten(nn.lookup(cleave.table("table", dim=w.DIM), ids))
        out = nn.linear(nn.relu(nn.linear(x, *w.HIDDEN["sparse"])), 1)
        loss = nn.sigmoid_cross_entropy(out, cleave.input("label", [None, 1]))
        optim.Adagrad(w.RATE).minimize(nn.mean(loss))
    return result


def fill(trainer: cleave.Trainer, rows: int) -> None:
    values = np.random.default_rng(0).normal(0, w.ROW_DEVIATION, (WRITTEN_AT_ONCE, w.DIM))
    for part in np.array_split(np.arange(rows), -(-rows // WRITTEN_AT_ONCE)):
        own = part[trainer.rank :: trainer.world_size]
        trainer.write("table", values[: len(own)], ids=own)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", type=int)
    args = parser.parse_args()
    random = np.random.default_rng(0)
    cluster = cleave.Cluster.from_environment()
    count = BATCHES * w.BATCH * cluster.trainers
    # As in logs, an id's chance falls with its number.
    ids = (args.rows ** random.random((count, w.SLOTS), np.float32)).astype(np.int64) - 1
    labels = random.integers(2, size=(count, 1)).astype(np.float32)
    batches = cleave.dataset({"ids": ids, "label": labels}, batch_size=w.BATCH)

    with (
        cleave.Trainer(program()) as trainer,
        (args.folder / "steps").open("ab", buffering=0) as log,
    ):
        if trainer.steps == 0:  # else this process replaces another
            fill(trainer, args.rows)
        has_begun = False

        def note(event: cleave.Event) -> None:
            nonlocal has_begun
            if trainer.rank == 0 and event.kind == "progress":
                log.write(struct.pack("dd", time.monotonic(), event.step))
                if (args.folder / "stop").exists():
                    trainer.stop()
            elif trainer.rank > 0 and not has_begun:
                has_begun = True
                print("at work", flush=True)

        result = trainer.train(batches, until_epoch=10**6, on_event=note, report_seconds=0)
        if (left := trainer.row_count("table")) != args.rows:
            raise SystemExit(f"the table has {left} rows, not {args.rows}")
        if trainer.rank == 0:
            missing = result.steps - result.samples / (w.BATCH * trainer.world_size)
            print(json.dumps({"failovers": trainer.stats().failovers, "missing": missing}))


if __name__ == "__main__":
    main()
