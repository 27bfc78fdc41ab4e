"""What mixes the samples of a batch sees those of all sync trainers, forward and backward."""

import numpy as np
import pytest

import cleave
from cleave import init, nn, optim
from support.exactness import LocalRun, assert_equals_local, assert_identical
from support.jobs import ThreadJob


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


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("short", [0, 1])
@pytest.mark.parametrize("mix", ["norms", "in-batch", "sampled"])
def test_trainers_of_their_own_go_on_exactly_when_one_has_no_more_batches(mix, short, replicas):
    program, batches = mixing(MIXERS[mix]), feeds(12, 16, 6, 10)
    local = LocalRun(program, batches)

    def train(cluster):
        with cleave.Trainer(program, cluster=cluster, replicas=replicas) as trainer:
            halves = [
                {name: np.split(ids, 2)[trainer.rank] for name, ids in batch.items()}
                for batch in batches[:2]
            ]
            trainer.train(halves if trainer.rank == short else halves + batches[2:])
            return local.read(trainer)

    for state in ThreadJob(trainers=2, pservers=2).run(train):
        local.assert_equals(state)


@pytest.mark.parametrize("mix", ["norms", "sampled"])
def test_a_job_resumes_with_its_running_figures_on_another_number_of_trainers(mix, tmp_path):
    program, batches = mixing(MIXERS[mix]), feeds(12, 16, 6, 10)
    local = LocalRun(program, batches)

    with cleave.Trainer(program, replicas=2, pservers=2) as trainer:
        trainer.train(batches[:2])
        trainer.save(tmp_path)
    with cleave.Trainer(program, replicas=3) as trainer:
        trainer.load(tmp_path)
        trainer.train(batches[2:])
        local.assert_equals(local.read(trainer))


def test_bfloat16_on_the_wire_does_not_round_the_numbers_of_samples():
    program, batches = mixing(MIXERS["in-batch"]), feeds(1023)

    with cleave.Trainer(program, replicas=2, bfloat16_wire=True) as trainer:
        trainer.train(batches)
        np.testing.assert_allclose(
            trainer.read("w"), LocalRun(program, batches).state["w"], atol=0.01
        )


def test_running_figures_settle_however_stale_async_trainers_are():
    with cleave.Program() as program:
        optim.SGD(0.1).minimize(nn.mean(nn.batch_norm(cleave.input("x", [None, 1]), name="norm")))

    with cleave.Trainer(program, "async", replicas=16, overlap=True) as trainer:
        trainer.train([{"x": [[99], [101]] * 16}] * 100)
        figures = [trainer.read(f"norm.running_{name}")[0] for name in ("mean", "var")]

    assert figures == pytest.approx([100, 2], rel=1e-4)
