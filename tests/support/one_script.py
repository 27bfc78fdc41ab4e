"""The training script that every engine runs, unchanged, and the check of its result."""

import json
import sys
from pathlib import Path

import numpy as np

import cleave
from cleave import nn, optim

STEPS = 10
SAMPLES = 12  # in a step, over all trainers
IDS = np.arange(50)


def model():
    with cleave.Program(seed=1) as program:
        ids = cleave.input("ids", [None], "int64")
        rows = nn.lookup(cleave.table("emb", dim=4, init=cleave.init.normal()), ids)
        error = nn.tanh(nn.linear(rows, 1)) - cleave.input("label", [None, 1])
        optim.Momentum(0.1).minimize(nn.mean(nn.square(error)))
    return program


def samples():
    ids = np.arange(STEPS * SAMPLES) * 7 % len(IDS)
    return {"ids": ids, "label": np.float32(ids % 2)[:, None]}


def train(folder):
    with cleave.Trainer(model()) as trainer:
        trainer.train(cleave.dataset(samples(), batch_size=SAMPLES // trainer.world_size))
        trainer.save(Path(folder, "checkpoint"))
        told = {"trainers": trainer.world_size, "arguments": sys.argv[2:]}
        Path(folder, f"trainer-{trainer.rank}.json").write_text(json.dumps(told))
        return trainer.rank


def command(folder):
    return [sys.executable, __file__, str(folder)]


def assert_equals_local(folder, trainers, pservers):
    from support.exactness import LocalRun, read_state  # the script itself needs only Cleave

    reports = sorted(Path(folder).glob("trainer-*.json"))
    assert [path.stem for path in reports] == [f"trainer-{rank}" for rank in range(trainers)]
    assert {json.loads(path.read_text())["trainers"] for path in reports} == {trainers}
    checkpoint = cleave.Checkpoint(Path(folder, "checkpoint"))
    assert len(list(checkpoint.path.glob("shard-*"))) == pservers
    steps = zip(*(np.split(column, STEPS) for column in samples().values()), strict=True)
    local = LocalRun(model(), [{"ids": ids, "label": label} for ids, label in steps])
    assert all(local.moved().values())
    local.assert_equals(read_state(local.program, checkpoint.read, local.ids))


if __name__ == "__main__":
    train(sys.argv[1])
