"""Batches that are large enough for tiles, whole kernels and several threads."""

import os
import subprocess
import sys

import numpy as np
import pytest

import cleave
from cleave import nn, optim
from support.exactness import LocalRun, assert_identical

SLOTS, HISTORY = 12, 21


def rows_of(table, name, *shape):
    return nn.lookup(table, cleave.input(name, [None, *shape], "int64"))


def crossed(table, dense):
    x = nn.concat([nn.flatten(rows_of(table, "ids", SLOTS)), dense], 1)
    cross = x * nn.linear(x, x.shape[1]) + x
    return nn.concat([cross, nn.relu(nn.linear(nn.relu(nn.linear(x, 128)), 136))], 1)


def masked(table, dense):
    rows = rows_of(table, "ids", SLOTS)
    x = nn.concat([dense, nn.flatten(rows), nn.sum(rows * rows, 1)], 1)
    gate = nn.sigmoid(nn.linear(nn.gelu(nn.linear(x, 64)), x.shape[1]))
    return nn.dropout(nn.tanh(nn.layer_norm(nn.linear(x * gate, 300))), 0.2)


def attending(table, dense):
    history = rows_of(table, "history", HISTORY)
    query, key = nn.linear(history, 16), nn.linear(history, 16, bias=False)
    x = nn.layer_norm(history + nn.softmax(nn.matmul(query, key, transpose_b=True)) @ history)
    parts = [nn.flatten(rows_of(table, "ids", SLOTS)), nn.mean(x, 1), dense]
    return nn.softplus(nn.linear(nn.concat(parts, 1), 80))


def pooling(table, dense):
    lists = cleave.input("lists", [None, None], "int64")
    history = cleave.input("history", [None, HISTORY], "int64")
    each = nn.tanh(nn.layer_norm(nn.linear(nn.lookup(table, lists), 70)), name="each")
    pooled = [nn.lookup(table, lists, pool="mean"), nn.lookup(table, history, pool="sum")]
    for ids in (lists, history):
        weights = nn.sigmoid(nn.cast(ids, "float32") / 1000)
        pooled.append(nn.lookup(table, ids, pool="sum", weights=weights))
    return nn.tanh(nn.linear(nn.concat([*pooled, nn.sum(each, 1), dense], 1), 200))


MODELS = {
    crossed: {"gather_matmul_grad", "gated_matmul"},
    masked: {"gather_matmul", "standardize", "standardize_grad"},
    attending: {"softmax_grad", "standardize_grad", "gather_matmul_grad"},
    pooling: {"gather_sum", "gather_sum_grad", "standardize_grad"},
}


def build(model):
    with cleave.Program(seed=4) as program:
        table = cleave.table("emb", 16, init=cleave.init.normal(0, 0.3), padding_id=0)
        logit = nn.linear(model(table, cleave.input("dense", [None, 5])), 1, name="logit")
        losses = nn.sigmoid_cross_entropy(logit, cleave.input("label", [None, 1]))
        optim.Momentum(0.05).minimize(nn.mean(losses, name="loss"))
    return program


def feeds_for(program, sizes=(1100, 333, 2700)):
    random = np.random.default_rng(1)
    for size in sizes:
        offsets = np.cumsum([0, *random.integers(0, 7, size)])
        feed = {
            "ids": random.integers(0, 3 ** np.arange(1, SLOTS + 1), (size, SLOTS)),
            "history": random.integers(0, 5000, (size, HISTORY)),
            "lists": cleave.Ragged(random.integers(0, 900, offsets[-1]), offsets),
            "dense": random.normal(size=(size, 5)),
            "label": random.integers(0, 2, (size, 1)),
        }
        yield {var.name: feed[var.name] for var in program.vars if var.role == "input"}


@pytest.mark.parametrize("model", MODELS)
def test_any_number_of_threads_gives_the_same_bits_and_the_local_runs_values(model):
    program = build(model)
    ops = [
        op for block in cleave.transpile(program).optimized_program(0).blocks for op in block.ops
    ]
    assert MODELS[model] | {"pack"} <= {op.type for op in ops}
    assert all(op.attrs["most"] < 1100 for op in ops if op.type == "tiles")
    feeds = list(feeds_for(program))
    local = LocalRun(program, feeds)
    states = []
    for threads in (1, 2, 3):
        with cleave.Trainer(program, threads=threads) as trainer:
            assert trainer.threads == threads
            trainer.train(feeds)
            states.append(local.read(trainer))
    local.assert_equals(states[0])
    assert_identical(states[0], states[1])
    assert_identical(states[0], states[2])


@pytest.mark.parametrize("model", MODELS)
def test_fetching_every_value_changes_no_bit(model):
    program = build(model)
    feeds = list(feeds_for(program, [1100]))
    local = LocalRun(program, feeds)
    everything = [op.outputs[0] for op in program.blocks[0].ops]
    expected = cleave.Executor().run(program, feeds[0], everything)
    with cleave.Trainer(program) as plain, cleave.Trainer(program) as fetching:
        plain.step(feeds[0])
        fetched = fetching.step(feeds[0], everything)
        assert_identical(local.read(plain), local.read(fetching))
    for name, value in expected.items():
        if isinstance(value, cleave.Ragged):
            np.testing.assert_array_equal(fetched[name].offsets, value.offsets)
            np.testing.assert_allclose(fetched[name].values, value.values, 1e-4, 1e-4, err_msg=name)
        else:
            np.testing.assert_allclose(fetched[name], value, 1e-4, 1e-4, err_msg=name)


