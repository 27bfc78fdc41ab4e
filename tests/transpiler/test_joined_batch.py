"""What mixes the samples of a batch sees those of all sync trainers, forward and backward."""

import numpy as np
import pytest

import cleave
from cleave import init, nn, optim
from support.exactness import assert_equals_local, assert_identical


def norms(y, _table, _ids):
    deeper = nn.linear(nn.dice(y) * nn.batch_norm(y * y), 3, bias=False)
    return nn.square(nn.tanh(nn.batch_norm(deeper)) - 0.5)


def every_pair(y, _table, _ids):
    return nn.softmax_cross_entropy(nn.matmul(y, y, transpose_b=True), nn.sample_index(y))


MIXERS = {
    "norms": norms,
    "every pair": every_pair,
    "in-batch": lambda y, table, ids: nn.in_batch_softmax(y, nn.lookup(table, ids), ids),
    "sampled": lambda y, table, ids: nn.sampled_softmax_cross_entropy(y, table, ids, 8),
    "centred": lambda y, *_: nn.square(nn.tanh(y - nn.mean(y, axis=0)) - 1),
    "by place": lambda y, *_: nn.tanh(y) * nn.cast(nn.sample_index(y), "float32")[:, None],
}


def mixing(mix, **options):
    with cleave.Program(seed=3, **options) as program:
        table = cleave.table("emb", 4, init=init.normal(0, 0.5))
        users, items = (cleave.input(name, [None], "int64") for name in ("users", "items"))
        y = nn.lookup(table, users) @ cleave.parameter("w", [4, 4])
        optim.Adagrad(0.3, initial_accumulator_value=0.1).minimize(nn.mean(mix(y, table, items)))
    return program


def feeds(*sizes):
    random = np.random.default_rng(0)
    return [{name: random.integers(40, size=n) for name in ("users", "items")} for n in sizes]


@pytest.mark.parametrize("trainers", [2, 5])
@pytest.mark.parametrize("mix", MIXERS)
@pytest.mark.usefixtures("each_device")
def test_a_step_equals_the_local_run_with_the_same_bits_on_any_pservers(mix, trainers):
    program, batches = mixing(MIXERS[mix]), feeds(23, 4, 0, 16, 9)

    states = [assert_equals_local(program, batches, replicas=trainers, pservers=n) for n in (1, 3)]

    assert_identical(*states)


@pytest.mark.parametrize("mix", MIXERS)
def test_the_scope_of_a_trainer_needs_no_exchange(mix):
    for scope, joins in (("job", True), ("trainer", False)):
        plan = cleave.transpile(mixing(MIXERS[mix], batch_scope=scope), trainers=2)
        assert ("all_reduce" in str(plan.trainer_program(0))) == joins


@pytest.mark.parametrize("mix", ["norms", "in-batch"])
def test_a_bad_batch_on_one_trainer_changes_nothing_and_training_goes_on(mix):
    def scaled(y, table, ids):
        return MIXERS[mix](y * cleave.input("scale", [None, 1]), table, ids)

    good = feeds(8)[0] | {"scale": np.ones((8, 1))}
    bad = good | {"scale": [[1]] * 7 + [[np.inf]]}
    weights = []
    for fails in (False, True):
        with cleave.Trainer(mixing(scaled), replicas=2) as trainer:
            if fails:
                with pytest.raises(cleave.NotFinite):
                    trainer.step(bad)
            trainer.step(good)
            weights.append({"w": trainer.read("w")})

    assert_identical(*weights)
