"""A trainer whose speed a test controls, and a process that asks its job for the test."""

import json
import sys
import time
from pathlib import Path

import numpy as np

import cleave
from cleave import nn, optim
from support.exactness import read_state

EPOCHS, BATCHES, BATCH = 8, 60, 8
STEPS = EPOCHS * BATCHES
SAVE_EVERY = 20
IDS = np.arange(2000)


class Board:
    """A mapped file, in which each trainer shows its step and the test sets the pace."""

    def __init__(self, folder, trainers=None):
        path = folder / "board"
        if trainers:
            np.zeros(1 + trainers, np.int64).tofile(path)
        self._cells = np.memmap(path, np.int64)
        self.steps = self._cells[1:]

    def hurry_until(self, step):
        self._cells[0] = step

    def pace(self, rank, step):
        """The fewer steps are left, the longer each takes, so they outlast a slow test."""
        self.steps[rank] = step
        if step >= self._cells[0]:
            time.sleep(min(20 / max(STEPS - step, 1), 0.5))


def model():
    with cleave.Program(seed=5) as program:
        ids = cleave.input("ids", [None, 3], "int64")
        rows = nn.flatten(nn.lookup(cleave.table("emb", 4), ids))
        hidden = nn.dropout(nn.batch_norm(nn.tanh(nn.linear(rows, 8))), 0.1)
        error = nn.squared_error(nn.linear(hidden, 1), cleave.input("y", [None, 1]))
        optim.Adam(0.02).minimize(nn.mean(error))
    return program


def state_of(read):
    return read_state(model(), read, {"emb": IDS})


def train(trainer, **options):
    random = np.random.default_rng(0)
    count = BATCHES * BATCH * trainer.world_size - 5  # the last batch of a pass is short
    samples = {"ids": random.choice(IDS, (count, 3)), "y": random.random((count, 1), np.float32)}
    batches = cleave.dataset(samples, batch_size=BATCH, shuffle=True)
    trainer.train(batches, until_epoch=EPOCHS, **options)
    return state_of(trainer.read)


def be_trainer(folder):
    board = Board(folder)
    saves = {"checkpoint_dir": folder / "saves", "checkpoint_every": SAVE_EVERY}
    with cleave.Trainer(model(), copies=2, **saves) as trainer:
        rank = trainer.rank
        state = train(trainer, on_event=lambda at: board.pace(rank, at.step), report_seconds=0)
        np.savez(folder / f"state-{rank}", **state)
        print(trainer.stats().failovers)


def be_operator():
    """Each line is a call of cleave.status or cleave.resize."""
    for name, address, options in map(json.loads, sys.stdin):
        cluster = cleave.Cluster(dead_seconds=options.pop("seconds", 5))
        try:
            answer = getattr(cleave, name)(address, cluster=cluster, **options)
        except cleave.Error as error:
            answer = f"error: {error}"
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    be_trainer(Path(sys.argv[1])) if sys.argv[1:] else be_operator()
