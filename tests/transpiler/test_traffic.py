"""A job sends over gRPC what its plan explains, and little more than its arrays."""

import numpy as np
import pytest

import cleave
from cleave import nn, optim
from support.jobs import ThreadJob

BATCH, SLOTS, DISTINCT, STEPS = 128, 4, 300, 20


def rows_of(table, ids):
    return nn.flatten(nn.lookup(table, ids))


def table_and_sliced_layer(ids):
    return nn.mean(nn.linear(rows_of(cleave.table("emb", 16), ids), 256))


def narrow_tables_with_the_same_ids(ids):
    return nn.mean(rows_of(cleave.table("a", 1), ids)) + nn.mean(rows_of(cleave.table("b", 2), ids))


def lookup_into_a_parameter(ids):
    return nn.mean(rows_of(cleave.parameter("w", [1000, 32]), ids))


def frozen_table_and_layer(ids):
    rows = rows_of(cleave.table("emb", 8, trainable=False), ids)
    return nn.mean(nn.linear(nn.linear(rows, 512, trainable=False), 1))


def mostly_headers(ids):
    return nn.mean(nn.linear(nn.linear(nn.cast(ids, "float32"), 2), 1))


def three_round_trips(ids):
    return nn.sqrt(nn.mean(nn.square(nn.linear(nn.cast(ids, "float32"), 2))))


def ids_from_a_parameter(ids):
    offset = nn.cast(cleave.parameter("offset", [1], trainable=False), "float32")
    computed = nn.cast(nn.cast(ids, "float32") + offset, "int64")
    return nn.mean(rows_of(cleave.table("emb", 2), computed))


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize(
    "loss_of",
    [
        table_and_sliced_layer,
        narrow_tables_with_the_same_ids,
        lookup_into_a_parameter,
        frozen_table_and_layer,
        mostly_headers,
        three_round_trips,
        ids_from_a_parameter,
    ],
)
def test_a_job_sends_and_receives_what_its_plan_explains(loss_of, mode):
    with cleave.Program() as program:
        loss = loss_of(cleave.input("ids", [None, SLOTS], "int64"))
        optim.SGD(1e-9, clip_norm=1 if loss_of is three_round_trips else None).minimize(loss)
    random = np.random.default_rng(0)
    feeds = [
        {"ids": np.resize(random.permutation(1000)[:DISTINCT], (BATCH, SLOTS))}
        for _ in range(2 * STEPS)
    ]

    def bytes_per_step(cluster):
        """What a longer call adds to a shorter one, which leaves out joining and ending."""
        with cleave.Trainer(program, mode=mode, cluster=cluster) as trainer:
            totals = []
            for steps in (1, STEPS, 2 * STEPS):
                trainer.train(feeds[:steps])
                totals.append((trainer.stats().bytes_sent, trainer.stats().bytes_received))
        return np.diff(totals, n=2, axis=0)[0] / STEPS

    explained = cleave.transpile(program, 2, 2, mode).bytes_per_step(BATCH, DISTINCT)
    for measured in ThreadJob().run(bytes_per_step):
        assert explained == pytest.approx(tuple(measured), rel=0.1)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_click_model_moves_at_most_a_twentieth_more_than_its_ids_rows_and_layers(mode):
    with cleave.Program() as program:
        rows = rows_of(cleave.table("emb", 16), cleave.input("ids", [None, 26], "int64"))
        optim.Adagrad(0.01).minimize(nn.mean(nn.linear(nn.relu(nn.linear(rows, 64)), 1)))
    batches = np.random.default_rng(0).zipf(1.05, (STEPS, 256, 26))
    distinct = sum(len(np.unique(ids)) for ids in batches)
    dense = (26 * 16 + 1) * 64 + 65
    payload = distinct * (8 + 2 * 4 * 16) + STEPS * 2 * 4 * dense

    def moved(cluster):
        with cleave.Trainer(program, mode=mode, cluster=cluster) as trainer:
            trainer.train({"ids": ids} for ids in batches)
            return trainer.stats().bytes_sent + trainer.stats().bytes_received

    for measured in ThreadJob().run(moved):
        assert 1 <= measured / payload <= 1.05
