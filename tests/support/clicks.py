"""Small models with a table and a sliced layer, their data, and their local run."""

import numpy as np

import cleave
from cleave import nn, optim

IDS = np.arange(40)
TEN_IDS = {"ids": np.arange(10)}
SLICED = {"min_block_size": 16}


def click_model(optimizer=None, dim=4, hidden="fc1"):
    with cleave.Program(seed=7) as program:
        ids = cleave.input("ids", [None, 3], "int64")
        dense = cleave.input("dense", [None, 2])
        label = cleave.input("label", [None, 1])
        rows = nn.flatten(nn.lookup(cleave.table("emb", dim=dim), ids))
        x = nn.tanh(nn.linear(nn.concat([rows, dense], axis=1), 8, name=hidden))
        logit = nn.linear(x, 1, name="out")
        loss = nn.mean(nn.sigmoid_cross_entropy(logit, label), name="loss")
        nn.auc(logit, label, name="auc")
        (optimizer or optim.Adagrad(0.2, initial_accumulator_value=0.1)).minimize(loss)
    return program


def batches(rank, count, size=6):
    random = np.random.default_rng(rank)
    feeds = []
    for _ in range(count):
        ids = random.choice(IDS, (size, 3))
        dense = random.normal(size=(size, 2)).astype("float32")
        label = (dense[:, :1] + ids[:, :1] % 2 > 0.5).astype("float32")
        feeds.append({"ids": ids, "dense": dense, "label": label})
    return feeds


def joined(*of_each_trainer):
    """The batches that one process would see: each step's, of the trainers that have one."""
    steps = []
    for step in range(max(map(len, of_each_trainer))):
        parts = [feeds[step] for feeds in of_each_trainer if step < len(feeds)]
        steps.append({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})
    return steps


def state_of(program, read):
    """Every parameter, slot and counter."""
    return {
        var.name: read(var.name, ids=IDS) if var.kind == "table" else read(var.name)
        for var in program.vars
        if var.role in ("parameter", "state")
    }


def local_state(program, feeds):
    executor = cleave.Executor()
    for feed in feeds:
        executor.run(program, feed)
    return state_of(program, lambda name, **ids: executor.read(program, name, **ids))


def assert_equals_local(state, program, feeds):
    start, expected = local_state(program, []), local_state(program, feeds)
    assert state.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(state[name], value, rtol=1e-4, atol=1e-5, err_msg=name)
        if "minimizes" in program[name].attrs:
            tolerance = 1e-5 + 1e-4 * abs(value)
            assert (abs(value - start[name]) > 100 * tolerance).any(), f"{name} hardly moved"


def train_and_read(program, data, epochs=1, **options):
    def work(cluster):
        with cleave.Trainer(program, cluster=cluster, **SLICED | options) as trainer:
            trainer.train(data[cluster.rank], epochs)
            return state_of(program, trainer.read)

    return work


def counting_model():
    """Each step moves `w` and the rows 0 to 9 by -1."""
    with cleave.Program() as program:
        rows = nn.lookup(
            cleave.table("emb", dim=8, num_rows=1000, init=0.0),
            cleave.input("ids", [None], "int64"),
        )
        optim.SGD(1).minimize(nn.sum(rows) + nn.sum(cleave.parameter("w", [1], init=0.0)))
    return program
