"""Each ready-made model, on 2 trainers and 2 pservers, trains as PyTorch does in one process."""

import numpy as np
import pytest
from model_cases import CASES, IDS, draw_batch, parameters, spread_rows

import cleave
from cleave import models, optim

pytestmark = pytest.mark.peers

RATE = 0.2
ACCUMULATOR = 0.1


def tolerance(expected):
    return 1e-5 + 1e-4 * np.abs(expected)


def read(trainer, var, suffix=""):
    name = var.name + suffix
    return trainer.read(name, ids=IDS) if var.kind == "table" else trainer.read(name)


@pytest.mark.parametrize("case", CASES)
def test_twenty_steps_match_weight_by_weight(case):
    import torch
    import torch_models

    model, features, options = CASES[case]
    optimizer = optim.Adagrad(RATE, initial_accumulator_value=ACCUMULATOR)
    program = models.build(model, features, optimizer=optimizer, seed=1, **options)
    variables = parameters(program)
    rng = np.random.default_rng(1)
    batches = [draw_batch(features, rng, 15) for _ in range(20)]

    with cleave.Trainer(program, replicas=2, pservers=2, min_block_size=32) as trainer:
        spread_rows(trainer, program, rng)
        start = {var.name: read(trainer, var) for var in variables}
        for batch in batches:
            trainer.step(batch)
        trained = {var.name: (read(trainer, var), read(trainer, var, ".sum")) for var in variables}

    weights = {name: torch.tensor(value, requires_grad=True) for name, value in start.items()}
    groups = [
        {"params": [weights[var.name]], "lr": RATE * var.attrs.get("rate_multiplier", 1)}
        for var in variables
    ]
    adagrad = torch.optim.Adagrad(groups, initial_accumulator_value=ACCUMULATOR)
    for batch in batches:
        adagrad.zero_grad()
        torch_models.loss(model, weights, features, batch, IDS, trainers=2).backward()
        adagrad.step()

    for name, (value, slot) in trained.items():
        expected = weights[name].detach().numpy()
        expected_slot = adagrad.state[weights[name]]["sum"].numpy()
        np.testing.assert_allclose(value, expected, rtol=1e-4, atol=1e-5, err_msg=name)
        np.testing.assert_allclose(slot, expected_slot, rtol=1e-4, atol=1e-5, err_msg=name)
        assert np.any(np.abs(expected - start[name]) > 100 * tolerance(expected)), name


def test_every_model_has_a_case():
    assert {model for model, _, _ in CASES.values()} == set(models.MODELS)
