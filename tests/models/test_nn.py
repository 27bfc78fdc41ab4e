"""The functions of `nn` give what NumPy gives, and explain a mistake at the line that made it."""

import os
import subprocess
import sys

import numpy as np
import pytest
from nn_cases import CASES, SHAPES, assert_matches_numpy, declare, draw, program_of_all_cases
from sklearn.metrics import roc_auc_score

import cleave
from cleave import nn


def run(build, feed):
    with cleave.Program() as program:
        name = build(declare()).name
    return cleave.Executor().run(program, feed, fetch=[name])[name]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.usefixtures("each_device")
def test_a_function_gives_what_numpy_gives(case):
    feed = draw(11)

    assert_matches_numpy(case, run(CASES[case][0], feed), feed)


def program_that_trains(case):
    """Each float input is scaled by a parameter, which so collects its gradient."""
    with cleave.Program() as program:
        variables = declare()
        for name, shape in (SHAPES | {"amounts": []}).items():
            scale = cleave.parameter(f"{name}_scale", shape, init=1)
            setattr(variables, name, getattr(variables, name) * scale)
        result = nn.cast(CASES[case][0](variables), "float32")
        cleave.optim.SGD(1).minimize(nn.sum(nn.tanh(result * 0.1 + 0.5)) + nn.sum(variables.x))
    return program


@pytest.mark.parametrize("case", CASES)
def test_a_gpu_gives_the_gradients_that_the_cpu_gives(case, gpu):
    program, zeros = program_that_trains(case), np.zeros(12, np.int64)
    empty_lists = {name: cleave.Ragged(zeros[:0], zeros) for name in ("lists", "amounts")}
    weights = [var.name for var in program.vars if var.role == "parameter" and var.kind == "dense"]

    for feed in (draw(11), draw(11) | empty_lists):
        on_cpu, on_gpu = (cleave.Executor(device=device) for device in ("cpu", gpu))
        for executor in (on_cpu, on_gpu):
            executor.run(program, feed, fetch=[])

        assert (on_cpu.read(program, "x_scale") != 1).any()
        for name in weights:
            actual, expected = (each.read(program, name) for each in (on_gpu, on_cpu))
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, err_msg=name)


def test_every_function_has_a_case():
    elsewhere = {"auc", "group_auc", "batch_norm", "dice", "gru", "sampled_softmax_cross_entropy"}
    tested = {case.split()[0] for case in CASES} | elsewhere

    assert {name for name in vars(nn) if not name.startswith("_")} <= tested


@pytest.mark.usefixtures("each_device")
def test_every_function_takes_a_batch_of_no_samples():
    program, names = program_of_all_cases()

    results = cleave.Executor().run(program, draw(0), fetch=names.values())

    for case, name in names.items():
        assert results[name].shape == tuple(length or 0 for length in program[name].shape), case
    assert results[names["mean"]] == results[names["weighted mean"]] == 0


PRODUCTS = """
import numpy as np, cleave
from cleave import nn, optim

rng = np.random.default_rng(0)
dense = [(1, 1, 1), (5, 3, 1), (7, 1, 17), (13, 429, 64), (300, 257, 33), (40, 70, 530)]
mostly_zeros = [(64, 64, 112), (131, 70, 125), (530, 577, 259)]
for m, k, n in dense + mostly_zeros:
    a, b, dy = (rng.integers(-4, 5, s).astype(np.float32) for s in [(m, k), (k, n), (m, n)])
    if (m, k, n) in mostly_zeros:
        a, dy = (each * (rng.random(each.shape) < 0.3) for each in (a, dy))
    with cleave.Program() as program:
        y = nn.matmul(cleave.parameter("a", [m, k], a), cleave.parameter("b", [k, n], b), name="y")
        optim.SGD(1).minimize(nn.sum(y * cleave.input("dy", [m, n])))
    got = cleave.Executor().run(program, {"dy": dy}, fetch=["y", "a@GRAD", "b@GRAD"])
    np.testing.assert_array_equal(got["y"], a @ b)
    np.testing.assert_array_equal(got["a@GRAD"], dy @ b.T)
    np.testing.assert_array_equal(got["b@GRAD"], a.T @ dy)
"""


