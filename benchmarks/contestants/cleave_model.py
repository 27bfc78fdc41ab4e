"""The workloads as Cleave programs."""

import workload as w

import cleave
from cleave import init, nn, optim


def program(workload):
    with cleave.Program(seed=0) as result:
        ids = cleave.input("ids", [None, w.SLOTS], "int64")
        dense = cleave.input("dense", [None, w.DENSE])
        label = cleave.input("label", [None, 1])
        table = cleave.table("table", dim=w.DIM, init=init.normal(deviation=w.ROW_DEVIATION))
        x = nn.concat([nn.flatten(nn.lookup(table, ids)), dense], axis=1)
        for width in w.HIDDEN[workload]:
            x = nn.relu(nn.linear(x, width))
        loss = nn.mean(nn.sigmoid_cross_entropy(nn.linear(x, 1), label), name="loss")
        optim.Adagrad(w.RATE).minimize(loss)
    return result


def feeds(batches, joined=1):
    """Each feed holds `joined` batches."""
    return [dict(zip(batches._fields, feed, strict=True)) for feed in batches.joined(joined).each()]