@pytest.mark.parametrize("model", [crossed, masked, attending])
def test_a_prediction_depends_on_neither_threads_nor_the_rest_of_its_batch(model, tmp_path):
    program = build(model)
    (feed,) = feeds_for(program, [700])
    with cleave.Trainer(program) as trainer:
        trainer.step(feed)
        trainer.save(tmp_path)
        expected = trainer.predict(feed, "logit")["logit"]
    for threads in (1, 3):
        predictor = cleave.Predictor(tmp_path, "logit", threads=threads)
        np.testing.assert_array_equal(predictor.predict(feed)["logit"], expected)
        one = predictor.predict({name: value[699:] for name, value in feed.items()})
        np.testing.assert_array_equal(one["logit"], expected[699:])


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_fetching_a_product_that_a_slice_would_narrow_changes_no_bit(precision):
    with cleave.Program(seed=1) as program:
        weight = cleave.parameter("w", [70, 100], init=cleave.init.normal(0, 1))
        y = nn.matmul(cleave.input("x", [None, 100]), weight, transpose_b=True, name="y")
        optim.SGD(0.1).minimize(nn.mean(nn.square(nn.slice(y, 1, 3, 4))))
    feed = {"x": np.random.default_rng(0).normal(size=(50, 100))}
    weights = []
    for fetch in (["w"], ["w", "y"]):
        with cleave.Trainer(program, precision=precision) as trainer:
            weights.append(trainer.step(feed, fetch)["w"].tobytes())
    assert weights[0] == weights[1]


def test_only_a_list_that_is_not_pooled_is_gathered():
    program = cleave.transpile(build(pooling)).optimized_program(0)
    types = [op.type for block in program.blocks for op in block.ops]
    counts = [
        types.count(name) for name in ("gather", "gather_grad", "gather_sum", "gather_sum_grad")
    ]
    assert counts == [1, 1, 4, 4]


def test_an_error_within_a_tile_names_the_sample_of_the_batch():
    with cleave.Program() as program:
        a, b = (cleave.input(name, [None, None], "float32") for name in "ab")
        pooled = nn.sum(a * b, 1, keepdims=True)
        optim.SGD(0.1).minimize(nn.mean(nn.linear(nn.tanh(nn.linear(pooled, 500)), 1)))
    offsets = np.arange(9001)
    other = np.where(offsets == 8000, 7999, offsets)
    feed = {"a": cleave.Ragged(np.ones(9000), offsets), "b": cleave.Ragged(np.ones(9000), other)}
    with cleave.Trainer(program, threads=2) as trainer:
        with pytest.raises(cleave.Error, match="the lists of sample 7999 differ"):
            trainer.step(feed)
        trainer.step(feed | {"b": feed["a"]})
        assert trainer.steps == 1


def test_a_profile_trains_and_accounts_for_the_step(capsys):
    program = build(crossed)
    feeds = list(feeds_for(program))
    with cleave.Trainer(program) as plain, cleave.Trainer(program, threads=2) as trainer:
        plain.train(feeds[:2])
        profile = trainer.profile(feeds, steps=2)
        np.testing.assert_array_equal(trainer.read("logit.weight"), plain.read("logit.weight"))
        with pytest.raises(cleave.Error, match="no batch to profile"):
            trainer.profile([])
    assert (profile.steps, profile.threads) == (2, 2)
    seconds = [op.seconds for op in profile.ops]
    assert seconds == sorted(seconds, reverse=True)
    assert 0 < sum(seconds) + profile.pserver_seconds <= profile.seconds
    by_output = {op.output: op for op in profile.ops}
    logit = by_output["logit"]
    flops = 2 * (1100 + 333) / 2 * program["logit.weight"].shape[0]
    assert logit.is_product
    assert logit.share_of_peak == pytest.approx(flops / logit.seconds / profile.peak_flops)
    assert f"{profile.ops[0].output} = {profile.ops[0].op}" in capsys.readouterr().out


CORES = len(os.sched_getaffinity(0))
PRINT_THREADS = """
import cleave
with cleave.Program() as program:
    cleave.optim.SGD(0.1).minimize(cleave.nn.sum(cleave.parameter("w", [1])))
with cleave.Trainer(program) as trainer:
    print("threads", trainer.threads)
"""


def default_threads(code="", **variables):
    script, environment = code + PRINT_THREADS, os.environ | {"CLEAVE_RANK": "0"} | variables
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, timeout=60)
    return int(output.split()[1])


def test_the_default_is_the_share_of_this_process():
    alone = default_threads()
    assert 1 <= alone <= CORES
    assert (
        default_threads("import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])") == 1
    )
    assert default_threads(CLEAVE_THREADS="5") == 5
    for local, size in [("2", 2), ("1(x3),2", 2), ("1", 1)]:
        srun = {
            "SLURM_STEP_NUM_TASKS": "5",
            "SLURM_PROCID": "0",
            "SLURM_STEP_TASKS_PER_NODE": local,
        }
        assert default_threads(**srun) == max(alone // size, 1)


def test_the_trainers_of_a_launch_divide_the_cores():
    launch = [sys.executable, "-m", "cleave", "launch", "--trainers", "2", "--", sys.executable]
    output = subprocess.check_output([*launch, "-c", PRINT_THREADS], text=True, timeout=60)
    assert output.count(f"threads {max(default_threads() // 2, 1)}\n") == 2


@pytest.mark.parametrize("threads", [0, -1, 1025, 1.5, "2"])
def test_a_wrong_number_of_threads_is_refused(threads):
    with pytest.raises(cleave.Error, match="threads must be"):
        cleave.Trainer(build(crossed), threads=threads)