@pytest.mark.parametrize("isa", ["baseline", "avx2", "avx512"])
def test_products_of_whole_numbers_are_exact_with_each_instruction_set(isa):
    subprocess.run(
        [sys.executable, "-c", PRODUCTS], env=os.environ | {"CLEAVE_ISA": isa}, check=True
    )


@pytest.mark.parametrize("scale", [1e-6, 1, 1e4])
@pytest.mark.usefixtures("each_device")
def test_auc_is_scikit_learns_at_any_scale_of_scores(scale):
    feed = draw(3000)
    feed["column"] = (np.round(feed["column"] + feed["label"], 1) * scale).astype(np.float32)

    auc = run(lambda v: nn.auc(v.column, v.label, weight=v.weight), feed)

    expected = roc_auc_score(feed["label"], feed["column"], sample_weight=feed["weight"][:, 0])
    assert auc == pytest.approx(expected, abs=1e-6)


@pytest.mark.usefixtures("each_device")
def test_auc_of_one_class_is_undefined():
    assert np.isnan(run(lambda v: nn.auc(v.column, v.label * 0), draw(5)))


@pytest.mark.usefixtures("each_device")
def test_losses_stay_finite_for_huge_logits():
    feed = draw(2) | {"column": [[1e4], [-1e4]], "x": [[1e4, 0, -1e4]] * 2, "classes": [0, 2]}

    assert run(lambda v: nn.sigmoid_cross_entropy(v.column, v.label), feed).tolist() == [[1e4]] * 2
    assert run(lambda v: nn.softmax_cross_entropy(v.x, v.classes), feed).tolist() == [0, 2e4]


@pytest.mark.usefixtures("each_device")
def test_a_mean_of_rows_leaves_padding_out():
    def mean(v):
        return nn.lookup(cleave.table("t", 1, init=3, padding_id=0), v.lists, pool="mean")

    feed = draw(3) | {"lists": cleave.Ragged.from_lists([[0, 7, 0], [0], []])}

    assert run(mean, feed).tolist() == [[3], [0], [0]]


@pytest.mark.usefixtures("each_device")
def test_the_greatest_of_rows_leaves_padding_out():
    def greatest(v):
        return nn.lookup(cleave.table("t", 1, init=-3, padding_id=0), v.lists, pool="max")

    feed = draw(3) | {"lists": cleave.Ragged.from_lists([[0, 7, 0], [0], []])}

    assert run(greatest, feed).tolist() == [[-3], [0], [0]]


@pytest.mark.usefixtures("each_device")
def test_what_where_does_not_choose_need_not_be_finite():
    feed = draw(2) | {"x": [[0, -1, 1]] * 2}

    assert run(lambda v: nn.where(v.x > 0, nn.log(v.x), 5), feed).tolist() == [[5, 5, 0]] * 2


