"""Every reader gives the same rows, and refuses the same ids."""

import contextlib

import numpy as np
import pytest

import cleave
from cleave import nn, optim
from support.jobs import free_addresses, in_thread


def model():
    with cleave.Program() as program:
        table = cleave.table("emb", dim=2, num_rows=5, padding_id=-1, init=3.0)
        rows = nn.lookup(table, cleave.input("ids", [None], "int64"))
        w = cleave.parameter("w", [2, 1], init=np.float32([[1], [2]]))
        optim.Adagrad(0.1, initial_accumulator_value=0.5).minimize(nn.mean(rows @ w))
    return program


@pytest.fixture(params=["trainer", "checkpoint", "local executor", "trainer program"])
def read(request, tmp_path):
    program = model()
    with contextlib.ExitStack() as stack:
        if request.param in ("trainer", "checkpoint"):
            trainer = stack.enter_context(cleave.Trainer(program))
            trainer.save(tmp_path)
            yield trainer.read if request.param == "trainer" else cleave.Checkpoint(tmp_path).read
        elif request.param == "local executor":
            yield lambda name, ids: cleave.Executor().read(program, name, ids)
        else:
            plan = cleave.transpile(program, trainers=1, pservers=1)
            cluster = cleave.Cluster(free_addresses(1))
            served = in_thread(cleave.Executor(cluster).run, plan.pserver_program(0))
            stack.callback(served.result, 30)
            executor = stack.enter_context(cleave.Executor(cluster))
            yield lambda name, ids: executor.read(plan.trainer_program(0), name, ids)


def test_padding_bounds_and_dense_rows(read):
    assert read("emb", [4, -1]).tolist() == [[3, 3], [0, 0]]
    assert read("emb.sum", [4, -1]).tolist() == [[0.5, 0.5]] * 2
    assert read("w", [1]).tolist() == [[2]]
    for name in ("emb", "emb.sum", "w"):
        with pytest.raises(cleave.Error, match=f"id 5 is outside '{name}', which has . rows"):
            read(name, [5])


def test_a_warm_start_from_an_empty_path_says_so():
    with cleave.Trainer(model()) as trainer, pytest.raises(cleave.Error, match="an empty path"):
        trainer.warm_start("")
