"""Each ready-made model, on 2 trainers and 2 pservers over gRPC, trains as PyTorch does alone."""

import numpy as np
import pytest
from model_cases import CASES, EVENT_CASES, IDS, draw_batch, draw_events, parameters, spread_rows

import cleave
from cleave import models, nn, optim
from support.exactness import tolerance
from support.jobs import ThreadJob

RATE = 0.2
ACCUMULATOR = 0.1


def samples_of(feed, first, end):
    return {
        name: cleave.Ragged(
            value.values[value.offsets[first] : value.offsets[end]],
            value.offsets[first : end + 1] - value.offsets[first],
        )
        if isinstance(value, cleave.Ragged)
        else value[first:end]
        for name, value in feed.items()
    }


def read(trainer, var, suffix=""):
    name = var.name + suffix
    return trainer.read(name, ids=IDS) if var.kind == "table" else trainer.read(name)


def draws_of(labels, count=1024):
    """The places of the negatives: even steps over the labels, from a start that they decide."""
    with cleave.Program() as program:
        ids, table = (
            cleave.input("ids", [None, labels.shape[1]], "int64"),
            cleave.table("t", 1, padding_id=0),
        )
        nn.sampled_softmax_cross_entropy(nn.lookup(table, ids), table, ids, count)
    names = [op.outputs[0] for op in program.blocks[0].ops if op.type == "draw_ids"]
    drawn, samples = map(cleave.Executor().run(program, {"ids": labels}, names).get, names)
    places = np.argwhere(labels != 0)
    for start in range(len(places)):
        rows, columns = places[(start + np.arange(count) * len(places) // count) % len(places)].T
        if (labels[rows, columns] == drawn).all() and (rows == samples).all():
            return list(zip(rows, columns, strict=True))
    raise AssertionError("the draws are not even steps")


@pytest.mark.peers
@pytest.mark.parametrize("case", CASES | EVENT_CASES)
def test_ten_and_twenty_steps_match_weight_by_weight(case):
    import torch
    import torch_models

    model, features, options = (CASES | EVENT_CASES)[case]
    optimizer = optim.Adagrad(RATE, initial_accumulator_value=ACCUMULATOR)
    program = models.build(model, features, optimizer=optimizer, seed=1, **options)
    variables = parameters(program)
    tallies = [var for var in program.vars if "tally" in var.attrs]
    rng = np.random.default_rng(1)
    batches = [
        draw_events(program, rng, 15) if features.events else draw_batch(features, rng, 15)
        for _ in range(20)
    ]
    shares = [(samples_of(batch, 0, 8), samples_of(batch, 8, 15)) for batch in batches]

    def train(cluster):
        with cleave.Trainer(program, cluster=cluster, min_block_size=32) as trainer:
            spread_rows(trainer, program, np.random.default_rng(2))
            start = {var.name: read(trainer, var) for var in variables}
            states = {}
            for step, parts in enumerate(shares, 1):
                trainer.step(parts[trainer.rank])
                if step in (10, 20):
                    states[step] = {
                        var.name: (read(trainer, var), read(trainer, var, ".sum"))
                        for var in variables
                    } | {var.name: (read(trainer, var), None) for var in tallies}
            return start, states

    (start, states), other = ThreadJob(trainers=2, pservers=2).run(train)
    np.testing.assert_equal(other, (start, states))

    weights = {name: torch.tensor(value, requires_grad=True) for name, value in start.items()}
    weights |= {var.name: torch.zeros(len(IDS), 1) for var in tallies}
    groups = [
        {"params": [weights[var.name]], "lr": RATE * var.attrs.get("rate_multiplier", 1)}
        for var in variables
    ]
    adagrad = torch.optim.Adagrad(groups, initial_accumulator_value=ACCUMULATOR)
    for step, batch in enumerate(batches, 1):
        adagrad.zero_grad()
        if features.events:
            torch_models.next_item_loss(
                model, weights, batch, IDS, draws_of(batch["label"])
            ).backward()
        else:
            torch_models.loss(model, weights, features, batch, IDS).backward()
        adagrad.step()
        for name, (value, slot) in states.get(step, {}).items():
            expected = weights[name].detach().numpy()
            if slot is None:
                np.testing.assert_array_equal(value, expected)
                continue
            expected_slot = adagrad.state[weights[name]]["sum"].numpy()
            where = f"{name} after {step} steps"
            np.testing.assert_allclose(value, expected, rtol=1e-4, atol=1e-5, err_msg=where)
            np.testing.assert_allclose(slot, expected_slot, rtol=1e-4, atol=1e-5, err_msg=where)
            assert np.any(np.abs(expected - start[name]) > 100 * tolerance(expected)), where


def test_every_model_has_a_case():
    assert {model for model, _, _ in CASES.values()} == set(models.MODELS)