@pytest.mark.usefixtures("each_device")
def test_dropout_draws_anew_at_each_step_and_not_when_predicting():
    with cleave.Program() as program:
        x = cleave.input("x", [None, 100])
        y = nn.dropout(x, 0.25, name="y")
        cleave.optim.SGD(0.1).minimize(nn.mean(y * cleave.parameter("w", [1])))
    feed = {"x": np.full((100, 100), 3.0)}

    with cleave.Trainer(program) as trainer:
        first, second = (trainer.step(feed, fetch=["y"])["y"] for _ in range(2))
        predicted = trainer.predict(feed, fetch=["y"])["y"]

    assert set(first.flat) == {0, 4}
    assert np.mean(first == 0) == pytest.approx(0.25, abs=0.02)
    assert np.mean((first == 0) & (second == 0)) == pytest.approx(0.25**2, abs=0.01)
    np.testing.assert_array_equal(predicted, feed["x"])


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda v: v.ids * v.classes, "cross two batch axes"),
        (lambda v: v.x + v.ids, r"add.*float32\[batch, 3\].*int64\[batch, 2\].*nn.cast"),
        (lambda v: v.x @ v.matrix, r"matmul.*\[batch, 3\].*\[5, 3\].*inner lengths"),
        (lambda v: v.amounts * v.weight, "pool or pad"),
        (lambda v: nn.concat([v.x, v.y], axis=0), "axis 0 must have a known length"),
        (lambda v: nn.reshape(v.stack, [None, 4]), "another number of elements"),
        (lambda v: nn.transpose(v.x), "cannot move"),
        (lambda v: nn.sum(v.x, axis=2), "no axis 2"),
        (lambda v: nn.slice(v.x, 1, 2, 9), "outside an axis of length 3"),
        (lambda v: nn.linear(v.ids, 4, name="fc"), "linear.*must be float32"),
        (lambda v: nn.linear(v.x, 4, name="y"), "'y'"),
        (lambda v: nn.lookup(v.matrix, v.x), "must be int64"),
        (lambda v: nn.lookup(v.matrix, v.ids, pool="min"), "'sum', 'mean', 'max' or None"),
        (lambda v: v.x[0], "only : can index it"),
        (lambda v: v.x[:, 3], "3 is outside axis 1"),
        (lambda v: v.x[:, v.classes], "nn.gather"),
        (lambda v: nn.max(v.x, 0), "not over the batch"),
        (lambda v: nn.clip(v.x, 1, 0), "low, 1, is above high, 0"),
        (lambda v: nn.split(v.x, 2), "no 2 equal parts"),
        (lambda v: nn.attention(v.stack, v.stack, v.stack, heads=2), "2 heads cannot share"),
        (lambda v: nn.gru(v.x, 2), "nn.pad gives a list a length"),
        (lambda v: nn.lookup(v.matrix, v.lists, weights=v.weight), "the weights must be"),
        (lambda v: nn.sigmoid_cross_entropy(v.x, v.label), "the label must have the shape"),
        (lambda v: nn.softmax_cross_entropy(v.column, v.classes), "two classes or more"),
        (lambda v: nn.dropout(v.x, 1), "below 1"),
        (lambda v: nn.bucketize(v.x, [1, 1]), "must be finite and rise"),
        (lambda v: nn.metric(v.x), "one float32 number"),
        (lambda v: nn.relu(3.0), "relu: expected"),
    ],
)
def test_a_mistake_is_explained_and_adds_nothing(mistake, complaint):
    with cleave.Program() as program:
        variables = declare()
        before = program.copy()

        with pytest.raises(cleave.Error, match=complaint):
            mistake(variables)

    assert program == before


@pytest.mark.parametrize(
    ("build", "change", "complaint"),
    [
        (lambda v: nn.lookup(v.matrix, v.ids), {"ids": [[0, 5]] * 2}, "id 5 is outside 'matrix'"),
        (lambda v: nn.softmax_cross_entropy(v.x, v.classes), {"classes": [0, 3]}, "class 3 is"),
        (lambda v: nn.gather(v.x, 1, v.ids), {"ids": [[0, 3]] * 2}, "index 3 is outside 0 to 2"),
        (lambda v: nn.auc(v.column, v.label), {"label": [[1], [-1]]}, "from 0 to 1, got -1"),
        (
            lambda v: nn.lookup(v.matrix, v.lists, pool="sum", weights=v.amounts),
            {"amounts": cleave.Ragged([1.0], [0, 1, 1])},
            "the lists of sample 0 differ in length",
        ),
    ],
)
@pytest.mark.usefixtures("each_device")
def test_bad_data_is_explained(build, change, complaint):
    with pytest.raises(cleave.Error, match=complaint):
        run(build, draw(2) | change)
